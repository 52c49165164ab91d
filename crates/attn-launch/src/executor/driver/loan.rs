//! The safe way to a driver and its buffers, from cudarc. It uses nothing that depends on cudarc's version of CUDA.

use super::stream::Stream;
use super::{DeviceBuffer, Driver};
use attn_spec::{Mistake, Result};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use std::sync::Arc;

/// A borrowed cudarc slice, as a [`DeviceBuffer`]. When it is dropped, cudarc learns of the calls that used it.
pub struct Loan<'a> {
    buffer: DeviceBuffer,
    stream: &'a Stream,
    in_use: Option<SyncOnDrop<'a>>,
}

impl std::ops::Deref for Loan<'_> {
    type Target = DeviceBuffer;

    fn deref(&self) -> &DeviceBuffer {
        &self.buffer
    }
}

impl std::fmt::Debug for Loan<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Loan").field(&self.buffer).finish()
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // cudarc would leave its context current.
        let _entered = self.stream.enter();
        self.in_use = None;
    }
}

fn handles(stream: &CudaStream) -> [usize; 2] {
    [stream.context().cu_ctx() as usize, stream.cu_stream() as usize]
}

impl Driver {
    /// Launches on a cudarc stream.
    pub fn from_cudarc(stream: Arc<CudaStream>) -> Result<Self> {
        let [context, handle] = handles(&stream);
        // SAFETY: the owner keeps both alive.
        unsafe { Self::on_cuda(Some(context), handle, Some(stream)) }
    }

    /// The same driver on another cudarc stream of its context.
    pub(crate) fn beside_cudarc(&self, stream: &Arc<CudaStream>) -> Result<Self> {
        let [context, handle] = handles(stream);
        let is_ours = context == self.stream.identity()[0];
        Mistake::Foreign.unless(is_ours, "stream", "one of another context", "one of this GPU's")?;
        // SAFETY: the stream is of this context, and the owner keeps it alive.
        Ok(unsafe { self.beside(handle, Some(stream.clone())) })
    }

    /// Borrows a slice or view, to be an input. It must belong to this driver's cudarc stream.
    pub fn lend<'a, T>(&'a self, slice: &'a impl DevicePtr<T>) -> Result<Loan<'a>> {
        let (stream, _entered) = (self.cudarc_stream(slice.stream())?, self.stream.enter()?);
        Ok(self.loan(slice.device_ptr(stream), slice.num_bytes(), false))
    }

    /// Borrows a slice or view, to be an output or an input.
    pub fn lend_mut<'a, T>(&'a self, slice: &'a mut impl DevicePtrMut<T>) -> Result<Loan<'a>> {
        let (stream, _entered) = (self.cudarc_stream(slice.stream())?, self.stream.enter()?);
        let bytes = slice.num_bytes();
        Ok(self.loan(slice.device_ptr_mut(stream), bytes, true))
    }

    /// This driver's stream, if that is `other`. cudarc frees a slice on its own stream, and cannot be relied on to
    /// wait for another.
    fn cudarc_stream(&self, other: &CudaStream) -> Result<&CudaStream> {
        let own = self.stream.owner.as_deref().and_then(|owner| owner.downcast_ref::<CudaStream>());
        own.filter(|own| handles(own) == handles(other)).ok_or_else(|| {
            Mistake::Foreign.error("slice", "one of another stream", "one of the driver's cudarc stream")
        })
    }

    fn loan<'a>(
        &'a self,
        (address, in_use): (u64, SyncOnDrop<'a>),
        bytes: usize,
        writable: bool,
    ) -> Loan<'a> {
        // SAFETY: the loan borrows the slice, whose release is queued on this same stream.
        let mut buffer = unsafe { DeviceBuffer::from_raw(address, bytes) };
        (buffer.writable, buffer.stream) = (writable, Some(self.stream.identity()));
        Loan { buffer, stream: &self.stream, in_use: Some(in_use) }
    }
}
