//! What the streams of one driver share: its compiler and its loaded kernels.

use super::code::{CodeCache, Compiler};
use super::stream::{Loaded, Owner, Stream};
use crate::lock::lock;
use attn_kernels::Kernel;
use attn_spec::{DeviceInfo, Result};
use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex};

pub struct Shared {
    pub device: DeviceInfo,
    pub compiler: Box<dyn Compiler>,
    /// Each kernel has a lock of its own, so that only those who need it wait while it compiles.
    loaded: Mutex<HashMap<Kernel, Arc<Mutex<Option<Loaded>>>>>,
    first: Arc<Stream>,
    /// Every stream that may have launched a kernel, each once.
    streams: Mutex<Vec<Arc<Stream>>>,
}

impl Shared {
    pub fn new(first: Arc<Stream>, device: DeviceInfo, compiler: Box<dyn Compiler>) -> Self {
        Self { device, compiler, loaded: Mutex::default(), streams: vec![first.clone()].into(), first }
    }

    pub fn function(&self, kernel: Kernel, cache: &CodeCache) -> Result<Loaded> {
        let slot = lock(&self.loaded).entry(kernel).or_default().clone();
        let mut slot = lock(&slot);
        if let Some(function) = *slot {
            return Ok(function);
        }
        let code = cache.code(&kernel, &*self.compiler)?;
        let name = CString::new(kernel.entry_point()).unwrap_or_default();
        // SAFETY: the code is this compiler's: a checksum vouches for what was read from disk.
        let function = unsafe { self.first.load(&code.image, &name, code.shared_bytes) }?;
        Ok(*slot.insert(function))
    }

    /// The stream must be of the first one's context, and outlive `self` and the result.
    pub unsafe fn stream(&self, handle: usize, owner: Option<Owner>) -> Arc<Stream> {
        let mut streams = lock(&self.streams);
        if let Some(known) = streams.iter().find(|stream| stream.identity()[1] == handle) {
            return known.clone();
        }
        // SAFETY: the caller vouches for the stream.
        let stream = Arc::new(unsafe { self.first.sibling(handle, owner) });
        streams.push(stream.clone());
        stream
    }

    pub fn has(&self, stream: &Arc<Stream>) -> bool {
        lock(&self.streams).contains(stream)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if lock(&self.streams).iter().all(|stream| stream.wait().is_ok()) {
            for kernel in lock(&self.loaded).values().filter_map(|slot| *lock(slot)) {
                // SAFETY: the streams have run all their launches.
                drop(unsafe { self.first.unload(kernel) });
            }
        }
    }
}
