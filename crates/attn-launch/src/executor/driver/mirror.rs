//! A few words of device memory that the host can look at without waiting.

use super::buffer::Allocation;
use super::stream::Stream;
use super::{DeviceBuffer, Driver};
use attn_spec::{Error, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

type Words = [AtomicU32; 4];

const BYTES: usize = size_of::<Words>();

/// A copy of a buffer in page-locked host memory. Dropping it waits for the stream. A graph that has captured a
/// refresh must not be replayed after that.
pub struct Mirror {
    stream: Arc<Stream>,
    address: u64,
    _kept: Arc<Allocation>,
    copy: *mut Words,
}

// SAFETY: the pointer is to memory of its own, which the host reads only atomically.
unsafe impl Send for Mirror {}
// SAFETY: likewise.
unsafe impl Sync for Mirror {}

impl Driver {
    pub(crate) fn mirror(&self, buffer: &DeviceBuffer) -> Result<Mirror> {
        let refusal = || Error::invalid("buffer", format_args!("{buffer:?}"), "an allocation of 16 bytes");
        let _kept = buffer.allocation.clone().filter(|_| buffer.bytes == BYTES).ok_or_else(refusal)?;
        let (address, copy) = (self.address(buffer)?, self.stream.allocate_locked(BYTES)?.cast::<Words>());
        // SAFETY: the memory is new, has this size, and is aligned for any type.
        unsafe { copy.write(Words::default()) };
        Ok(Mirror { stream: self.stream.clone(), address, _kept, copy })
    }
}

impl Mirror {
    /// Queues a copy of the buffer.
    pub fn refresh(&self) -> Result<()> {
        // SAFETY: both sides have this size, and are freed only after the stream has run the copy.
        unsafe { self.stream.read(self.address, std::ptr::slice_from_raw_parts_mut(self.copy.cast(), BYTES)) }
    }

    /// What has arrived so far, which is zeros at first. The words may come from different refreshes.
    pub fn latest(&self) -> [u32; 4] {
        // SAFETY: the memory lives as long as `self`.
        unsafe { &*self.copy }.each_ref().map(|word| word.load(Relaxed))
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        // SAFETY: this stream allocated it, and nothing reads it any more.
        drop(unsafe { self.stream.free_locked(self.copy.cast()) });
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_mirror_follows_its_buffer_and_keeps_it() {
    use crate::executor::Backend;
    let driver = super::OwnStream::hip(0).unwrap().0;
    assert!(driver.mirror(&driver.allocate(4).unwrap()).is_err());
    let mirror = driver.mirror(&driver.upload(bytemuck::bytes_of(&[1u32, 2, 3, 4])).unwrap()).unwrap();
    assert_eq!(mirror.latest(), [0; 4]);
    mirror.refresh().and_then(|()| driver.wait()).unwrap();
    assert_eq!(std::thread::spawn(move || mirror.latest()).join().unwrap(), [1, 2, 3, 4]);
}
