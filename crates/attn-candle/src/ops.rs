//! A device, and the calls that need no plan.

use crate::storages::Storages;
use attn_cpu::Cpu;
use attn_spec::{
    Append, Cache, Config, Error, Index, Lack, Merge, MlaWrite, PageCopy, PageOrder, Result, Status, TopK,
    Write,
};
use candle_core::{DType as Candle, Device};
use std::borrow::Borrow;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Engine {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Cuda(attn_launch::Gpu<attn_launch::Driver>),
}

/// The calls for one device. Keep it: it holds the compiled kernels, which its clones share. No call records a gradient.
///
/// Arguments hold [`view`](crate::view)s of tensors, or references to them.
#[derive(Clone, Debug)]
pub struct Ops {
    /// Its address tells these and their clones from others.
    pub(crate) device: Arc<Device>,
    pub(crate) engine: Engine,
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
        Ok(Self { device: device.clone().into(), engine })
    }

    /// Uses a table that `attn tune` wrote for this kind of GPU, in the attentions that are made from now on. Gives a warning
    /// for each entry that is left out. The CPU has no tables.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn load_tuning(&mut self, table: &[u8]) -> Result<Vec<String>> {
        match &mut self.engine {
            Engine::Cpu(_) => Err(Error::Unsupported(Lack::Feature("the CPU takes no tuning table".into()))),
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => gpu.load_tuning(table),
        }
    }

    /// One layer's cache of `pages`, of any type and layout. Each buffer is a flat tensor of bytes.
    pub fn allocate_cache(
        &self,
        config: &Config,
        pages: usize,
        order: PageOrder,
    ) -> Result<Cache<candle_core::Tensor>> {
        Cache::allocate(config, pages, order, |bytes| self.zeros(&[bytes], Candle::U8))
    }

    /// A tensor that a call is about to fill.
    pub(crate) fn output(&self, shape: &[usize], dtype: Candle) -> Result<candle_core::Tensor> {
        if self.device.is_cpu() {
            return self.zeros(shape, dtype);
        }
        // SAFETY: any bits in a GPU's memory are valid numbers.
        Ok(unsafe { candle_core::Tensor::empty(shape, dtype, &self.device) }?)
    }

    fn zeros(&self, shape: &[usize], dtype: Candle) -> Result<candle_core::Tensor> {
        // candle aborts if the host refuses it memory.
        let bytes = shape.iter().fold(dtype.size_in_bytes(), |bytes, len| bytes.saturating_mul(*len));
        if self.device.is_cpu() && Vec::<u8>::new().try_reserve_exact(bytes).is_err() {
            return Err(Error::OutOfMemory(format!("{bytes} bytes")));
        }
        Ok(candle_core::Tensor::zeros(shape, dtype, &self.device)?)
    }

    /// Writes new tokens into a cache, with any norm, RoPE and queries.
    pub fn write(&self, write: &Write<impl Borrow<candle_core::Tensor>>) -> Result<()> {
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
    pub fn append(&self, write: &Append<impl Borrow<candle_core::Tensor>>) -> Result<()> {
        self.write(&Write::from(write.map(Borrow::<candle_core::Tensor>::borrow)))
    }

    /// Writes new tokens into an MLA cache.
    pub fn write_mla_cache(&self, write: &MlaWrite<impl Borrow<candle_core::Tensor>>) -> Result<()> {
        self.write(&Write::from(write.map(Borrow::<candle_core::Tensor>::borrow)))
    }

    /// Copies whole pages, within one tensor or between two.
    pub fn copy_pages(&self, copy: &PageCopy<impl Borrow<candle_core::Tensor>>) -> Result<()> {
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
    pub fn merge(&self, merge: &Merge<impl Borrow<candle_core::Tensor>>) -> Result<()> {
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

    /// Scores keys with an indexer, and lists the best.
    pub fn index(&self, index: &Index<impl Borrow<candle_core::Tensor>>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let index = index.map(storages.number());
        let outputs = Vec::from_iter(index.outputs().into_iter().map(|output| output.1));
        match &self.engine {
            Engine::Cpu(cpu) => {
                storages.on_cpu(&outputs, |memory| cpu.index(index.map(|id| memory.slice(*id))))
            }
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => storages.on_cuda(&outputs, gpu, |loans| {
                let index = index.map(|id| &*loans[*id]);
                crate::cuda::Workspace::new(gpu, &self.device, gpu.index_workspace_bytes(&index)?)?
                    .lend(|workspace| gpu.index(&index, workspace))
            }),
        }
    }

    /// Lists the columns of each row's greatest scores.
    pub fn top_k(&self, top_k: &TopK<impl Borrow<candle_core::Tensor>>) -> Result<()> {
        let storages = Storages::new(&self.device);
        let top_k = top_k.map(storages.number());
        let outputs = Vec::from_iter(top_k.outputs().into_iter().map(|output| output.1));
        match &self.engine {
            Engine::Cpu(cpu) => {
                storages.on_cpu(&outputs, |memory| cpu.top_k(top_k.map(|id| memory.slice(*id))))
            }
            #[cfg(feature = "cuda")]
            Engine::Cuda(gpu) => {
                storages.on_cuda(&outputs, gpu, |loans| gpu.top_k(&top_k.map(|id| &*loans[*id])))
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
