//! The calls, on either device.

use crate::storages::{Storages, candle_error};
use crate::views::{view, view_as};
use attn_cpu::Cpu;
use attn_spec::{
    Append, Batch, Config, Error, Lack, Merge, Mistake, MlaWrite, Operands, PageCopy, Result, Status, Write,
};
use candle_core::{DType as Candle, Device};

#[derive(Clone, Debug)]
enum Engine {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Cuda(attn_launch::Gpu<attn_launch::Driver>),
}

/// The calls for one device. Keep it: it holds the compiled kernels, which its clones share. No call records a gradient.
#[derive(Clone, Debug)]
pub struct Ops {
    device: Device,
    engine: Engine,
}

impl Ops {
    /// For the CPU, or with the feature `cuda` an NVIDIA GPU.
    pub fn new(device: &Device) -> Result<Self> {
        let engine = match device {
            Device::Cpu => Engine::Cpu(Cpu::new()),
            #[cfg(feature = "cuda")]
            Device::Cuda(cuda) => {
                let driver = attn_launch::Driver::from_cudarc(cuda.cuda_stream())?;
                Engine::Cuda(attn_launch::Gpu::new(driver)?)
            }
            _ => {
                let served = "the CPU, and CUDA with the feature cuda";
                return Err(Error::Unsupported(Lack::Device(format!(
                    "{:?}: attn serves candle on {served}",
                    device.location()
                ))));
            }
        };
        Ok(Self { device: device.clone(), engine })
    }

    /// Attention over `[requests, tokens, heads, size]` tensors, into a new one. Transposed views are not copied.
    /// A u8 tensor holds the 8-bit type that `config` gives it.
    pub fn dense(
        &self,
        config: &Config,
        q: &candle_core::Tensor,
        k: &candle_core::Tensor,
        v: &candle_core::Tensor,
    ) -> Result<candle_core::Tensor> {
        config.check()?;
        let axes = |name, tensor: &candle_core::Tensor| {
            tensor.dims4().map_err(|_| {
                Mistake::Shape.error(name, format_args!("shape {:?}", tensor.dims()), "four axes")
            })
        };
        let ((requests, len, ..), (_, kv_len, ..)) = (axes("q", q)?, axes("k", k)?);
        let dtype = if q.dtype().size_in_bytes() == 1 { Candle::BF16 } else { q.dtype() };
        let shape = (requests, len, config.heads, config.value_size);
        let batch = Batch::dense(requests, len, kv_len);
        batch.check(config, |_| 0)?;
        let out = candle_core::Tensor::zeros(shape, dtype, &self.device).map_err(candle_error)?;
        let typed = |tensor: &candle_core::Tensor, dtype| view_as(tensor, dtype).or_else(|_| view(tensor));
        let (q, k, v) = (
            typed(q, config.query_type)?,
            typed(k, config.cache_type)?,
            typed(v, config.stored_value_type())?,
        );
        self.attend(config, &batch, &Operands::new(q, k, v, view(&out)?))?;
        Ok(out)
    }

    /// Any attention, on tensors from [`view`]: prefill, decode or MLA, with any option.
    pub fn attend(
        &self,
        config: &Config,
        batch: &Batch<candle_core::Tensor>,
        operands: &Operands<candle_core::Tensor>,
    ) -> Result<()> {
        let storages = Storages::new(&self.device);
        let (batch, operands) = (batch.map(storages.number()), operands.map(storages.number()));
        let outputs = Vec::from_iter([&operands.out].into_iter().chain(&operands.lse));
        match &self.engine {
            Engine::Cpu(cpu) => storages.on_cpu(&outputs, |memory| {
                cpu.attend(config, &batch.map(|id| memory.input(*id)), operands.map(|id| memory.slice(*id)))
            }),
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => storages.on_cuda(&outputs, gpu, |loans| {
                gpu.attend(config, &batch.map(|id| &*loans[*id]), &operands.map(|id| &*loans[*id]))
            }),
        }
    }

    /// Writes new tokens into a cache, with any norm, RoPE and queries.
    pub fn write(&self, write: &Write<candle_core::Tensor>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let write = write.map(storages.number());
        let outputs = Vec::from_iter(write.outputs().into_iter().map(|output| output.1));
        match &self.engine {
            Engine::Cpu(cpu) => {
                storages.on_cpu(&outputs, |memory| cpu.write(write.map(|id| memory.slice(*id))))
            }
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => {
                storages.on_cuda(&outputs, gpu, |loans| gpu.write(&write.map(|id| &*loans[*id])))
            }
        }
    }

    /// Writes new keys and values into their caches.
    pub fn append(&self, write: &Append<candle_core::Tensor>) -> Result<()> {
        self.write(&write.clone().into())
    }

    /// Writes new tokens into an MLA cache.
    pub fn write_mla_cache(&self, write: &MlaWrite<candle_core::Tensor>) -> Result<()> {
        self.write(&write.clone().into())
    }

    /// Copies whole pages, within one tensor or between two.
    pub fn copy_pages(&self, copy: &PageCopy<candle_core::Tensor>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let PageCopy { source, target, from, to, .. } = &copy.map(storages.number());
        let outputs =
            Vec::from_iter([target, source].into_iter().filter(|pages| pages.buffer == target.buffer));
        match &self.engine {
            Engine::Cpu(cpu) => storages.on_cpu(&outputs, |memory| {
                // The first to ask for a storage may write it.
                let [target, source, from, to] =
                    [target, source, from, to].map(|tensor| tensor.map(|id| memory.slice(*id)));
                cpu.copy_pages(PageCopy::new(source, target, from, to))
            }),
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => storages.on_cuda(&outputs, gpu, |loans| {
                let [source, target, from, to] =
                    [source, target, from, to].map(|tensor| tensor.map(|id| &*loans[*id]));
                gpu.copy_pages(&PageCopy::new(source, target, from, to))
            }),
        }
    }

    /// Merges results over separate keys.
    pub fn merge(&self, merge: &Merge<candle_core::Tensor>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let merge = merge.map(storages.number());
        let outputs = Vec::from_iter([&merge.out].into_iter().chain(&merge.lse));
        match &self.engine {
            Engine::Cpu(cpu) => {
                storages.on_cpu(&outputs, |memory| cpu.merge(merge.map(|id| memory.slice(*id))))
            }
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => {
                storages.on_cuda(&outputs, gpu, |loans| gpu.merge(&merge.map(|id| &*loans[*id])))
            }
        }
    }

    /// Waits for earlier calls, and gives the faults that they met since this was last asked. On the CPU a bad entry is
    /// refused instead.
    pub fn take_status(&self) -> Result<Status> {
        match &self.engine {
            Engine::Cpu(_) => Ok(Status::default()),
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => gpu.take_status(),
        }
    }
}
