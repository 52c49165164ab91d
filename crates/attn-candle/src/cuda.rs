//! Plans on CUDA. A loan of a tensor lasts for one call, so a plan is kept as its workspace, and resumed by each run.

use attn_launch::{Attention, Batch, DeviceBuffer, Driver, Operands, Result};
use candle_core::{Device, cuda::cudarc::driver::CudaSlice};
use std::sync::{Mutex, PoisonError};

#[derive(Debug)]
pub struct Planned {
    planner: Attention<Driver>,
    /// candle allocates it, so that a capture treats it as it does any tensor.
    workspace: Mutex<CudaSlice<u8>>,
}

impl Drop for Planned {
    fn drop(&mut self) {
        // cudarc frees on the stream of the thread that drops, which by candle's default is that thread's own.
        drop(self.planner.gpu().executor().catch_up());
    }
}

impl Planned {
    pub fn new(planner: &Attention<Driver>, device: &Device, batch: &Batch<&DeviceBuffer>) -> Result<Self> {
        // SAFETY: a workspace may hold anything.
        let workspace = unsafe { device.as_cuda_device()?.alloc(planner.workspace_bytes(batch)?) }?;
        let planned = Self { planner: planner.clone(), workspace: workspace.into() };
        planned.in_workspace(|workspace| planner.plan(batch, workspace).map(drop))?;
        Ok(planned)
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
        self.in_workspace(|workspace| {
            // SAFETY: this planner filled the workspace for this batch, and only these runs can reach it.
            let plan = unsafe { self.planner.resume(batch, workspace) }?;
            attention.run(&plan, operands)
        })
    }

    fn in_workspace(&self, call: impl FnOnce(&mut DeviceBuffer) -> Result<()>) -> Result<()> {
        let mut slice = self.workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let (bytes, loan) = (slice.len(), self.planner.gpu().executor().lend_mut(&mut *slice)?);
        // SAFETY: the loan and the lock outlast the call, and the slice is freed after the launches: see `drop`.
        call(&mut unsafe { DeviceBuffer::from_raw(loan.address(), bytes) })
    }
}
