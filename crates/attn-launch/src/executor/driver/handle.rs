//! The executor itself: a stream, and what it shares with the others of its GPU.

use super::buffer::DeviceBuffer;
use super::code::{CodeCache, Compiler};
use super::mirror::Mirror;
use super::shared::Shared;
use super::stream::{Loaded, Owner, Stream};
use crate::executor::backend::{Backend, Executor, Watch};
use crate::executor::{Binding, Launch};
use attn_kernels::Kernel;
use attn_spec::{DeviceInfo, Mistake, Place, Result};
use std::ffi::c_void;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// An [`Executor`] on a CUDA or HIP stream of your own, with no CubeCL runtime. Clones share its compiled kernels.
///
/// Calls are queued on that stream, and so join its graph capture if there is one. Compiled kernels are kept on
/// disk for later processes: see [`Self::with_code_cache`].
///
/// ```no_run
/// use attn_launch::{Driver, Gpu};
///
/// // SAFETY: the default stream always exists.
/// let gpu = Gpu::new(unsafe { Driver::from_hip(std::ptr::null_mut()) }?)?;
/// # Ok::<(), attn_launch::Error>(())
/// ```
#[derive(Clone)]
pub struct Driver {
    pub(super) stream: Arc<Stream>,
    pub(super) shared: Arc<Shared>,
    cache: CodeCache,
}

impl Driver {
    pub(super) fn on(stream: Stream, device: DeviceInfo, compiler: impl Compiler + 'static) -> Self {
        let stream = Arc::new(stream);
        let shared = Arc::new(Shared::new(stream.clone(), device, Box::new(compiler)));
        Self { stream, shared, cache: CodeCache::from_environment() }
    }

    /// The same driver on another stream, which must be of its context and outlive it and its buffers.
    pub(crate) unsafe fn beside(&self, handle: usize, owner: Option<Owner>) -> Self {
        // SAFETY: the caller vouches for the stream.
        Self { stream: unsafe { self.shared.stream(handle, owner) }, ..self.clone() }
    }

    /// Keeps compiled kernels in `folder`, or nowhere. The default is `$ATTN_CACHE_DIR` (nowhere if that is
    /// empty), or else `attn` in the user's cache folder. Whoever can write there can run code on the GPU.
    pub fn with_code_cache(self, folder: Option<PathBuf>) -> Self {
        Self { cache: CodeCache::new(folder), ..self }
    }

    /// On the per-thread stream, waits for calls that another thread has queued, so that this one may free what they use.
    #[doc(hidden)]
    pub fn catch_up(&self) -> Result<()> {
        self.stream.with(|_| Ok(()))
    }

    pub(super) fn function(&self, kernel: Kernel) -> Result<Loaded> {
        self.shared.function(kernel, &self.cache)
    }

    fn is_of_own_stream(&self, buffer: &DeviceBuffer) -> bool {
        buffer.stream.is_none_or(|stream| stream == self.stream.identity())
    }

    /// Of other streams' buffers, only this GPU's own allocations can be kept until this stream has used them.
    fn address(&self, buffer: &DeviceBuffer) -> Result<u64> {
        if !self.is_of_own_stream(buffer) {
            let ours = buffer.allocation.as_ref().filter(|allocation| self.shared.has(&allocation.stream));
            let foreign =
                || Mistake::Foreign.error("buffer", "one of another stream", "one of this driver's stream");
            ours.ok_or_else(foreign)?.admit(&self.stream)?;
        }
        Ok(buffer.address)
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [_, stream] = self.stream.identity();
        f.debug_struct("Driver")
            .field("stream", &format_args!("{stream:#x}"))
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

impl Executor for Driver {
    type Buffer = DeviceBuffer;
}

impl Backend<DeviceBuffer> for Driver {
    type Stream = Arc<Stream>;

    fn stream(&self) -> Arc<Stream> {
        self.stream.clone()
    }

    fn order(&self, earlier: &Arc<Stream>, later: &Arc<Stream>) -> Result<()> {
        later.follow(earlier)
    }

    fn claim(&self, workspace: &mut DeviceBuffer) -> Result<()> {
        let is_own = self.is_of_own_stream(workspace);
        Mistake::Foreign.unless(
            is_own,
            "workspace",
            "one of another stream",
            "one of this driver's stream",
        )?;
        let Some(allocation) = &mut workspace.allocation else { return Ok(()) };
        let cloned = || Mistake::Overlap.error("workspace", "memory that a clone has too", "its own");
        Arc::get_mut(allocation).ok_or_else(cloned)?.claim()
    }

    fn describe(&self) -> Result<DeviceInfo> {
        Ok(self.shared.device.clone())
    }

    fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.stream, bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<DeviceBuffer> {
        let mut buffer = self.allocate(bytes.len())?;
        if !bytes.is_empty() {
            // SAFETY: the buffer has this size, and `bytes` is borrowed until the stream has read it.
            unsafe { self.stream.write(buffer.address, bytes) }?;
            self.wait()?;
            buffer.set_ready();
        }
        Ok(buffer)
    }

    fn download(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.bytes];
        if !bytes.is_empty() {
            // SAFETY: the buffer has this size, and `bytes` is kept until the stream has written it.
            unsafe { self.stream.read(self.address(buffer)?, bytes.as_mut_slice()) }?;
        }
        self.wait().map(|()| bytes)
    }

    fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    fn clear(&self, buffer: &DeviceBuffer, bytes: Range<usize>) -> Result<()> {
        // SAFETY: the range is in the buffer, and the stream orders the write with its other uses.
        unsafe { self.stream.clear(self.address(buffer)? + bytes.start as u64, bytes.len()) }
    }

    fn place(buffer: &DeviceBuffer) -> Option<Place> {
        Some(Place { allocation: 0, start: buffer.address })
    }

    fn watch(&self, buffer: &DeviceBuffer) -> Result<Box<dyn Watch>> {
        Ok(Box::new(Mirror::new(&self.stream, buffer)?))
    }

    fn size(buffer: &DeviceBuffer) -> usize {
        buffer.bytes
    }

    fn start(buffer: &DeviceBuffer) -> usize {
        buffer.address as usize % 256
    }

    fn is_writable(buffer: &DeviceBuffer) -> bool {
        buffer.writable
    }

    fn launch(&self, launch: Launch<DeviceBuffer>) -> Result<()> {
        fn pointer<T>(argument: &T) -> *mut c_void {
            std::ptr::from_ref(argument).cast_mut().cast()
        }
        let Launch { kernel, grid, maps, buffers, scalars } = launch;
        let address = |binding: &Binding<_>| Ok(self.address(binding.buffer)? + binding.offset as u64);
        let addresses = buffers.iter().map(address).collect::<Result<Vec<_>>>()?;
        let maps = maps
            .iter()
            .map(|map| self.stream.encode(address(&map.data)?, map.shape, map.strides, map.box_keys))
            .collect::<Result<Vec<_>>>()?;
        let info = kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)).data;

        // The scalars are passed by value, so a capture has nothing to upload.
        let mut arguments: Vec<_> = maps.iter().map(pointer).chain(addresses.iter().map(pointer)).collect();
        arguments.push(info.as_ptr().cast_mut().cast());
        // SAFETY: the arguments follow the kernel's one signature, and every view was checked against its buffer.
        unsafe { self.stream.launch(&kernel, self.function(kernel)?, grid, &mut arguments) }
    }
}
