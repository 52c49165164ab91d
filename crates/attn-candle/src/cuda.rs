//! Workspaces and plans on CUDA. A loan of a tensor lasts for one call, so a plan is kept as its workspace, and resumed by each run.

use attn_launch::{Attention, Batch, DeviceBuffer, Driver, Gpu, Operands, Result};
use candle_core::{Device, cuda::cudarc::driver::CudaSlice};
use std::sync::{Mutex, PoisonError};

/// candle allocates it, so that a capture treats it as it does any tensor.
#[derive(Debug)]
pub struct Workspace {
    gpu: Gpu<Driver>,
    slice: Mutex<CudaSlice<u8>>,
}

impl Drop for Workspace {
    fn drop(&mut self) {
        // cudarc frees on the stream of the thread that drops, which by candle's default is that thread's own.
        drop(self.gpu.executor().catch_up());
    }
}

impl Workspace {
    pub fn new(gpu: &Gpu<Driver>, device: &Device, bytes: usize) -> Result<Self> {
        // SAFETY: a workspace may hold anything.
        let slice = unsafe { device.as_cuda_device()?.alloc(bytes.max(1)) }?;
        Ok(Self { gpu: gpu.clone(), slice: slice.into() })
    }

    pub fn lend(&self, call: impl FnOnce(&mut DeviceBuffer) -> Result<()>) -> Result<()> {
        let mut slice = self.slice.lock().unwrap_or_else(PoisonError::into_inner);
        let (bytes, loan) = (slice.len(), self.gpu.executor().lend_mut(&mut *slice)?);
        // SAFETY: the loan and the lock outlast the call, and the slice is freed after the launches: see `drop`.
        call(&mut unsafe { DeviceBuffer::from_raw(loan.address(), bytes) })
    }
}

#[derive(Debug)]
pub struct Planned {
    planner: Attention<Driver>,
    workspace: Workspace,
}

impl Planned {
    pub fn new(planner: &Attention<Driver>, device: &Device, batch: &Batch<&DeviceBuffer>) -> Result<Self> {
        let workspace = Workspace::new(planner.gpu(), device, planner.workspace_bytes(batch)?)?;
        workspace.lend(|workspace| planner.plan(batch, workspace).map(drop))?;
        Ok(Self { planner: planner.clone(), workspace })
    }

    /// # Safety
    ///
    /// `batch` must view the tensors that [`Self::new`] was given.
    pub unsafe fn run(
        &self,
        attention: &Attention<Driver>,
        batch: &Batch<&DeviceBuffer>,
        operands: &Operands<&DeviceBuffer>,
    ) -> Result<()> {
        self.workspace.lend(|workspace| {
            // SAFETY: this planner filled the workspace for this batch, and only these runs can reach it.
            let plan = unsafe { self.planner.resume(batch, workspace) }?;
            attention.run(&plan, operands)
        })
    }
}
