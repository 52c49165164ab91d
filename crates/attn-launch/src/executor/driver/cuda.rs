//! A CUDA stream, NVRTC, and the safe way to them from cudarc.

use super::{Compiler, DeviceBuffer, Driver, EncodedMap, Loaded, Stream};
use crate::executor::{TensorMap, device_error, vendor};
use attn_kernels::{Dialect, Kernel};
use attn_spec::{Chip, DeviceInfo, Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop, result as cuda};
use cudarc::nvrtc;
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};

/// `CU_STREAM_PER_THREAD`, which names another stream on each thread. It is candle's default.
const PER_THREAD: usize = 2;

/// NVRTC for a compute capability.
struct Nvrtc(u32);

impl Nvrtc {
    fn architecture(&self) -> String {
        format!("--gpu-architecture=sm_{}{}", self.0, if self.0 == 90 { "a" } else { "" })
    }
}

impl Compiler for Nvrtc {
    fn dialect(&self) -> Dialect {
        Dialect::Cuda
    }

    fn identity(&self) -> Result<String> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both numbers outlive the call.
        unsafe { nvrtc::sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(device_error)?;
        Ok(format!("NVRTC {major}.{minor} {}", self.architecture()))
    }

    /// Gives machine code, which unlike PTX leaves the driver nothing to compile.
    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let source = CString::new(source).map_err(device_error)?;
        let program = nvrtc::result::create_program(&source, None).map_err(device_error)?;
        // SAFETY: the program lives until the end of this block, and the image has the size that it reports.
        unsafe {
            let image = nvrtc::result::compile_program(program, &[self.architecture()]).and_then(|()| {
                let mut size = 0;
                nvrtc::sys::nvrtcGetCUBINSize(program, &mut size).result()?;
                let mut image = vec![0u8; size];
                nvrtc::sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result().map(|()| image)
            });
            let log = nvrtc::result::get_program_log(program).unwrap_or_default();
            _ = nvrtc::result::destroy_program(program);
            image.map_err(|error| {
                device_error(format!("{error}: {}", String::from_utf8_lossy(bytemuck::cast_slice(&log))))
            })
        }
    }
}

struct Cuda {
    context: usize,
    stream: usize,
    device: sys::CUdevice,
    nvrtc: Nvrtc,
    /// Whether memory can be allocated and freed in stream order.
    has_pools: bool,
    last_thread: Mutex<ThreadId>,
    /// Keeps the stream and the context alive, if they are cudarc's.
    owner: Option<Arc<CudaStream>>,
}

fn attribute(device: sys::CUdevice, which: Attribute) -> Result<u32> {
    // SAFETY: the driver checks a device's number.
    unsafe { cuda::device::get_attribute(device, which) }.map(|value| value as u32).map_err(device_error)
}

impl Cuda {
    /// A stream of the current context.
    fn new(stream: sys::CUstream, owner: Option<Arc<CudaStream>>) -> Result<Self> {
        vendor::require_nvrtc()?;
        let context = cuda::ctx::get_current().map_err(device_error)?;
        let context =
            context.ok_or_else(|| Error::Unsupported("this thread has no current CUDA context".into()))?;
        let mut device = 0;
        // SAFETY: the number outlives the call.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result().map_err(device_error)?;
        let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            context: context as usize,
            stream: stream as usize,
            device,
            nvrtc: Nvrtc(10 * major + minor),
            has_pools: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            last_thread: Mutex::new(thread::current().id()),
            owner,
        })
    }

    /// Makes the context current, on whatever thread this is, for a call on the stream.
    fn with<T>(&self, call: impl FnOnce(sys::CUstream) -> Result<T, DriverError>) -> Result<T> {
        // SAFETY: the context outlives `self`, by `owner` or by the contract of `Driver::from_cuda`.
        unsafe { cuda::ctx::set_current(self.context as _) }.map_err(device_error)?;
        if self.stream != PER_THREAD {
            return call(self.stream as _).map_err(device_error);
        }
        // Calls must stay in order when they move to another thread's stream.
        let mut last_thread = self.last_thread.lock().unwrap_or_else(PoisonError::into_inner);
        if *last_thread != thread::current().id() {
            cuda::ctx::synchronize().map_err(device_error)?;
            *last_thread = thread::current().id();
        }
        call(self.stream as _).map_err(device_error)
    }
}

impl Stream for Cuda {
    fn identity(&self) -> [usize; 2] {
        [self.context, self.stream]
    }

    fn describe(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo::new(
            cuda::device::get_name(self.device).map_err(device_error)?,
            Chip::Nvidia(self.nvrtc.0),
            attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        ))
    }

    fn compiler(&self) -> &dyn Compiler {
        &self.nvrtc
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        // SAFETY: the stream is alive, and the host sees the memory only through copies.
        self.with(|stream| unsafe {
            if self.has_pools { cuda::malloc_async(stream, bytes) } else { cuda::malloc_sync(bytes) }
        })
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        self.with(|stream| unsafe {
            if self.has_pools {
                cuda::free_async(address, stream)
            } else {
                cuda::stream::synchronize(stream).and_then(|()| cuda::free_sync(address))
            }
        })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.with(|stream| unsafe { cuda::memcpy_htod_async(address, bytes, stream) })
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.with(|stream| unsafe { cuda::memcpy_dtoh_async(bytes, address, stream) })
    }

    unsafe fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.with(|stream| unsafe { cuda::memset_d8_async(address, 0, bytes, stream) })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.with(|stream| unsafe { cuda::stream::synchronize(stream) })
    }

    unsafe fn load(&self, code: &[u8], name: &CStr, shared_bytes: u32) -> Result<Loaded> {
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the caller vouches for the code, and each handle comes from the call before.
        self.with(|_| unsafe {
            let module = cuda::module::load_data(code.as_ptr().cast())?;
            let function = cuda::module::get_function(module, name.into())?;
            cuda::function::set_function_attribute(function, limit, shared_bytes as i32)?;
            Ok(Loaded { module: module as usize, function: function as usize, shared_bytes })
        })
    }

    unsafe fn unload(&self, kernel: Loaded) -> Result<()> {
        // SAFETY: the caller vouches that nothing uses the module.
        self.with(|_| unsafe { cuda::module::unload(kernel.module as _) })
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        loaded: Loaded,
        [x, y]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let mut early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        self.with(|stream| {
            let config = sys::CUlaunchConfig {
                gridDimX: x,
                gridDimY: y,
                gridDimZ: 1,
                blockDimX: kernel.threads(),
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: loaded.shared_bytes,
                hStream: stream,
                attrs: &mut early_start,
                numAttrs: kernel.may_start_early().into(),
            };
            // SAFETY: the caller vouches for the arguments, and a kernel that starts early waits for the one before.
            unsafe {
                sys::cuLaunchKernelEx(&config, loaded.function as _, arguments.as_mut_ptr(), null_mut())
            }
            .result()
        })
    }

    fn encode(&self, address: u64, map: &TensorMap<DeviceBuffer>) -> Result<EncodedMap> {
        // The driver lists axes from the innermost, whose stride it takes for granted.
        let shape = [3, 2, 1, 0].map(|axis| map.shape[axis] as u64);
        let strides = [2, 1, 0].map(|axis| 2 * map.strides[axis] as u64);
        let (size, steps) =
            ([TensorMap::<DeviceBuffer>::BOX_WIDTH as u32, map.box_keys as u32, 1, 1], [1; 4]);
        let mut encoded = EncodedMap([0; 16]);
        // SAFETY: `encoded` has a map's size and alignment, and the arrays the lengths that a rank of 4 asks for.
        self.with(|_| unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut encoded).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                address as *mut _,
                shape.as_ptr(),
                strides.as_ptr(),
                size.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            .result()
        })?;
        Ok(encoded)
    }
}

/// A borrowed cudarc slice, as a [`DeviceBuffer`]. When it is dropped, cudarc learns of the calls that used it.
pub struct Loan<'a> {
    buffer: DeviceBuffer,
    _in_use: SyncOnDrop<'a>,
}

impl std::ops::Deref for Loan<'_> {
    type Target = DeviceBuffer;

    fn deref(&self) -> &DeviceBuffer {
        &self.buffer
    }
}

impl Driver {
    /// Launches on a cudarc stream.
    pub fn from_cudarc(stream: Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread().map_err(device_error)?;
        Cuda::new(stream.cu_stream(), Some(stream)).map(Self::on)
    }

    /// Launches on a `CUstream` or `cudaStream_t` of this thread's current context. Null is the default stream.
    ///
    /// # Safety
    ///
    /// The stream and the context must outlive the driver and the buffers that it allocates.
    pub unsafe fn from_cuda(stream: *mut c_void) -> Result<Self> {
        vendor::require_cuda()?;
        Cuda::new(stream.cast(), None).map(Self::on)
    }

    /// Borrows a slice or view, to be an input. It must belong to the stream that [`Self::from_cudarc`] was given.
    pub fn lend<'a, T>(&'a self, slice: &'a impl DevicePtr<T>) -> Result<Loan<'a>> {
        let stream = self.cudarc_stream(slice.stream())?;
        Ok(self.loan(slice.device_ptr(stream), slice.num_bytes(), false))
    }

    /// Borrows a slice or view, to be an output or an input.
    pub fn lend_mut<'a, T>(&'a self, slice: &'a mut impl DevicePtrMut<T>) -> Result<Loan<'a>> {
        let (stream, bytes) = (self.cudarc_stream(slice.stream())?, slice.num_bytes());
        Ok(self.loan(slice.device_ptr_mut(stream), bytes, true))
    }

    /// This driver's stream, if that is `other`. cudarc frees a slice on its own stream, and cannot be relied on to
    /// wait for another.
    fn cudarc_stream(&self, other: &CudaStream) -> Result<&CudaStream> {
        let cuda = (&*self.stream as &dyn std::any::Any).downcast_ref::<Cuda>();
        let own = cuda.and_then(|cuda| cuda.owner.as_deref());
        let handles = |stream: &CudaStream| (stream.context().cu_ctx(), stream.cu_stream());
        own.filter(|own| handles(own) == handles(other)).ok_or_else(|| {
            Error::invalid("slice", "one of another stream", "one of the driver's cudarc stream")
        })
    }

    fn loan<'a>(&self, (address, in_use): (u64, SyncOnDrop<'a>), bytes: usize, writable: bool) -> Loan<'a> {
        // SAFETY: the loan borrows the slice, whose release is queued on this same stream.
        let mut buffer = unsafe { DeviceBuffer::from_raw(address, bytes) };
        (buffer.writable, buffer.stream) = (writable, Some(self.stream.identity()));
        Loan { buffer, _in_use: in_use }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use attn_kernels::Arch;

    #[test]
    #[ignore = "needs NVRTC: cargo xtask test"]
    fn toolkit_compiles_to_machine_code_or_says_why_not() {
        let source = Kernel::Plan(Arch::Hopper).source(Dialect::Cuda).unwrap().text;
        assert!(Nvrtc(90).compile(&source).unwrap().starts_with(b"\x7fELF"));
        assert!(Nvrtc(90).compile("nonsense").unwrap_err().to_string().contains("error"));
        assert_ne!(Nvrtc(90).identity(), Nvrtc(80).identity());
    }
}
