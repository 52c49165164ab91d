//! Attention on candle's tensors, in place: with `attn-cpu` on the CPU, and on candle's own stream on CUDA.
//!
//! ```
//! use attn_launch::{Config, DType, candle::Ops};
//! use candle_core::{Device, Tensor};
//!
//! let q = Tensor::randn(0f32, 1.0, (1, 10, 8, 64), &Device::Cpu)?;
//! let keys = Tensor::randn(0f32, 1.0, (1, 10, 2, 64), &Device::Cpu)?;
//! let config = Config::new(DType::F32, 8, 2, 64).with_causal(true);
//! let out = Ops::new(&Device::Cpu)?.dense(&config, &q, &keys, &keys)?;
//! assert_eq!(out.dims(), q.dims());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Unlike the rest of the library, this module follows candle's version.

mod pool;
mod storages;

use attn_cpu::Cpu;
use attn_spec::{
    Append, Batch, Config, DType, Error, Keys, Merge, MlaWrite, Operands, PageCopy, Queries, Result, Status,
    Tensor,
};
use candle_core::{DType as Candle, Device};
use storages::{Storages, candle_error};

/// A candle tensor as an argument of a call. It shares the tensor's memory, so an output is written in place.
///
/// u32 counts as i32, and u8 as bool: for the bytes of a cache there is [`view_as`]. A tensor of rank 0 counts as a
/// list of one.
pub fn view(tensor: &candle_core::Tensor) -> Result<Tensor<candle_core::Tensor>> {
    let dtype = match tensor.dtype() {
        Candle::BF16 => DType::BF16,
        Candle::F16 => DType::F16,
        Candle::F32 => DType::F32,
        Candle::F8E4M3 => DType::E4M3,
        Candle::I32 | Candle::U32 => DType::I32,
        Candle::I64 => DType::I64,
        Candle::U8 => DType::Bool,
        other => {
            return Err(Error::invalid(
                "tensor",
                other.as_str(),
                "bf16, f16, f32, f8e4m3, i32, u32, i64 or u8",
            ));
        }
    };
    let (shape, strides) =
        if tensor.rank() == 0 { (&[1][..], &[1][..]) } else { (tensor.dims(), tensor.stride()) };
    let whole = Tensor::new(tensor.clone(), dtype, shape);
    Ok(whole.with_strides(strides).with_offset(tensor.layout().start_offset()))
}

/// A [`view`] of a u8 tensor whose bytes are e4m3, e5m2 or NVFP4. Any other tensor must have `dtype` already.
pub fn view_as(tensor: &candle_core::Tensor, dtype: DType) -> Result<Tensor<candle_core::Tensor>> {
    let mut view = view(tensor)?;
    if view.dtype != dtype && (tensor.dtype() != Candle::U8 || dtype.bytes() != 1) {
        let accepted = format!("{dtype}{}", if dtype.bytes() == 1 { " or u8" } else { "" });
        return Err(Error::invalid("tensor", tensor.dtype().as_str(), accepted));
    }
    view.dtype = dtype;
    Ok(view)
}

enum Engine {
    Cpu(Cpu),
    #[cfg(feature = "candle-cuda")]
    Cuda(Box<crate::Gpu<crate::Driver>>),
}

/// The calls for one device. Keep it: it holds the compiled kernels. No call records a gradient.
pub struct Ops {
    device: Device,
    engine: Engine,
}

impl Ops {
    /// For the CPU, or with the feature `candle-cuda` an NVIDIA GPU.
    pub fn new(device: &Device) -> Result<Self> {
        let engine = match device {
            Device::Cpu => Engine::Cpu(Cpu::new()),
            #[cfg(feature = "candle-cuda")]
            Device::Cuda(cuda) => {
                Engine::Cuda(Box::new(crate::Gpu::new(crate::Driver::from_cudarc(cuda.cuda_stream())?)?))
            }
            _ => {
                let served = "the CPU, and CUDA with the feature candle-cuda";
                return Err(Error::Unsupported(format!(
                    "{:?}: attn serves candle on {served}",
                    device.location()
                )));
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
            tensor
                .dims4()
                .map_err(|_| Error::invalid(name, format_args!("shape {:?}", tensor.dims()), "four axes"))
        };
        let ((requests, len, ..), (_, kv_len, ..)) = (axes("q", q)?, axes("k", k)?);
        let dtype = if q.dtype().size_in_bytes() == 1 { Candle::BF16 } else { q.dtype() };
        let shape = (requests, len, config.heads, config.value_size);
        let batch = Batch::new(requests, Queries::Uniform { len }, Keys::Dense { len: kv_len });
        batch.check(config, |_| 0)?;
        let out = candle_core::Tensor::zeros(shape, dtype, &self.device).map_err(candle_error)?;
        let typed = |tensor: &candle_core::Tensor, dtype| view_as(tensor, dtype).or_else(|_| view(tensor));
        let (q, k, v) =
            (typed(q, config.query_type)?, typed(k, config.cache_type)?, typed(v, config.cache_type)?);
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
            #[cfg(feature = "candle-cuda")]
            Engine::Cuda(gpu) => storages.on_cuda(&outputs, gpu, |loans| {
                gpu.attend(config, &batch.map(|id| &*loans[*id]), &operands.map(|id| &*loans[*id]))
            }),
        }
    }

    /// Writes new keys and values into their caches.
    pub fn append(&self, write: &Append<candle_core::Tensor>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let write = write.map(storages.number());
        let outputs = [&write.k_cache, &write.v_cache];
        match &self.engine {
            Engine::Cpu(cpu) => {
                storages.on_cpu(&outputs, |memory| cpu.append(write.map(|id| memory.slice(*id))))
            }
            #[cfg(feature = "candle-cuda")]
            Engine::Cuda(gpu) => {
                storages.on_cuda(&outputs, gpu, |loans| gpu.append(&write.map(|id| &*loans[*id])))
            }
        }
    }

    /// Writes new tokens into an MLA cache.
    pub fn write_mla_cache(&self, write: &MlaWrite<candle_core::Tensor>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let write = write.map(storages.number());
        match &self.engine {
            Engine::Cpu(cpu) => storages
                .on_cpu(&[&write.cache], |memory| cpu.write_mla_cache(write.map(|id| memory.slice(*id)))),
            #[cfg(feature = "candle-cuda")]
            Engine::Cuda(gpu) => storages
                .on_cuda(&[&write.cache], gpu, |loans| gpu.write_mla_cache(&write.map(|id| &*loans[*id]))),
        }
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
            #[cfg(feature = "candle-cuda")]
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
            #[cfg(feature = "candle-cuda")]
            Engine::Cuda(gpu) => {
                storages.on_cuda(&outputs, gpu, |loans| gpu.merge(&merge.map(|id| &*loans[*id])))
            }
        }
    }

    /// See [`Gpu::take_status`](crate::Gpu::take_status). On the CPU a bad entry is refused instead.
    pub fn take_status(&self) -> Result<Status> {
        match &self.engine {
            Engine::Cpu(_) => Ok(Status::default()),
            #[cfg(feature = "candle-cuda")]
            Engine::Cuda(gpu) => gpu.take_status(),
        }
    }
}
