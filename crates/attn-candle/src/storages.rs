//! The memory behind a call's tensors. candle keeps each storage under a lock that views share, so each is
//! locked once, and all in the order of their addresses, as candle's own in-place ops do.

use crate::pool;
use attn_cpu::Slice;
use attn_spec::{Mistake, Result, Tensor};
use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Storage};
use std::borrow::Borrow;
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
            _ => Err(Mistake::Type.error("tensor", "one of another type", "one that `view` accepts")),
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

/// A storage that is locked for reading, or for writing.
enum Locked<'a> {
    Read(&'a Storage),
    Cpu(&'a mut CpuStorage),
    #[cfg(feature = "cuda")]
    Cuda(&'a mut candle_core::CudaStorage),
}

/// Runs `call` on the storages of `tensors`, each with whether it is written. candle lends a storage for writing
/// only to an in-place op, one at a time.
fn lock_all(
    tensors: &[(&candle_core::Tensor, bool)],
    held: Vec<Locked>,
    call: &dyn Fn(Vec<Locked>) -> Result<()>,
) -> Result<()> {
    struct Lend<F>(Cell<Option<F>>, Cell<Result<()>>);
    impl<F: FnOnce(Locked) -> Result<()>> Lend<F> {
        fn lend(&self, storage: Locked) -> candle_core::Result<()> {
            self.1.set(self.0.take().map_or(Ok(()), |call| call(storage)));
            Ok(())
        }
    }
    impl<F: FnOnce(Locked) -> Result<()>> InplaceOp1 for Lend<F> {
        fn name(&self) -> &'static str {
            "attn"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.lend(Locked::Cpu(storage))
        }

        #[cfg(feature = "cuda")]
        fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> candle_core::Result<()> {
            self.lend(Locked::Cuda(storage))
        }
    }
    let Some(((first, is_written), rest)) = tensors.split_first() else { return call(held) };
    let next = |storage: Locked| {
        let mut held: Vec<Locked> = held;
        held.push(storage);
        lock_all(rest, held, call)
    };
    if !is_written {
        return next(Locked::Read(&first.storage_and_layout().0));
    }
    let op = Lend(Cell::new(Some(next)), Cell::new(Ok(())));
    first.inplace_op1(&op)?;
    op.1.into_inner()
}

impl<'d> Storages<'d> {
    pub fn new(device: &'d Device) -> Self {
        Self { device, entries: RefCell::default() }
    }

    /// Gives the number of a tensor's storage.
    pub fn number<B: Borrow<candle_core::Tensor>>(&self) -> impl Fn(&B) -> usize {
        |tensor| {
            let tensor: &candle_core::Tensor = tensor.borrow();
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

    /// Locks every storage, and gives them to `call` by number.
    fn locked(self, outputs: &[&Tensor<usize>], call: impl Fn(Vec<Locked>) -> Result<()>) -> Result<()> {
        let entries = self.entries.take();
        let mut order = Vec::from_iter(0..entries.len());
        order.sort_by_key(|id| entries[*id].address);
        let check = |&id: &usize| {
            let Entry { tensor, mentions, .. } = &entries[id];
            if !tensor.device().same_device(self.device) {
                let [given, accepted] =
                    [tensor.device(), self.device].map(|on| format!("one on {:?}", on.location()));
                return Err(Mistake::Foreign.error("tensor", given, accepted));
            }
            let writes = outputs.iter().filter(|output| output.buffer == id).count();
            if writes > 0 && writes < *mentions {
                return Err(Mistake::Overlap.error(
                    "output",
                    "one that shares an input's storage",
                    "one with its own",
                ));
            }
            Ok((tensor, writes > 0))
        };
        let by_number = |held: Vec<Locked>| {
            let mut held = Vec::from_iter(order.iter().zip(held));
            held.sort_by_key(|(id, _)| **id);
            call(held.into_iter().map(|(_, storage)| storage).collect())
        };
        lock_all(&order.iter().map(check).collect::<Result<Vec<_>>>()?, Vec::new(), &by_number)
    }

    pub fn on_cpu(
        self,
        outputs: &[&Tensor<usize>],
        call: impl Fn(&Memory) -> Result<()> + Sync,
    ) -> Result<()> {
        self.locked(outputs, |storages| {
            let split = |storage| match storage {
                Locked::Read(storage) => Ok((Some(bytes(storage)?), Cell::new(None))),
                Locked::Cpu(storage) => Ok((None, Cell::new(Some(bytes_mut(storage)?)))),
                #[cfg(feature = "cuda")]
                Locked::Cuda(_) => unreachable!("the device was checked"),
            };
            let (inputs, outputs) = storages.into_iter().map(split).collect::<Result<_>>()?;
            pool::apart(|| call(&Memory { inputs, outputs }))
        })
    }

    #[cfg(feature = "cuda")]
    pub fn on_cuda<T>(
        self,
        outputs: &[&Tensor<usize>],
        gpu: &attn_launch::Gpu<attn_launch::Driver>,
        call: impl Fn(&[attn_launch::Loan]) -> Result<T>,
    ) -> Result<T> {
        use candle_core::cuda::CudaStorageSlice as Elements;
        let (driver, result) = (gpu.executor(), Cell::new(None));
        self.locked(outputs, |storages| {
            let loans = storages.into_iter().map(|storage| match storage {
                Locked::Read(Storage::Cuda(storage)) => {
                    elements!(Elements, &storage.slice, |all| driver.lend(all)?)
                }
                Locked::Cuda(storage) => {
                    elements!(Elements, &mut storage.slice, |all| driver.lend_mut(all)?)
                }
                _ => unreachable!("the device was checked"),
            });
            let loans = loans.collect::<Result<Vec<_>>>()?;
            gpu.watched(|| call(&loans)).map(|value| result.set(Some(value)))
        })?;
        Ok(result.into_inner().expect("the call was made"))
    }
}
