//! Calls on the CPU.

use crate::calls::{Call, Step};
use crate::memory::Memory;
use attn_cpu::{Cpu, Error, Mistake, PageCopy, Place, Result, Slice, Tensor, require_apart};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

/// A forked process has none of its parent's threads, so it gets a pool of its own.
fn pool(threads: usize) -> Result<Arc<ThreadPool>> {
    static POOLS: Mutex<Vec<(u32, Arc<ThreadPool>)>> = Mutex::new(Vec::new());
    let (mut pools, process) = (POOLS.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
    if let Some(known) =
        pools.iter().find(|(owner, pool)| *owner == process && pool.current_num_threads() == threads)
    {
        return Ok(known.1.clone());
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .map_err(|error| Error::Device(error.to_string()))?;
    Ok(pools.push_mut((process, Arc::new(pool))).1.clone())
}

fn meet(a: &Memory, b: &Memory) -> bool {
    a.start.max(b.start) < (a.start + a.bytes).min(b.start + b.bytes)
}

/// Lends the memory of one call, and nothing that an output's slice has too.
#[derive(Default)]
struct Lender(RefCell<Vec<Memory>>, RefCell<bool>);

impl Lender {
    /// What it refuses is empty, and [`Self::check`] then fails.
    fn lend(&self, memory: &Memory) -> Slice<'_> {
        let (mut lent, Memory { start, bytes, is_output }) = (self.0.borrow_mut(), *memory);
        let clashes = lent.iter().any(|other| (is_output || other.is_output) && meet(memory, other));
        *self.1.borrow_mut() |= clashes;
        if clashes || bytes == 0 {
            return Slice::Mut(&mut []);
        }
        lent.push(*memory);
        // SAFETY: the call keeps its tensors alive, each lies in one allocation, and no slice meets one that is written.
        unsafe {
            if is_output {
                Slice::Mut(std::slice::from_raw_parts_mut(start as *mut u8, bytes))
            } else {
                Slice::Shared(std::slice::from_raw_parts(start as *const u8, bytes))
            }
        }
    }

    fn read(&self, memory: &Memory) -> &[u8] {
        if let Slice::Shared(bytes) = self.lend(memory) { bytes } else { &[] }
    }

    fn check(&self) -> Result<()> {
        let accepted = "on the CPU, one whose span of addresses is its own";
        Mistake::Overlap.unless(
            !*self.1.borrow(),
            "an output",
            "one that lies among another tensor",
            accepted,
        )
    }
}

/// If two outputs are interleaved, makes the first's memory cover both, leaves the second none, and says so.
fn join(first: Option<&mut Tensor<Memory>>, second: Option<&mut Tensor<Memory>>) -> Result<bool> {
    let Some((first, second)) = first.zip(second).filter(|(a, b)| meet(&a.buffer, &b.buffer)) else {
        return Ok(false);
    };
    require_apart(&[("the cache", &*first)], [("another of its tensors", &*second)], |memory| {
        Some(Place { allocation: 0, start: memory.start as u64 })
    })?;
    let both = [first.buffer, second.buffer];
    // Rounding down to an element of either type stays inside the allocation, which starts at one.
    let start = both[0].start.min(both[1].start);
    let start = start - start % first.dtype.bytes().max(second.dtype.bytes());
    let end = (both[0].start + both[0].bytes).max(both[1].start + both[1].bytes);
    for (tensor, bytes) in [(first, end - start), (second, 0)] {
        tensor.offset += (tensor.buffer.start - start) / tensor.dtype.bytes();
        tensor.buffer = Memory { start, bytes, is_output: true };
    }
    Ok(true)
}

/// The tensor of a cache that may lie among its keys.
fn beside_keys<'a, T>(
    v: &'a mut Option<T>,
    k_rope: &'a mut Option<T>,
    k_scales: &'a mut Option<T>,
) -> Option<&'a mut T> {
    v.as_mut().or(k_rope.as_mut()).or(k_scales.as_mut())
}

pub fn run(call: &Call, threads: usize) -> Result<()> {
    pool(threads)?.install(|| {
        let (cpu, lender) = (Cpu::new(), Lender::default());
        match call {
            Call::Attention { config, batch, step: Step::Plan | Step::WarmUp(_) } => {
                batch.check(config, |memory| memory.bytes)
            }
            Call::Attention { config, batch, step: Step::Run(operands, _) | Step::PlanAndRun(operands) } => {
                let (batch, operands) =
                    (batch.map(|memory| lender.read(memory)), operands.map(|memory| lender.lend(memory)));
                lender.check().and_then(|()| cpu.attend(config, &batch, operands))
            }
            Call::Merge(merge) => {
                let merge = merge.map(|memory| lender.lend(memory));
                lender.check().and_then(|()| cpu.merge(merge))
            }
            Call::Index(index) => {
                let index = index.map(|memory| lender.lend(memory));
                lender.check().and_then(|()| cpu.index(index))
            }
            Call::TopK(top_k) => {
                let top_k = top_k.map(|memory| lender.lend(memory));
                lender.check().and_then(|()| cpu.top_k(top_k))
            }
            Call::Write(write) => {
                let mut write = write.clone();
                write.check(|memory| memory.bytes)?;
                let cache = &mut write.cache;
                let are_joined = [
                    join(
                        Some(&mut cache.k),
                        beside_keys(&mut cache.v, &mut cache.k_rope, &mut cache.k_token_scales),
                    )?,
                    join(cache.k_token_scales.as_mut(), cache.v_token_scales.as_mut())?,
                ];
                let mut lent = write.map(|memory| lender.lend(memory));
                let cache = &mut lent.cache;
                for (second, is_joined) in [
                    beside_keys(&mut cache.v, &mut cache.k_rope, &mut cache.k_token_scales),
                    cache.v_token_scales.as_mut(),
                ]
                .into_iter()
                .zip(are_joined)
                {
                    second.into_iter().filter(|_| is_joined).for_each(|second| second.buffer = Slice::Same);
                }
                lender.check().and_then(|()| cpu.write(lent))
            }
            Call::CopyPages { cache, from, to } => {
                cache.page_copies(from.borrowed(), to.borrowed()).iter().try_for_each(|copy| {
                    let lender = Lender::default();
                    let [target, from, to] = [&copy.target, &copy.from, &copy.to]
                        .map(|tensor| tensor.map(|memory| lender.lend(memory)));
                    lender.check().and_then(|()| {
                        cpu.copy_pages(PageCopy::new(copy.source.map(|_| Slice::Same), target, from, to))
                    })
                })
            }
        }
    })
}
