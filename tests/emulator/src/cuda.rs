//! A stand-in for the `libcuda` of two GPUs, which checks contexts and code but runs no kernel.
//!
//! `ATTN_EMULATOR_CUDA` gives their compute capability and the driver's version, as in `90 12000`.

use crate::SUCCESS;
use crate::device::set_text;
use std::cell::Cell;
use std::ffi::{CStr, c_char};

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
unsafe fn suits(code: *const c_char) -> bool {
    // SAFETY: PTX is a C string, and there is a zero in an ELF header.
    let text = unsafe { CStr::from_ptr(code) }.to_string_lossy();
    let target = text.lines().find_map(|line| line.strip_prefix(".target sm_"));
    text.starts_with("\x7fELF")
        || target.is_some_and(|target| {
            target == format!("{}a", capability())
                || target.parse().is_ok_and(|least: i32| least <= capability())
        })
}

export! {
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
            16 => 132,
            75 => capability() / 10,
            76 => capability() % 10,
            97 if capability() == 90 => 227 << 10,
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
    [cuModuleLoadData](_out: usize, code: *const c_char) {
        // SAFETY: the caller passes code.
        if unsafe { suits(code) } { in_context() } else { NO_BINARY_FOR_GPU }
    }
    [
        cuModuleGetFunction, cuFuncSetAttribute, cuModuleUnload, cuTensorMapEncodeTiled, cuLaunchKernelEx,
        cuStreamSynchronize, cuStreamWaitEvent, cuStreamDestroy_v2
    ]() { in_context() }
    [cuInit, cuDevicePrimaryCtxRelease_v2]() { SUCCESS }
}
