//! The indexer and top-k.

use crate::isa::{Kernels, Task};
use crate::number::{encode, float_at};
use crate::slice::{Host, byte_at, integer_at, require_rows};
use crate::widen::decode_row;
use crate::{Cpu, Slice};
use attn_spec::{DType, Index, Result, Tensor, TopK, host::Request};
use rayon::prelude::*;
use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// The heads, and the keys, whose products are summed together in registers.
const HEADS: usize = 16;
const KEYS: usize = 4;
/// The keys of one token that a thread takes at a time.
const PART_KEYS: usize = 2048;

/// One token's queries, with each [`HEADS`] of them side by side, and their weights.
struct Heads {
    queries: Vec<[f32; HEADS]>,
    weights: Vec<[f32; HEADS]>,
}

impl Heads {
    fn of(Index { q, weights: given, .. }: &Index<&[u8]>, token: usize) -> Self {
        let (count, size) = (q.shape[1], q.shape[2]);
        let mut heads = Self {
            queries: vec![[0.0; HEADS]; count.div_ceil(HEADS) * size],
            weights: vec![[0.0; HEADS]; count.div_ceil(HEADS)],
        };
        for head in 0..count {
            heads.weights[head / HEADS][head % HEADS] = float_at(given, &[token, head]);
            (0..size).for_each(|i| {
                heads.queries[head / HEADS * size + i][head % HEADS] = float_at(q, &[token, head, i])
            });
        }
        heads
    }
}

struct Score<'a> {
    heads: &'a Heads,
    cache: &'a (Host<'a>, Host<'a>),
    request: &'a Request<'a>,
    keys: Range<usize>,
    scores: &'a mut [f32],
}

impl Task for Score<'_> {
    type Output = ();

    #[inline(always)]
    fn run<K: Kernels>(self, kernels: K) {
        let Self { heads, cache: (k, scales), request, keys, scores } = self;
        let size = k.shape[3];
        let mut rows = vec![0.0; KEYS * size];
        for (scores, first) in scores.chunks_mut(KEYS).zip(keys.step_by(KEYS)) {
            for (n, (score, row)) in scores.iter_mut().zip(rows.chunks_mut(size)).enumerate() {
                let (page, slots) =
                    request.locate(first + n, usize::MAX).expect("the pages in use were checked");
                decode_row(kernels, DType::E4M3, &k.buffer[byte_at(k, &[page, slots.start])..], row);
                *score = float_at(scales, &[page, slots.start]);
            }
            let mut sums = [[0.0; HEADS]; KEYS];
            for (queries, weights) in heads.queries.chunks(size).zip(&heads.weights) {
                let mut dots = [[0.0f32; HEADS]; KEYS];
                for (i, queries) in queries.iter().enumerate() {
                    for (key, dots) in dots.iter_mut().enumerate() {
                        let element = rows[key * size + i];
                        dots.iter_mut().zip(queries).for_each(|(dot, q)| *dot += q * element);
                    }
                }
                for (sums, dots) in sums.iter_mut().zip(dots) {
                    (0..HEADS).for_each(|head| {
                        sums[head] += weights[head] * if dots[head] < 0.0 { 0.0 } else { dots[head] }
                    });
                }
            }
            scores.iter_mut().zip(sums).for_each(|(score, sums)| *score *= sums.iter().sum::<f32>());
        }
    }
}

/// The columns of the `count` best, in rising order.
fn best(scores: &[f32], count: usize) -> Vec<u32> {
    let rank = |score: f32| match score.abs().to_bits() as i32 {
        _ if score.is_nan() => i32::MAX,
        size if score < 0.0 => -size,
        size => size,
    };
    let shown = scores.iter().zip(0..).filter(|(score, _)| **score != f32::NEG_INFINITY);
    let mut ranked = Vec::from_iter(shown.map(|(score, column)| (Reverse(rank(*score)), column)));
    if count < ranked.len() {
        ranked.select_nth_unstable(count);
    }
    let mut columns = Vec::from_iter(ranked.into_iter().take(count).map(|ranked| ranked.1));
    columns.sort_unstable();
    columns
}

type Output<'a> = Option<Mutex<Tensor<&'a mut [u8]>>>;

fn take<'a>(name: &str, tensor: Option<&mut Tensor<Slice<'a>>>) -> Result<Output<'a>> {
    let Some(tensor) = tensor else { return Ok(None) };
    if tensor.shape.len() > 1 {
        require_rows(name, tensor)?;
    }
    let bytes = tensor.buffer.take_mut(name)?;
    Ok(Some(tensor.map(|_| bytes).into()))
}

/// Lends `fill` the bytes of one of an output's rows, if there is that output.
fn write_row(output: &Output, row: usize, fill: impl FnOnce(&mut [u8])) {
    let Some(mut tensor) =
        output.as_ref().map(|tensor| tensor.lock().unwrap_or_else(PoisonError::into_inner))
    else {
        return;
    };
    let (start, len) = (byte_at(&tensor, &[row]), 4 * tensor.shape.get(1).unwrap_or(&1));
    if len > 0 {
        fill(&mut tensor.buffer[start..][..len]);
    }
}

struct Lists<'a> {
    entries: usize,
    lists: Output<'a>,
    lens: Output<'a>,
}

impl<'a> Lists<'a> {
    fn take(lists: Option<&mut Tensor<Slice<'a>>>, lens: Option<&mut Tensor<Slice<'a>>>) -> Result<Self> {
        let entries = lists.as_ref().map_or(0, |lists| lists.shape[1]);
        Ok(Self { entries, lists: take("lists", lists)?, lens: take("list_lens", lens)? })
    }

    fn choose(&self, row: usize, scores: &[f32]) {
        let columns = if self.entries > 0 { best(scores, self.entries) } else { Vec::new() };
        write_row(&self.lists, row, |bytes| {
            bytes.fill(0xff);
            bytes
                .as_chunks_mut()
                .0
                .iter_mut()
                .zip(&columns)
                .for_each(|(entry, column)| *entry = column.to_le_bytes());
        });
        write_row(&self.lens, row, |bytes| bytes.copy_from_slice(&(columns.len() as u32).to_le_bytes()));
    }
}

impl Cpu {
    /// Scores keys with an indexer, and lists the best.
    pub fn index(&self, mut index: Index<Slice>) -> Result<()> {
        index.map(Slice::bytes).check_on_host()?;
        require_rows("k", &index.k)?;
        let (kept, lists) = (
            take("scores", index.scores.as_mut())?,
            Lists::take(index.lists.as_mut(), index.list_lens.as_mut())?,
        );
        let index = index.map(Slice::bytes);
        let (cache, mut owners) = (index.paged(), vec![None; index.batch.tokens()]);
        let read = |number| Request::read(&index.batch, number, [cache.0.shape[0], cache.0.shape[1]]);
        let requests = Result::<Vec<_>>::from_iter(
            (0..if owners.is_empty() { 0 } else { index.batch.requests }).map(read),
        )?;
        requests.iter().for_each(|request| owners[request.tokens.clone()].fill(Some(request)));

        owners.into_par_iter().enumerate().for_each(|(token, request)| {
            let mut scores = Vec::new();
            if let Some(request) = request {
                scores.resize(
                    request.keys_before(request.position + (token - request.tokens.start) as i64 + 1),
                    0.0,
                );
                let heads = &Heads::of(&index, token);
                scores.par_chunks_mut(PART_KEYS).enumerate().for_each(|(part, scores)| {
                    let keys = part * PART_KEYS..part * PART_KEYS + scores.len();
                    self.run(Score { heads, cache: &cache, request, keys, scores });
                });
            }
            write_row(&kept, token, |bytes| {
                encode(DType::F32, &scores, bytes);
                bytes.as_chunks_mut().0[scores.len()..].fill(f32::NEG_INFINITY.to_le_bytes());
            });
            lists.choose(token, &scores);
        });
        Ok(())
    }

    /// Lists the columns of each row's greatest scores.
    pub fn top_k(&self, mut top_k: TopK<Slice>) -> Result<()> {
        top_k.map(Slice::bytes).check_on_host()?;
        let lists = Lists::take(Some(&mut top_k.lists), top_k.list_lens.as_mut())?;
        let TopK { scores, lens, .. } = top_k.map(Slice::bytes);
        (0..scores.shape[0]).into_par_iter().for_each(|row| {
            let len = lens.as_ref().map_or(scores.shape[1], |lens| integer_at(lens, &[row]) as usize);
            lists.choose(row, &Vec::from_iter((0..len).map(|column| float_at(&scores, &[row, column]))));
        });
        Ok(())
    }
}
