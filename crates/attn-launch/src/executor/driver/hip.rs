//! A HIP stream, and HIPRTC.

use super::{Compiler, Driver, Loaded, Stream};
use crate::executor::{device_error, vendor};
use attn_kernels::{Dialect, Kernel};
use attn_spec::{DeviceInfo, Error, Result};
use cubecl_hip_sys as hip;
use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};

const OPTIONS: [&CStr; 2] = [c"--std=c++17", c"-O3"];

fn check(call: &str, status: u32) -> Result<()> {
    (status == 0).then_some(()).ok_or_else(|| Error::Device(format!("{call} gave error {status}")))
}

/// Calls a function of HIP or HIPRTC, and names it if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => { check(stringify!($function), hip::$function($($argument),*)) };
}

struct Hip {
    stream: usize,
    device: i32,
    /// With its features.
    chip: String,
}

impl Hip {
    /// Makes the device current, on whatever thread this is, for a call on the stream.
    fn with<T>(&self, call: impl FnOnce(hip::hipStream_t) -> Result<T>) -> Result<T> {
        // SAFETY: the runtime checks a device's number.
        unsafe { call!(hipSetDevice(self.device)) }?;
        call(self.stream as _)
    }
}

impl Compiler for Hip {
    fn dialect(&self) -> Dialect {
        Dialect::HipByValue
    }

    fn identity(&self) -> Result<String> {
        // HIPRTC's own number stays the same from one release of ROCm to the next.
        let mut version = 0;
        // SAFETY: the number outlives the call.
        unsafe { call!(hipRuntimeGetVersion(&mut version)) }?;
        Ok(format!("HIP {version} {OPTIONS:?} {}", self.chip))
    }

    /// HIPRTC compiles for the current device.
    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        let (source, mut options) = (CString::new(source).map_err(device_error)?, OPTIONS.map(CStr::as_ptr));
        let mut program = null_mut();
        // SAFETY: the program lives until the end of this block, and each buffer has the size that it reports.
        self.with(|_| unsafe {
            call!(hiprtcCreateProgram(&mut program, source.as_ptr(), null(), 0, null_mut(), null_mut()))?;
            let (mut size, mut image) = (0, Vec::<u8>::new());
            let compiled = call!(hiprtcCompileProgram(program, options.len() as i32, options.as_mut_ptr()));
            let fetched = if compiled.is_ok() {
                call!(hiprtcGetCodeSize(program, &mut size)).and_then(|()| {
                    image.resize(size, 0);
                    call!(hiprtcGetCode(program, image.as_mut_ptr().cast()))
                })
            } else {
                call!(hiprtcGetProgramLogSize(program, &mut size)).and_then(|()| {
                    image.resize(size + 1, 0);
                    call!(hiprtcGetProgramLog(program, image.as_mut_ptr().cast()))?;
                    Err(device_error(format!(
                        "HIPRTC: {}",
                        String::from_utf8_lossy(&image).trim_end_matches('\0')
                    )))
                })
            };
            hip::hiprtcDestroyProgram(&mut program);
            fetched.map(|()| image)
        })
    }
}

impl Stream for Hip {
    fn identity(&self) -> [usize; 2] {
        [self.device as usize, self.stream]
    }

    fn describe(&self) -> Result<DeviceInfo> {
        Ok(vendor::describe_amd(self.device)?.0)
    }

    fn compiler(&self) -> &dyn Compiler {
        self
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = null_mut();
        // SAFETY: the stream is alive, and the host sees the memory only through copies.
        self.with(|stream| unsafe { call!(hipMallocAsync(&mut address, bytes, stream)) })?;
        Ok(address as u64)
    }

    unsafe fn free(&self, address: u64) -> Result<()> {
        // SAFETY: the caller vouches for the address.
        self.with(|stream| unsafe { call!(hipFreeAsync(address as _, stream)) })
    }

    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges, and the host's is only read.
        self.with(|stream| unsafe {
            call!(hipMemcpyHtoDAsync(address as _, bytes.as_ptr() as _, bytes.len(), stream))
        })
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        self.with(|stream| unsafe {
            call!(hipMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), address as _, bytes.len(), stream))
        })
    }

    unsafe fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.with(|stream| unsafe { call!(hipMemsetAsync(address as _, 0, bytes, stream)) })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.with(|stream| unsafe { call!(hipStreamSynchronize(stream)) })
    }

    unsafe fn load(&self, code: &[u8], name: &CStr, shared_bytes: u32) -> Result<Loaded> {
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the caller vouches for the code, and the module comes from the call before.
        self.with(|_| unsafe {
            call!(hipModuleLoadData(&mut module, code.as_ptr().cast()))?;
            call!(hipModuleGetFunction(&mut function, module, name.as_ptr()))
        })?;
        Ok(Loaded { module: module as usize, function: function as usize, shared_bytes })
    }

    unsafe fn unload(&self, kernel: Loaded) -> Result<()> {
        // SAFETY: the caller vouches that nothing uses the module.
        self.with(|_| unsafe { call!(hipModuleUnload(kernel.module as _)) })
    }

    unsafe fn launch(
        &self,
        kernel: &Kernel,
        loaded: Loaded,
        [x, y]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (function, shared, arguments) =
            (loaded.function as _, loaded.shared_bytes, arguments.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments.
        self.with(|stream| unsafe {
            call!(hipModuleLaunchKernel(
                function,
                x,
                y,
                1,
                kernel.threads(),
                1,
                1,
                shared,
                stream,
                arguments,
                null_mut()
            ))
        })
    }
}

impl Driver {
    /// Launches on a `hipStream_t` of this thread's current device. Null is the default stream.
    ///
    /// # Safety
    ///
    /// The stream must outlive the driver and the buffers that it allocates.
    pub unsafe fn from_hip(stream: *mut c_void) -> Result<Self> {
        vendor::require_hip()?;
        let mut device = 0;
        // SAFETY: the number outlives the call.
        unsafe { call!(hipGetDevice(&mut device)) }?;
        Ok(Self::on(Hip { stream: stream as usize, device, chip: vendor::describe_amd(device)?.1 }))
    }
}
