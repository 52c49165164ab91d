//! Global memory, which is the host's, and a block's LDS.

use super::wave::POISON;
use anyhow::{Result, ensure};
use std::ops::Range;

/// Where LDS lies among flat addresses. No host memory does.
pub const LDS_APERTURE: u64 = 0xffff << 48;

pub struct Memory<'a> {
    pub lds: Vec<u8>,
    buffers: &'a [Range<usize>],
}

impl<'a> Memory<'a> {
    /// # Safety
    /// The buffers are memory that can be read and written, and that nothing else uses while this exists.
    pub unsafe fn new(buffers: &'a [Range<usize>], lds_bytes: usize) -> Self {
        Self { lds: vec![POISON as u8; lds_bytes], buffers }
    }

    pub fn global(&mut self, address: u64, bytes: usize) -> Result<&mut [u8]> {
        let start = address as usize;
        let holds = |buffer: &Range<usize>| buffer.contains(&start) && bytes <= buffer.end - start;
        ensure!(self.buffers.iter().any(holds), "an access outside a buffer, at {address:#x}");
        ensure!(start.is_multiple_of(bytes.min(4)), "a misaligned access, at {address:#x}");
        // SAFETY: the bytes lie in one of the buffers, and borrowing `self` keeps this the only reference.
        Ok(unsafe { std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), bytes) })
    }
}

/// The bytes of LDS that one instruction touches: as many at each of some addresses.
pub struct Patch {
    addresses: Vec<usize>,
    size: usize,
}

impl Patch {
    pub fn new(addresses: impl Iterator<Item = u32>, size: usize, lds: &[u8]) -> Result<Self> {
        let addresses: Vec<_> = addresses.map(|address| address as usize).collect();
        for address in &addresses {
            ensure!(address + size <= lds.len(), "an access outside LDS, at {address:#x}");
            ensure!(address.is_multiple_of(size.min(4)), "a misaligned access to LDS, at {address:#x}");
        }
        Ok(Self { addresses, size })
    }

    pub fn read(&self, lds: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.addresses.len() * self.size);
        self.addresses.iter().for_each(|address| bytes.extend_from_slice(&lds[*address..][..self.size]));
        bytes
    }

    pub fn write(&self, lds: &mut [u8], bytes: &[u8]) {
        for (address, piece) in self.addresses.iter().zip(bytes.chunks(self.size)) {
            lds[*address..][..self.size].copy_from_slice(piece);
        }
    }

    pub fn poison(&self, lds: &mut [u8]) {
        self.addresses.iter().for_each(|address| lds[*address..][..self.size].fill(POISON as u8));
    }
}
