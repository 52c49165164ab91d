//! What is particular to `libcuda`, with two GPUs. It runs the kernels that the emulator compiled as NVRTC. Those
//! of a real NVRTC it only checks against the chip.
//!
//! `ATTN_EMULATOR_CUDA` gives their compute capability and the driver's version, as in `90 12000`.

use crate::SUCCESS;
use crate::chip::H100;
use crate::device::set_text;
use crate::launch::launch;
use crate::program::{Function, load};
use std::cell::Cell;
use std::ffi::{CStr, c_char};

const INVALID_VALUE: i32 = 1;
const INVALID_CONTEXT: i32 = 201;
const NO_BINARY_FOR_GPU: i32 = 209;

thread_local! {
    /// One more than the device's number, or 0 for none.
    static CONTEXT: Cell<usize> = const { Cell::new(0) };
}

fn setting(position: usize) -> Option<i32> {
    std::env::var("ATTN_EMULATOR_CUDA").ok()?.split(' ').nth(position)?.parse().ok()
}

fn capability() -> i32 {
    setting(0).unwrap_or(90)
}

fn in_context() -> i32 {
    if CONTEXT.get() == 0 { INVALID_CONTEXT } else { SUCCESS }
}

/// Whether this is machine code, or PTX for this chip or for any since an older one.
fn suits(text: &str) -> bool {
    let target = text.lines().find_map(|line| line.strip_prefix(".target sm_"));
    text.starts_with("\x7fELF")
        || target.is_some_and(|target| {
            target == format!("{}a", capability())
                || target.parse().is_ok_and(|least: i32| least <= capability())
        })
}

/// The start of a `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    sizes: [[u32; 3]; 2],
    shared_bytes: u32,
    stream: usize,
}

/// What `host/hopper.h` finds in a `CUtensorMap`.
#[repr(C)]
pub struct TensorMap {
    address: u64,
    shape: [u64; 4],
    strides: [u64; 3],
    size: [u64; 4],
}

impl TensorMap {
    /// The limits that the driver documents.
    fn is_valid(&self) -> bool {
        self.address.is_multiple_of(16)
            && self.shape.iter().all(|length| (1..=1 << 32).contains(length))
            && self.strides.iter().all(|stride| stride.is_multiple_of(16) && *stride < 1 << 40)
            && self.size.iter().all(|length| (1..=256).contains(length))
    }
}

export! {
    [nvrtcVersion](major: &mut i32, minor: &mut i32) {
        (*major, *minor) = (12, 0);
        SUCCESS
    }
    [nvrtcGetNumSupportedArchs](out: &mut i32) {
        *out = 1;
        SUCCESS
    }
    [nvrtcGetSupportedArchs](out: &mut i32) {
        *out = capability();
        SUCCESS
    }
    [cuDriverGetVersion](out: &mut i32) {
        *out = setting(1).unwrap_or(12000);
        SUCCESS
    }
    [cuDeviceGet](out: &mut i32, index: i32) {
        *out = index;
        SUCCESS
    }
    [cuDeviceGetName](out: &mut [c_char; 16]) {
        set_text(out, "attn stand-in\0");
        SUCCESS
    }
    [cuDeviceGetAttribute](out: &mut i32, which: u32) {
        *out = match which {
            1..=4 => 1024,
            5 => i32::MAX,
            6 | 7 => 65535,
            10 => H100.lanes,
            16 => H100.multiprocessors,
            75 => capability() / 10,
            76 => capability() % 10,
            97 if capability() == 90 => H100.shared_bytes as i32,
            97 => 99 << 10,
            _ => 1,
        };
        SUCCESS
    }
    [cuDevicePrimaryCtxRetain](out: &mut usize, device: i32) {
        *out = device as usize + 1;
        SUCCESS
    }
    [cuCtxGetCurrent](out: &mut usize) {
        *out = CONTEXT.get();
        SUCCESS
    }
    [cuCtxSetCurrent](context: usize) {
        CONTEXT.set(context);
        SUCCESS
    }
    [cuCtxGetDevice](out: &mut i32) {
        *out = CONTEXT.get() as i32 - 1;
        in_context()
    }
    [cuModuleLoadData](out: &mut Option<&'static Function>, code: *const c_char) {
        // SAFETY: PTX and paths are C strings, and there is a zero in an ELF header.
        let text = unsafe { CStr::from_ptr(code) }.to_string_lossy();
        *out = None;
        // PTX starts with a comment.
        if text.starts_with('/') && !text.starts_with("//") {
            // SAFETY: only the emulator's code is a path.
            return unsafe { load(&text, out) };
        }
        if suits(&text) { in_context() } else { NO_BINARY_FOR_GPU }
    }
    [cuLaunchKernelEx](config: &LaunchConfig, function: Option<&'static Function>, arguments: *const *const u8) {
        let Some(function) = function.filter(|_| in_context() == SUCCESS) else { return in_context() };
        // SAFETY: the caller vouches for the arguments.
        unsafe { launch(function, config.sizes, config.shared_bytes, config.stream, arguments) }
    }
    [cuTensorMapEncodeTiled](
        out: &mut TensorMap, _element: u32, rank: u32, address: u64, shape: &[u64; 4], strides: &[u64; 3], size: &[u32; 4]
    ) {
        *out = TensorMap { address, shape: *shape, strides: *strides, size: size.map(u64::from) };
        if rank == 4 && out.is_valid() { in_context() } else { INVALID_VALUE }
    }
    [cuFuncSetAttribute, cuModuleUnload, cuStreamSynchronize, cuStreamWaitEvent, cuStreamDestroy_v2]() { in_context() }
    [cuInit, cuDevicePrimaryCtxRelease_v2]() { SUCCESS }
    // candle opens these two libraries with each device.
    [cublasCreate_v2, curandCreateGenerator](out: &mut usize) {
        *out = 1;
        SUCCESS
    }
    [
        cublasSetStream_v2, cublasDestroy_v2, curandSetStream, curandSetPseudoRandomGeneratorSeed, curandDestroyGenerator
    ]() { SUCCESS }
}
