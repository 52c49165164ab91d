//! Launches on the caller's stream and pointers: `cubecl-cpp` makes the source, the vendor's compiler the
//! code, and the vendor's driver runs it.

#[macro_use]
mod library;

mod buffer;
mod code;
mod cuda;
mod hip;
#[cfg(feature = "cudarc")]
mod loan;
mod mirror;
mod names;
mod own;
mod rtc;
mod stream;

use super::{Backend, Binding, Executor, Launch, Watch};
use attn_kernels::Kernel;
use attn_spec::{DeviceInfo, Error, Place, Result};
pub use buffer::DeviceBuffer;
use code::{CodeCache, Compiler};
#[cfg(feature = "cudarc")]
pub use loan::Loan;
use mirror::Mirror;
pub use own::OwnStream;
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use stream::{Loaded, Stream};

/// An [`Executor`] on a CUDA or HIP stream of your own, with no CubeCL runtime.
///
/// Calls are queued on that stream, and so join its graph capture if there is one. Compiled kernels are kept on
/// disk for later processes: see [`Self::with_code_cache`].
pub struct Driver {
    stream: Arc<Stream>,
    device: DeviceInfo,
    compiler: Box<dyn Compiler>,
    cache: CodeCache,
    /// Each kernel has a lock of its own, so that only those who need it wait while it compiles.
    loaded: Mutex<HashMap<Kernel, Arc<Mutex<Option<Loaded>>>>>,
}

impl Driver {
    fn on(stream: Stream, device: DeviceInfo, compiler: impl Compiler + 'static) -> Self {
        let (stream, compiler) = (Arc::new(stream), Box::new(compiler));
        Self { stream, device, compiler, cache: CodeCache::from_environment(), loaded: Mutex::default() }
    }

    /// Keeps compiled kernels in `folder`, or nowhere. The default is `$ATTN_CACHE_DIR` (nowhere if that is
    /// empty), or else `attn` in the user's cache folder. Whoever can write there can run code on the GPU.
    pub fn with_code_cache(mut self, folder: Option<PathBuf>) -> Self {
        self.cache = CodeCache::new(folder);
        self
    }

    fn function(&self, kernel: Kernel) -> Result<Loaded> {
        let slot =
            self.loaded.lock().unwrap_or_else(PoisonError::into_inner).entry(kernel).or_default().clone();
        let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = *slot {
            return Ok(function);
        }
        let code = self.cache.code(&kernel, &*self.compiler)?;
        let name = CString::new(kernel.entry_point()).unwrap_or_default();
        // SAFETY: the code is this compiler's: a checksum vouches for what was read from disk.
        let function = unsafe { self.stream.load(&code.image, &name, code.shared_bytes) }?;
        Ok(*slot.insert(function))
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
            let kernels = loaded.values().filter_map(|slot| *slot.lock().ok()?);
            // SAFETY: the stream has run all its launches.
            kernels.for_each(|kernel| drop(unsafe { self.stream.unload(kernel) }));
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
        Ok(self.device.clone())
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

#[cfg(test)]
mod tests {
    use super::*;
    use attn_kernels::{Arch, Dialect};
    use std::sync::mpsc::{Receiver, Sender, channel};

    /// Says that it has begun, and fails once it is told to.
    struct Stuck(Sender<()>, Mutex<Receiver<()>>);

    impl Compiler for Stuck {
        fn dialect(&self) -> Dialect {
            Dialect::HipByValue
        }

        fn identity(&self) -> String {
            "stuck".into()
        }

        fn compile(&self, _: &str) -> Result<Vec<u8>> {
            self.0.send(()).unwrap();
            let told = self.1.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60));
            Err(Error::Device(format!("{told:?}")))
        }
    }

    #[test]
    #[ignore = "needs the emulator: cargo xtask test"]
    fn emulator_compiling_one_kernel_holds_up_no_other() {
        let [ready, slow] = [16, 8].map(|bytes| Kernel::CopyPages(Arch::Gfx950, bytes));
        let mut driver = OwnStream::hip(0).unwrap().0.with_code_cache(None);
        driver.function(ready).unwrap();
        let ((begin, begun), (tell, told)) = (channel(), channel());
        driver.compiler = Box::new(Stuck(begin, told.into()));
        std::thread::scope(|scope| {
            let compiling = scope.spawn(|| driver.function(slow));
            begun.recv().unwrap();
            driver.function(ready).unwrap();
            tell.send(()).unwrap();
            assert_eq!(compiling.join().unwrap().unwrap_err(), Error::Device("Ok(())".into()));
        });
    }
}
