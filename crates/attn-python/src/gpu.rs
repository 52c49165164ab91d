//! Calls on a GPU.

use crate::calls::{Call, Step};
use crate::memory::{GpuId, Memory};
use attn_launch::{Attention, DeviceBuffer, Driver, Error, Gpu, OwnStream, Result};
use std::sync::{Mutex, PoisonError};

/// It lasts as long as the process, like the graphs that may have captured its kernels.
pub struct Opened {
    id: GpuId,
    /// On a stream of its own, where it looks for faults.
    gpu: Gpu<Driver>,
    pub warnings: Vec<String>,
}

/// A tuning table can come only with the first use, since a run must choose the tiles that its plan did.
pub fn open(id: GpuId, table: Option<&[u8]>) -> Result<&'static Opened> {
    static OPEN: Mutex<Vec<&Opened>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(opened) = open.iter().find(|opened| opened.id == id) {
        let late = || Error::invalid("table", "one for a GPU that is in use", "one before its first call");
        return if table.is_some() { Err(late()) } else { Ok(opened) };
    }
    let select = move || match id {
        GpuId::Cuda(index) => OwnStream::cuda(index).map(|own| own.0),
        GpuId::Rocm(index) => OwnStream::hip(index).map(|own| own.0),
    };
    // That makes the GPU current, which the caller's thread must not notice.
    let driver =
        std::thread::spawn(select).join().map_err(|_| Error::Device("it could not be opened".into()))??;
    let mut gpu = Gpu::new(driver)?;
    let warnings = table.map(|table| gpu.load_tuning(table)).transpose()?.unwrap_or_default();
    let opened = Box::leak(Box::new(Opened { id, gpu, warnings }));
    open.push(opened);
    Ok(opened)
}

/// The memory must stay valid until the stream has run what it is used for.
unsafe fn buffer(memory: &Memory) -> DeviceBuffer {
    // SAFETY: the caller vouches for it.
    unsafe { DeviceBuffer::from_raw(memory.start as u64, memory.bytes) }
}

impl Opened {
    /// What the call needs beside its tensors, if anything.
    pub fn workspace_bytes(&self, call: &Call) -> Result<Option<usize>> {
        // SAFETY: nothing is launched.
        let own = |memory: &Memory| unsafe { buffer(memory) };
        match call {
            Call::Attention { config, batch, step: Step::Plan | Step::PlanAndRun(_) } => {
                Attention::new(&self.gpu, config.clone())?
                    .workspace_bytes(&batch.map(own).map(|buffer| buffer))
                    .map(Some)
            }
            Call::Index(index) => {
                self.gpu.index_workspace_bytes(&index.map(own).map(|buffer| buffer)).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// # Safety
    ///
    /// `stream` must be one of this GPU that lasts, and all memory must be freed in its order.
    pub unsafe fn run(
        &self,
        call: &Call,
        workspace: Option<Memory>,
        stream: usize,
        is_capturing: bool,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the memory.
        let (gpu, own) =
            (unsafe { self.gpu.on_stream(stream as _) }, |memory: &Memory| unsafe { buffer(memory) });
        let mut fresh = own(&workspace.unwrap_or(Memory { start: 0, bytes: 0, is_output: true }));
        let mut launch = || match call {
            Call::Index(index) => gpu.index(&index.map(own).map(|buffer| buffer), &mut fresh),
            Call::TopK(top_k) => gpu.top_k(&top_k.map(own).map(|buffer| buffer)),
            Call::Write(write) => gpu.write(&write.map(own).map(|buffer| buffer)),
            Call::Merge(merge) => gpu.merge(&merge.map(own).map(|buffer| buffer)),
            Call::CopyPages { cache, from, to } => {
                let (cache, from, to) = (cache.map(own), from.map(own), to.map(own));
                cache
                    .page_copies(from.borrowed(), to.borrowed())
                    .iter()
                    .try_for_each(|copy| gpu.copy_pages(copy))
            }
            Call::Attention { config, batch, step } => {
                let (attention, batch) = (Attention::new(&gpu, config.clone())?, batch.map(own));
                let batch = batch.map(|buffer| buffer);
                match step {
                    Step::Plan => attention.plan(&batch, &mut fresh).map(drop),
                    Step::WarmUp(operands) => {
                        attention.warm_up(&batch, &operands.map(own).map(|buffer| buffer))
                    }
                    Step::PlanAndRun(operands) => attention
                        .run(&attention.plan(&batch, &mut fresh)?, &operands.map(own).map(|buffer| buffer)),
                    Step::Run(operands, workspace) => {
                        let mut workspace = own(workspace);
                        // SAFETY: the package keeps a plan's config, batch and workspace together, and this GPU's
                        // tables never change.
                        let plan = unsafe { attention.resume(&batch, &mut workspace) }?;
                        attention.run(&plan, &operands.map(own).map(|buffer| buffer))
                    }
                }
            }
        };
        // Waiting for a fault, on any stream, would end PyTorch's capture.
        if is_capturing { launch() } else { self.gpu.watched(launch) }
    }

    /// # Safety
    ///
    /// `stream` must be one of this GPU that lasts.
    pub unsafe fn check_faults(&self, stream: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        let status = unsafe { self.gpu.on_stream(stream as _) }.take_status()?;
        if status.is_ok() { Ok(()) } else { Err(Error::Reported(status)) }
    }
}
