//! A CUDA or HIP stream: the calls that the two have in common, each made in the right context.

use super::library::Opened;
use crate::lock::lock;
use attn_kernels::Kernel;
use attn_spec::{Error, Lack, Result};
use std::any::Any;
use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

/// `CU_STREAM_PER_THREAD` and `hipStreamPerThread`, which name another stream on each thread. It is candle's default.
const PER_THREAD: usize = 2;
/// `CU_EVENT_DISABLE_TIMING` and `hipEventDisableTiming`.
const UNTIMED: u32 = 2;

functions! {
    struct Runtime {
        fn allocate(address: &mut u64, bytes: usize) = cuMemAlloc_v2 | hipMalloc;
        fn free(address: u64) = cuMemFree_v2 | hipFree;
        fn allocate_in_order(address: &mut u64, bytes: usize, stream: usize) = cuMemAllocAsync | hipMallocAsync;
        fn free_in_order(address: u64, stream: usize) = cuMemFreeAsync | hipFreeAsync;
        fn allocate_locked(memory: &mut *mut u8, bytes: usize, flags: u32) = cuMemHostAlloc | hipHostMalloc;
        fn free_locked(memory: *mut u8) = cuMemFreeHost | hipHostFree;
        fn write(to: u64, from: *const u8, bytes: usize, stream: usize) = cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync;
        fn read(to: *mut u8, from: u64, bytes: usize, stream: usize) = cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync;
        fn fill(address: u64, byte: u8, bytes: usize, stream: usize) = cuMemsetD8Async | hipMemsetD8Async;
        fn wait(stream: usize) = cuStreamSynchronize | hipStreamSynchronize;
        fn capture_status(stream: usize, status: &mut u32) = cuStreamIsCapturing | hipStreamIsCapturing;
        fn wait_for_all() = cuCtxSynchronize | hipDeviceSynchronize;
        fn create_event(event: &mut usize, flags: u32) = cuEventCreate | hipEventCreateWithFlags;
        fn record(event: usize, stream: usize) = cuEventRecord | hipEventRecord;
        fn await_event(stream: usize, event: usize, flags: u32) = cuStreamWaitEvent | hipStreamWaitEvent;
        fn destroy_event(event: usize) = cuEventDestroy_v2 | hipEventDestroy;
        fn load(module: &mut usize, code: *const u8) = cuModuleLoadData | hipModuleLoadData;
        fn find(function: &mut usize, module: usize, name: *const c_char) = cuModuleGetFunction | hipModuleGetFunction;
        fn unload(module: usize) = cuModuleUnload | hipModuleUnload;
    }
}

/// The encoded form of a tensor map.
#[repr(C, align(128))]
pub struct EncodedMap(pub [u64; 16]);

/// A kernel on the device.
#[derive(Clone, Copy, Debug)]
pub struct Loaded {
    module: usize,
    pub function: usize,
    pub shared_bytes: u32,
}

/// What CUDA and HIP do differently. A context is a `CUcontext`, or the number of a HIP device.
pub trait Vendor: Send + Sync {
    fn context(&self) -> Result<usize>;
    /// The context must be alive, or be what [`Self::context`] gives where there is none.
    unsafe fn set_context(&self, context: usize) -> Result<()>;
    /// `arguments` must point at the kernel's arguments.
    unsafe fn launch(
        &self,
        stream: usize,
        kernel: &Kernel,
        loaded: Loaded,
        grid: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()>;

    /// Lets a kernel, which must be loaded, have its shared memory.
    unsafe fn prepare(&self, _loaded: Loaded) -> Result<()> {
        Ok(())
    }

    fn encode(
        &self,
        _address: u64,
        _shape: [usize; 4],
        _strides: [usize; 4],
        _box_keys: usize,
    ) -> Result<EncodedMap> {
        Err(Error::Unsupported(Lack::Instructions("this driver has no tensor maps".into())))
    }
}

/// Gives the thread its own context back when it is dropped.
pub struct Entered<'a>(&'a dyn Vendor, Option<usize>);

impl<'a> Entered<'a> {
    /// The context must be alive.
    pub unsafe fn new(vendor: &'a dyn Vendor, context: usize) -> Result<Self> {
        let other = Some(vendor.context()?).filter(|current| *current != context);
        if other.is_some() {
            // SAFETY: the caller vouches for the context.
            unsafe { vendor.set_context(context) }?;
        }
        Ok(Self(vendor, other))
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(other) = self.1 {
            // SAFETY: it was this thread's context a moment ago.
            drop(unsafe { self.0.set_context(other) });
        }
    }
}

/// What keeps a stream and its context alive.
pub type Owner = Arc<dyn Any + Send + Sync>;

/// Methods that take an address need as many bytes as they touch there, until the stream has run them.
pub struct Stream {
    runtime: Arc<Runtime>,
    vendor: Arc<dyn Vendor>,
    context: usize,
    handle: usize,
    last_thread: Mutex<ThreadId>,
    /// Whether memory can be allocated and freed in stream order.
    has_pools: bool,
    pub owner: Option<Owner>,
    /// The stream whose owner keeps the context alive, if that is another.
    _first: Option<Arc<Stream>>,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Stream {
    /// The context and the stream must be that library's, and outlive the result.
    pub unsafe fn new(
        library: Opened,
        vendor: Box<dyn Vendor>,
        [context, handle]: [usize; 2],
        has_pools: bool,
        owner: Option<Owner>,
    ) -> Self {
        let last_thread = Mutex::new(thread::current().id());
        let (runtime, vendor) = (Arc::new(Runtime::new(library)), vendor.into());
        Self { runtime, vendor, context, handle, last_thread, has_pools, owner, _first: None }
    }

    /// Another stream, which must be of this context and outlive the result.
    pub unsafe fn sibling(self: &Arc<Self>, handle: usize, owner: Option<Owner>) -> Self {
        Self {
            runtime: self.runtime.clone(),
            vendor: self.vendor.clone(),
            context: self.context,
            handle,
            last_thread: Mutex::new(thread::current().id()),
            has_pools: self.has_pools,
            owner,
            _first: Some(self.clone()),
        }
    }

    /// Equal for two values exactly if they are the same stream.
    pub fn identity(&self) -> [usize; 2] {
        [self.context, self.handle]
    }

    /// Makes the context current for a while, on whatever thread this is.
    pub fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the context outlives `self`.
        unsafe { Entered::new(&*self.vendor, self.context) }
    }

    /// Makes a call on the stream.
    pub fn with<T>(&self, call: impl FnOnce(usize) -> Result<T>) -> Result<T> {
        let _entered = self.enter()?;
        if self.handle != PER_THREAD {
            return call(self.handle);
        }
        // Calls must stay in order when they move to another thread's stream.
        let mut last_thread = lock(&self.last_thread);
        if *last_thread != thread::current().id() {
            // SAFETY: it only waits.
            unsafe { self.runtime.wait_for_all() }?;
            *last_thread = thread::current().id();
        }
        call(self.handle)
    }

    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the stream is alive.
        self.with(|stream| unsafe { self.runtime.capture_status(stream, &mut status) }).map(|()| status != 0)
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the stream is alive, and the host sees the memory only through copies.
        self.with(|stream| unsafe {
            if self.has_pools {
                self.runtime.allocate_in_order(&mut address, bytes, stream)
            } else {
                self.runtime.allocate(&mut address, bytes)
            }
        })?;
        Ok(address)
    }

    pub unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        self.with(|stream| unsafe {
            if self.has_pools {
                self.runtime.free_in_order(address, stream)
            } else {
                self.runtime.wait(stream).and_then(|()| self.runtime.free(address))
            }
        })
    }

    /// Page-locked host memory, into which the stream copies without making the host wait.
    pub fn allocate_locked(&self, bytes: usize) -> Result<*mut u8> {
        let (mut memory, _entered) = (std::ptr::null_mut(), self.enter()?);
        // SAFETY: it only allocates.
        unsafe { self.runtime.allocate_locked(&mut memory, bytes, 0) }.map(|()| memory)
    }

    /// Waits for the stream, then frees what [`Self::allocate_locked`] gave.
    pub unsafe fn free_locked(&self, memory: *mut u8) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and no copy into it is left.
        self.with(|stream| unsafe {
            self.runtime.wait(stream).and_then(|()| self.runtime.free_locked(memory))
        })
    }

    pub unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.with(|stream| unsafe { self.runtime.write(address, bytes.as_ptr(), bytes.len(), stream) })
    }

    pub unsafe fn read(&self, address: u64, bytes: *mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.with(|stream| unsafe { self.runtime.read(bytes.cast(), address, bytes.len(), stream) })
    }

    pub unsafe fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.with(|stream| unsafe { self.runtime.fill(address, 0, bytes, stream) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.with(|stream| unsafe { self.runtime.wait(stream) })
    }

    /// Makes this stream's later calls wait for those that `earlier`, of the same context, has been given. The host
    /// does not wait.
    pub fn follow(&self, earlier: &Self) -> Result<()> {
        let (runtime, mut event, _entered) = (&self.runtime, 0, self.enter()?);
        // SAFETY: both streams are alive. An event may be destroyed before it has happened: the wait for it stands.
        unsafe {
            runtime.create_event(&mut event, UNTIMED)?;
            let recorded = earlier.with(|stream| runtime.record(event, stream));
            let awaited = recorded.and_then(|()| self.with(|stream| runtime.await_event(stream, event, 0)));
            awaited.and(runtime.destroy_event(event))
        }
    }

    /// `code` must come from this vendor's compiler.
    pub unsafe fn load(&self, code: &[u8], name: &CStr, shared_bytes: u32) -> Result<Loaded> {
        let (mut loaded, _entered) = (Loaded { module: 0, function: 0, shared_bytes }, self.enter()?);
        // SAFETY: the caller vouches for the code, and each handle comes from the call before.
        unsafe {
            self.runtime.load(&mut loaded.module, code.as_ptr())?;
            self.runtime.find(&mut loaded.function, loaded.module, name.as_ptr())?;
            self.vendor.prepare(loaded).map(|()| loaded)
        }
    }

    /// No launch of the kernel may be waiting.
    pub unsafe fn unload(&self, kernel: Loaded) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the caller vouches that nothing uses the module.
        unsafe { self.runtime.unload(kernel.module) }
    }

    /// `arguments` must point at the kernel's arguments.
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        loaded: Loaded,
        grid: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        self.with(|stream| unsafe { self.vendor.launch(stream, kernel, loaded, grid, arguments) })
    }

    pub fn encode(
        &self,
        address: u64,
        shape: [usize; 4],
        strides: [usize; 4],
        box_keys: usize,
    ) -> Result<EncodedMap> {
        let _entered = self.enter()?;
        self.vendor.encode(address, shape, strides, box_keys)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            // cudarc would leave its context current.
            let _entered = self.enter();
            drop(owner);
        }
    }
}
