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

/// A storage that is locked for writing.
enum Written<'a> {
    Cpu(&'a mut CpuStorage),
    #[cfg(feature = "candle-cuda")]
    Cuda(&'a mut candle_core::CudaStorage),
}

fn bytes_mut(storage: Written<'_>) -> Result<&mut [u8]> {
    match storage {
        // SAFETY: these are the bytes of the elements, which are valid with any bits.
        Written::Cpu(storage) => elements!(CpuStorage, storage, |all| unsafe {
            std::slice::from_raw_parts_mut(all.as_mut_ptr().cast(), size_of_val(&all[..]))
        }),
        #[cfg(feature = "candle-cuda")]
        Written::Cuda(_) => unreachable!("the device was checked"),
    }
}

/// Runs `call` on the storages of `tensors`, which candle lends only to an in-place op, one at a time.
fn write_all(
    tensors: &[candle_core::Tensor],
    held: Vec<Written>,
    call: &dyn Fn(Vec<Written>) -> Result<()>,
) -> Result<()> {
    struct Lend<F>(Cell<Option<F>>, Cell<Result<()>>);
    impl<F: FnOnce(Written) -> Result<()>> Lend<F> {
        fn lend(&self, storage: Written) -> candle_core::Result<()> {
            self.1.set(self.0.take().map_or(Ok(()), |call| call(storage)));
            Ok(())
        }
    }
    impl<F: FnOnce(Written) -> Result<()>> InplaceOp1 for Lend<F> {
        fn name(&self) -> &'static str {
            "attn"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
            self.lend(Written::Cpu(storage))
        }

        #[cfg(feature = "candle-cuda")]
        fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> candle_core::Result<()> {
            self.lend(Written::Cuda(storage))
        }
    }
    let Some((first, rest)) = tensors.split_first() else { return call(held) };
    let next = |storage: Written| {
        let mut held: Vec<Written> = held;
        held.push(storage);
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

    /// Locks every storage. `call` gets those that are only read, by number, and the others in order.
    fn locked(
        self,
        outputs: &[&Tensor<usize>],
        call: impl Fn(&[Option<&Storage>], Vec<Written>) -> Result<()>,
    ) -> Result<()> {
        let all = self.checked(outputs)?;
        let locks = Vec::from_iter(
            all.iter().map(|(tensor, written)| (!written).then(|| tensor.storage_and_layout().0)),
        );
        let read = Vec::from_iter(locks.iter().map(Option::as_deref));
        let written = Vec::from_iter(all.iter().filter(|entry| entry.1).map(|entry| entry.0.clone()));
        write_all(&written, Vec::new(), &|written| call(&read, written))
    }

    pub fn on_cpu(self, outputs: &[&Tensor<usize>], call: impl Fn(&Memory) -> Result<()>) -> Result<()> {
        self.locked(outputs, |read, written| {
            let inputs = read.iter().map(|storage| storage.map(bytes).transpose()).collect::<Result<_>>()?;
            let mut written = written.into_iter().map(bytes_mut);
            let output =
                |read: &Option<_>| read.map_or_else(|| written.next(), |_| None).transpose().map(Cell::new);
            call(&Memory { inputs, outputs: read.iter().map(output).collect::<Result<_>>()? })
        })
    }

    #[cfg(feature = "candle-cuda")]
    pub fn on_cuda(
        self,
        outputs: &[&Tensor<usize>],
        driver: &crate::Driver,
        call: impl Fn(&[crate::Loan]) -> Result<()>,
    ) -> Result<()> {
        use candle_core::cuda::CudaStorageSlice as Elements;
        self.locked(outputs, |read, written| {
            let mut written = written.into_iter();
            let loans = read.iter().map(|read| match read.ok_or_else(|| written.next()) {
                Ok(Storage::Cuda(storage)) => elements!(Elements, &storage.slice, |all| driver.lend(all)?),
                Err(Some(Written::Cuda(storage))) => {
                    elements!(Elements, &mut storage.slice, |all| driver.lend_mut(all)?)
                }
                _ => unreachable!("the device was checked"),
            });
            call(&loans.collect::<Result<Vec<_>>>()?)
        })
    }
}
