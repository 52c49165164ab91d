//! A few words of device memory that the host can look at without waiting.

use super::buffer::{Allocation, DeviceBuffer};
use super::stream::Stream;
use crate::executor::backend::Watch;
use attn_spec::{Mistake, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// A copy of a buffer in page-locked host memory. Dropping it waits for the stream. It keeps out of a capture, which
/// waiting for a fault would end.
pub struct Mirror {
    stream: Arc<Stream>,
    address: u64,
    _kept: Arc<Allocation>,
    copy: *mut [u8],
}

// SAFETY: the pointer is to memory of its own, which the host reads only atomically.
unsafe impl Send for Mirror {}
// SAFETY: likewise.
unsafe impl Sync for Mirror {}

impl Mirror {
    pub fn new(stream: &Arc<Stream>, buffer: &DeviceBuffer) -> Result<Self> {
        let refusal =
            || Mistake::Foreign.error("buffer", format_args!("{buffer:?}"), "one that the driver allocated");
        let _kept = buffer.allocation.clone().ok_or_else(refusal)?;
        let start = stream.allocate_locked(buffer.bytes)?;
        // SAFETY: the memory is new, and has this size.
        unsafe { start.write_bytes(0, buffer.bytes) };
        let copy = std::ptr::slice_from_raw_parts_mut(start, buffer.bytes);
        Ok(Self { stream: stream.clone(), address: buffer.address, _kept, copy })
    }
}

impl Watch for Mirror {
    fn refresh(&self) -> Result<()> {
        if self.stream.is_capturing()? {
            return Ok(());
        }
        // SAFETY: both sides have this size, and are freed only after the stream has run the copy.
        unsafe { self.stream.read(self.address, self.copy) }
    }

    fn is_raised(&self) -> bool {
        // SAFETY: the memory lives as long as `self`, and an atomic byte has the layout of a byte.
        unsafe { &*(self.copy as *const [AtomicU8]) }.iter().any(|byte| byte.load(Relaxed) != 0)
            && self.stream.is_capturing() == Ok(false)
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: this stream allocated it, and nothing reads it any more.
        drop(unsafe { self.stream.free_locked(self.copy.cast()) });
    }
}
