//! A driver's GPU on further streams.

use crate::executor::backend::Backend;
use crate::{Driver, Gpu};
use attn_spec::{Mistake, Result};
use std::ffi::c_void;

impl Gpu<Driver> {
    /// This GPU, with its calls queued on another `CUstream` or `hipStream_t`. It calls nothing in the vendor's driver,
    /// so it is cheap enough for each call, and safe in a capture.
    ///
    /// The two share their kernels, their status, their plans and the buffers that they allocate. Calls on two streams
    /// are in no order, until one [follows](Self::follow) the other.
    ///
    /// # Safety
    ///
    /// The stream must be of this GPU's context or device, and outlive all handles to this GPU and the buffers that they
    /// allocate.
    pub unsafe fn on_stream(&self, stream: *mut c_void) -> Self {
        // SAFETY: the caller vouches for the stream.
        self.with_executor(unsafe { self.executor().beside(stream as usize, None) })
    }

    /// [`Self::on_stream`] for a cudarc stream of the same context, which the GPU then keeps.
    ///
    /// ```no_run
    /// use attn_launch::{Driver, Gpu};
    ///
    /// let context = cudarc::driver::CudaContext::new(0)?;
    /// let gpu = Gpu::new(Driver::from_cudarc(context.new_stream()?)?)?;
    /// let side = gpu.on_cudarc(&context.new_stream()?)?;
    /// side.follow(&gpu)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "cudarc")]
    pub fn on_cudarc(&self, stream: &std::sync::Arc<cudarc::driver::CudaStream>) -> Result<Self> {
        Ok(self.with_executor(self.executor().beside_cudarc(stream)?))
    }

    /// Makes later calls on this stream run after those that `earlier`, the same GPU on another, has queued. The host
    /// does not wait.
    pub fn follow(&self, earlier: &Self) -> Result<()> {
        Mistake::Foreign.unless(self.is(earlier), "earlier", "another GPU", "this one, on any stream")?;
        self.executor().order(&earlier.executor().stream(), &self.executor().stream())
    }
}
