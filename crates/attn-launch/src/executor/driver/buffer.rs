//! Device memory as an address.

use super::stream::Stream;
use attn_spec::Result;
use std::sync::Arc;

/// Device memory for a [`Driver`](super::Driver): its own allocation, or yours.
pub struct DeviceBuffer {
    pub(super) address: u64,
    pub(super) bytes: usize,
    pub(super) writable: bool,
    /// The one stream that may use it, if that is known.
    pub(super) stream: Option<[usize; 2]>,
    /// What keeps the memory, if it is ours.
    pub(super) allocation: Option<Arc<Allocation>>,
}

/// An address, and the stream that frees it.
pub(super) struct Allocation(u64, Arc<Stream>);

impl DeviceBuffer {
    /// Stands for `bytes` of your memory at the device address `address`. It copies and frees nothing.
    ///
    /// # Safety
    ///
    /// The driver's GPU must be able to reach that memory until its stream has run every call that was given
    /// this buffer, and every graph that captured one. Meanwhile no other stream may write it, nor read it if
    /// it is an output.
    pub unsafe fn from_raw(address: u64, bytes: usize) -> Self {
        Self { address, bytes, writable: true, stream: None, allocation: None }
    }

    /// The device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(super) fn allocate(stream: &Arc<Stream>, bytes: usize) -> Result<Self> {
        // Kernels read narrow elements a whole word at a time.
        let address = stream.allocate(bytes.max(1).checked_next_multiple_of(16).unwrap_or(bytes))?;
        Ok(Self {
            address,
            bytes,
            writable: true,
            stream: Some(stream.identity()),
            allocation: Some(Arc::new(Allocation(address, stream.clone()))),
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this stream allocated it, and frees it after the calls that are queued.
        drop(unsafe { self.1.free(self.0) });
    }
}

impl std::fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:#x}", self.bytes, self.address)
    }
}
