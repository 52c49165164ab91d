//! The memory behind a call's tensors. candle keeps each storage under a lock that views share, so each is
//! locked once.

use super::candle_error;
use attn_cpu::Slice;
use attn_spec::{Error, Result, Tensor};
use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage};
use std::cell::{Cell, RefCell};

struct Entry {
    tensor: candle_core::Tensor,
    address: *const Storage,
    mentions: usize,
}

pub struct Storages<'d> {
    device: &'d Device,
    entries: RefCell<Vec<Entry>>,
}

/// Locked CPU storages, by number.
pub struct Memory<'a> {
    inputs: Vec<Option<&'a [u8]>>,
    outputs: Vec<Cell<Option<&'a mut [u8]>>>,
}

impl<'a> Memory<'a> {
    pub fn input(&self, id: usize) -> &'a [u8] {
        self.inputs[id].unwrap_or_default()
    }

    /// An output can be borrowed only once.
    pub fn slice(&self, id: usize) -> Slice<'a> {
        self.inputs[id]
            .map(Slice::Shared)
            .or_else(|| self.outputs[id].take().map(Slice::Mut))
            .unwrap_or(Slice::Same)
    }
}

/// Evaluates `$body` for the elements of a storage of any type that a view can have.
macro_rules! elements {
    ($kind:ident, $storage:expr, |$elements:ident| $body:expr) => {
        elements!(@ $kind, $storage, $elements, $body, U8, U32, I32, I64, BF16, F16, F32, F8E4M3)
    };
    (@ $kind:ident, $storage:expr, $elements:ident, $body:expr, $($dtype:ident),*) => {
        match $storage {
            $($kind::$dtype($elements) => Ok($body),)*
            _ => Err(Error::invalid("tensor", "one of another type", "one that `view` accepts")),
        }
    };
}

fn bytes(storage: &Storage) -> Result<&[u8]> {
    let Storage::Cpu(storage) = storage else { unreachable!("the device was checked") };
    // SAFETY: these are the bytes of the elements, which are plain numbers.
    elements!(CpuStorage, storage, |all| unsafe {
        std::slice::from_raw_parts(all.as_ptr().cast(), size_of_val(&all[..]))
    })
}

fn bytes_mut(storage: &mut CpuStorage) -> Result<&mut [u8]> {
    // SAFETY: these are the bytes of the elements, which are valid with any bits.
    elements!(CpuStorage, storage, |all| unsafe {
        std::slice::from_raw_parts_mut(all.as_mut_ptr().cast(), size_of_val(&all[..]))
    })
}

/// Runs `call` on the memory of `tensors`, which candle lends only to an in-place op, one at a time.
fn write_all(
    tensors: &[&candle_core::Tensor],
    held: Vec<&mut [u8]>,
    call: &dyn Fn(Vec<&mut [u8]>) -> Result<()>,
) -> Result<()> {
    struct Lend<F>(Cell<Option<F>>, Cell<Result<()>>);
    impl<F: FnOnce(&mut CpuStorage) -> Result<()>> InplaceOp1 for Lend<F> {
        fn name(&self) -> &'static str {
            "attn"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.1.set(self.0.take().map_or(Ok(()), |call| call(storage)));
            Ok(())
        }
    }
    let Some((first, rest)) = tensors.split_first() else { return call(held) };
    let next = |storage: &mut CpuStorage| {
        let mut held: Vec<&mut [u8]> = held;
        held.push(bytes_mut(storage)?);
        write_all(rest, held, call)
    };
    let op = Lend(Cell::new(Some(next)), Cell::new(Ok(())));
    first.inplace_op1(&op).map_err(candle_error)?;
    op.1.into_inner()
}

impl<'d> Storages<'d> {
    pub fn new(device: &'d Device) -> Self {
        Self { device, entries: RefCell::default() }
    }

    /// Gives the number of a tensor's storage.
    pub fn number(&self) -> impl Fn(&candle_core::Tensor) -> usize {
        |tensor| {
            let (address, mut entries) =
                (&raw const *tensor.storage_and_layout().0, self.entries.borrow_mut());
            let id = entries.iter().position(|entry| entry.address == address).unwrap_or(entries.len());
            if id == entries.len() {
                entries.push(Entry { tensor: tensor.clone(), address, mentions: 0 });
            }
            entries[id].mentions += 1;
            id
        }
    }

    /// Each storage's tensor, and whether it is written.
    fn checked(self, outputs: &[&Tensor<usize>]) -> Result<Vec<(candle_core::Tensor, bool)>> {
        let check = |(id, Entry { tensor, mentions, .. })| {
            if !tensor.device().same_device(self.device) {
                let [given, accepted] =
                    [tensor.device(), self.device].map(|on| format!("one on {:?}", on.location()));
                return Err(Error::invalid("tensor", given, accepted));
            }
            let writes = outputs.iter().filter(|output| output.buffer == id).count();
            if writes > 0 && writes < mentions {
                return Err(Error::invalid(
                    "output",
                    "one that shares an input's storage",
                    "one with its own",
                ));
            }
            Ok((tensor, writes > 0))
        };
        self.entries.take().into_iter().enumerate().map(check).collect()
    }

    pub fn on_cpu(self, outputs: &[&Tensor<usize>], call: impl Fn(&Memory) -> Result<()>) -> Result<()> {
        let all = self.checked(outputs)?;
        let locks = Vec::from_iter(
            all.iter().map(|(tensor, written)| (!written).then(|| tensor.storage_and_layout().0)),
        );
        let inputs =
            locks.iter().map(|lock| lock.as_deref().map(bytes).transpose()).collect::<Result<Vec<_>>>()?;
        let written = Vec::from_iter(all.iter().filter(|entry| entry.1).map(|entry| &entry.0));
        write_all(&written, Vec::new(), &|held| {
            let mut held = held.into_iter();
            let outputs = all.iter().map(|entry| Cell::new(entry.1.then(|| held.next()).flatten())).collect();
            call(&Memory { inputs: inputs.clone(), outputs })
        })
    }

    #[cfg(feature = "candle-cuda")]
    pub fn on_cuda(
        self,
        outputs: &[&Tensor<usize>],
        call: impl Fn(&[crate::DeviceBuffer]) -> Result<()>,
    ) -> Result<()> {
        use candle_core::cuda::CudaStorageSlice;
        use cudarc::driver::DevicePtr;

        let all = self.checked(outputs)?;
        let locks = Vec::from_iter(all.iter().map(|(tensor, _)| tensor.storage_and_layout().0));
        let (mut buffers, mut in_use) = (Vec::new(), Vec::new());
        for lock in &locks {
            let Storage::Cuda(storage) = &**lock else { unreachable!("the device was checked") };
            let ((address, guard), bytes) = elements!(CudaStorageSlice, &storage.slice, |all| (
                all.device_ptr(all.stream()),
                all.num_bytes()
            ))?;
            // SAFETY: a candle device has one stream, the driver's, which orders all uses of the memory and its release.
            buffers.push(unsafe { crate::DeviceBuffer::from_raw(address, bytes) });
            in_use.push(guard);
        }
        call(&buffers)
    }
}
