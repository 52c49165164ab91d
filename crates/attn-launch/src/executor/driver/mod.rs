//! Launches on the caller's stream and pointers: `cubecl-cpp` makes the source, the vendor's compiler the
//! code, and the vendor's driver runs it.

mod buffer;
mod code;
#[cfg(feature = "cudarc")]
mod cuda;
#[cfg(feature = "hiprtc")]
mod hip;
mod names;

use super::{Backend, Binding, Executor, Launch, TensorMap};
use attn_kernels::Kernel;
use attn_spec::{DeviceInfo, Error, Result};
pub use buffer::DeviceBuffer;
use code::{CodeCache, Compiler};
#[cfg(feature = "cudarc")]
pub use cuda::Loan;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

/// The encoded form of a [`TensorMap`].
#[repr(C, align(128))]
struct EncodedMap([u64; 16]);

/// A kernel on the device. Its handles are kept as numbers, which threads may share.
#[derive(Clone, Copy, Debug)]
struct Loaded {
    module: usize,
    function: usize,
    shared_bytes: u32,
}

/// A vendor's stream. Methods that take an address need `bytes` of device memory there, until the stream
/// has run them.
trait Stream: std::any::Any + Send + Sync {
    /// Equal for two values exactly if they are the same stream.
    fn identity(&self) -> [usize; 2];
    fn describe(&self) -> Result<DeviceInfo>;
    fn compiler(&self) -> &dyn Compiler;
    fn allocate(&self, bytes: usize) -> Result<u64>;
    unsafe fn free(&self, address: u64) -> Result<()>;
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
    unsafe fn clear(&self, address: u64, bytes: usize) -> Result<()>;
    fn wait(&self) -> Result<()>;
    /// `code` must come from [`Self::compiler`].
    unsafe fn load(&self, code: &[u8], name: &CStr, shared_bytes: u32) -> Result<Loaded>;
    /// No launch of the kernel may be waiting.
    unsafe fn unload(&self, kernel: Loaded) -> Result<()>;
    /// `arguments` must point at the kernel's arguments.
    unsafe fn launch(
        &self,
        kernel: &Kernel,
        loaded: Loaded,
        grid: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()>;

    fn encode(&self, _address: u64, _map: &TensorMap<DeviceBuffer>) -> Result<EncodedMap> {
        Err(Error::Unsupported("this driver has no tensor maps".into()))
    }
}

/// An [`Executor`] on a CUDA or HIP stream of your own, with no CubeCL runtime.
///
/// Calls are queued on that stream, and so join its graph capture if there is one. Compiled kernels are kept on
/// disk for later processes: see [`Self::with_code_cache`].
pub struct Driver {
    stream: Arc<dyn Stream>,
    cache: CodeCache,
    loaded: Mutex<HashMap<Kernel, Loaded>>,
}

impl Driver {
    fn on(stream: impl Stream) -> Self {
        Self { stream: Arc::new(stream), cache: CodeCache::from_environment(), loaded: Mutex::default() }
    }

    /// Keeps compiled kernels in `folder`, or nowhere. The default is `$ATTN_CACHE_DIR` (nowhere if that is
    /// empty), or else `attn` in the user's cache folder. Whoever can write there can run code on the GPU.
    pub fn with_code_cache(mut self, folder: Option<PathBuf>) -> Self {
        self.cache = CodeCache::new(folder);
        self
    }

    fn function(&self, kernel: Kernel) -> Result<Loaded> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = loaded.get(&kernel) {
            return Ok(*function);
        }
        let code = self.cache.code(&kernel, self.stream.compiler())?;
        let name = CString::new(kernel.entry_point()).unwrap_or_default();
        // SAFETY: the code is this compiler's: a checksum vouches for what was read from disk.
        let function = unsafe { self.stream.load(&code.image, &name, code.shared_bytes) }?;
        Ok(*loaded.entry(kernel).or_insert(function))
    }

    /// Nothing would order the uses of another stream's buffer, or keep it until they end.
    fn address(&self, buffer: &DeviceBuffer) -> Result<u64> {
        if buffer.stream.is_some_and(|stream| stream != self.stream.identity()) {
            return Err(Error::invalid("buffer", "one of another stream", "one of this driver's stream"));
        }
        Ok(buffer.address)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let loaded = self.loaded.get_mut().unwrap_or_else(PoisonError::into_inner);
        if self.stream.wait().is_ok() {
            // SAFETY: the stream has run all its launches.
            loaded.drain().for_each(|(_, kernel)| drop(unsafe { self.stream.unload(kernel) }));
        }
    }
}

impl std::fmt::Debug for Driver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Driver").field("cache", &self.cache).finish_non_exhaustive()
    }
}

impl Executor for Driver {
    type Buffer = DeviceBuffer;
}

impl Backend<DeviceBuffer> for Driver {
    fn describe(&self) -> Result<DeviceInfo> {
        self.stream.describe()
    }

    fn allocate(&self, bytes: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::allocate(&self.stream, bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<DeviceBuffer> {
        let buffer = self.allocate(bytes.len())?;
        if !bytes.is_empty() {
            // SAFETY: the buffer has this size, and `bytes` is borrowed until the stream has read it.
            unsafe { self.stream.write(buffer.address, bytes) }?;
            self.wait()?;
        }
        Ok(buffer)
    }

    fn download(&self, buffer: &DeviceBuffer) -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.bytes];
        if !bytes.is_empty() {
            // SAFETY: the buffer has this size, and `bytes` is kept until the stream has written it.
            unsafe { self.stream.read(self.address(buffer)?, &mut bytes) }?;
        }
        self.wait().map(|()| bytes)
    }

    fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    fn clear(&self, buffer: &DeviceBuffer) -> Result<()> {
        // SAFETY: the range is exactly the buffer, and the stream orders the write with its other uses.
        unsafe { self.stream.clear(self.address(buffer)?, buffer.bytes) }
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
            .map(|map| self.stream.encode(address(&map.data)?, map))
            .collect::<Result<Vec<_>>>()?;
        let info = kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)).data;

        // The scalars are passed by value, so a capture has nothing to upload.
        let mut arguments: Vec<_> = maps.iter().map(pointer).chain(addresses.iter().map(pointer)).collect();
        arguments.push(info.as_ptr().cast_mut().cast());
        // SAFETY: the arguments follow the kernel's one signature, and every view was checked against its buffer.
        unsafe { self.stream.launch(&kernel, self.function(kernel)?, grid, &mut arguments) }
    }
}
