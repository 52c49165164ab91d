//! An executor with no device, for seeing what a call would launch on any GPU.

use super::backend::{Backend, Executor, Watch};
use super::launch::Launch;
use crate::lock::lock;
use attn_kernels::Kernel;
use attn_spec::{DeviceInfo, Error, Lack, Place, Result};
use std::ops::Range;
use std::sync::Mutex;

/// Records launches and runs nothing. A buffer is only its size.
#[derive(Debug)]
pub struct DryRun {
    device: DeviceInfo,
    launches: Mutex<Vec<(Kernel, [u32; 2])>>,
}

impl DryRun {
    /// Stands for `device`.
    pub fn new(device: DeviceInfo) -> Self {
        Self { device, launches: Mutex::default() }
    }

    /// The kernel and grid of each launch since the last call.
    pub fn take_launches(&self) -> Vec<(Kernel, [u32; 2])> {
        std::mem::take(&mut lock(&self.launches))
    }
}

impl Executor for DryRun {
    type Buffer = usize;
}

fn no_results() -> Error {
    Error::Unsupported(Lack::Feature("a dry run has no results".into()))
}

impl Backend<usize> for DryRun {
    const RUNS: bool = false;

    type Stream = ();

    fn stream(&self) {}

    fn order(&self, (): &(), (): &()) -> Result<()> {
        Ok(())
    }

    fn describe(&self) -> Result<DeviceInfo> {
        Ok(self.device.clone())
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        Ok(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<usize> {
        Ok(bytes.len())
    }

    fn download(&self, _: &usize) -> Result<Vec<u8>> {
        Err(no_results())
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn clear(&self, _: &usize, _: Range<usize>) -> Result<()> {
        Ok(())
    }

    fn size(buffer: &usize) -> usize {
        *buffer
    }

    fn place(_: &usize) -> Option<Place> {
        None
    }

    fn watch(&self, _: &usize) -> Result<Box<dyn Watch>> {
        Err(no_results())
    }

    fn launch(&self, launch: Launch<usize>) -> Result<()> {
        lock(&self.launches).push((launch.kernel, launch.grid));
        Ok(())
    }
}
