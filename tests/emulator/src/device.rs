//! The device, its memory, the streams that have nothing to order, and events that read the host's clock.

use crate::SUCCESS;
use cubecl_hip_sys::hipDeviceProp_tR0600;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

const MEMORY: usize = 4 << 30;
const OUT_OF_MEMORY: i32 = 2;
const NOT_SUPPORTED: i32 = 801;

unsafe extern "C" {
    fn aligned_alloc(alignment: usize, bytes: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

fn set_text(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
}

/// An MI355X.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipGetDevicePropertiesR0600(out: *mut hipDeviceProp_tR0600, _device: i32) -> i32 {
    // SAFETY: the caller passes room for the struct, which is plain C data that zeros are valid for.
    let properties = unsafe {
        out.write_bytes(0, 1);
        &mut *out
    };
    set_text(&mut properties.name, "attn emulator");
    set_text(&mut properties.gcnArchName, "gfx950:sramecc+:xnack-");
    properties.warpSize = 64;
    properties.multiProcessorCount = 256;
    properties.sharedMemPerBlock = 160 << 10;
    properties.maxThreadsPerBlock = 1024;
    properties.maxThreadsDim = [1024; 3];
    properties.maxGridSize = [i32::MAX, 65535, 65535];
    properties.textureAlignment = 256;
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn hipDeviceGetPCIBusId() -> i32 {
    NOT_SUPPORTED
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemGetInfo(unused: *mut usize, total: *mut usize) -> i32 {
    // SAFETY: the caller passes room for both.
    unsafe { (unused.write(MEMORY), total.write(MEMORY)) };
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipMemcpy2DAsync(
    to: *mut u8,
    to_pitch: usize,
    from: *const u8,
    from_pitch: usize,
    width: usize,
    height: usize,
) -> i32 {
    // SAFETY: the caller passes `height` rows of `width` bytes on each side.
    (0..height)
        .for_each(|row| unsafe { to.add(row * to_pitch).copy_from(from.add(row * from_pitch), width) });
    SUCCESS
}

/// Exports one body under several names. C callers may pass further arguments, which are ignored.
macro_rules! export {
    ($([$($name:ident),*] $parameters:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name $parameters -> i32 $body
    )*)*};
}

export! {
    [hipMalloc, hipMallocAsync, hipHostMalloc](out: *mut *mut c_void, bytes: usize) {
        // SAFETY: the size is a multiple of the alignment, and the caller passes room for the address.
        let memory = unsafe {
            out.write(aligned_alloc(4096, bytes.next_multiple_of(4096)));
            out.read()
        };
        if memory.is_null() { OUT_OF_MEMORY } else { SUCCESS }
    }
    [hipFree, hipFreeAsync, hipFreeHost](memory: *mut c_void) {
        // SAFETY: the caller passes what `hipMalloc` gave it.
        unsafe { free(memory) };
        SUCCESS
    }
    [hipMemcpyHtoDAsync, hipMemcpyDtoHAsync, hipMemcpyDtoDAsync](to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller passes `bytes` bytes on each side.
        unsafe { to.copy_from(from, bytes) };
        SUCCESS
    }
    [hipMemsetAsync](to: *mut u8, byte: i32, bytes: usize) {
        // SAFETY: the caller passes `bytes` bytes.
        unsafe { to.write_bytes(byte as u8, bytes) };
        SUCCESS
    }
    [hipGetDevice, hipRuntimeGetVersion](out: &mut i32) {
        *out = 0;
        SUCCESS
    }
    [hipGetDeviceCount](out: *mut i32) {
        // SAFETY: the caller passes room for the count.
        unsafe { out.write(1) };
        SUCCESS
    }
    [hipStreamCreateWithFlags](out: *mut *mut c_void) {
        static HANDLES: AtomicUsize = AtomicUsize::new(1);
        // SAFETY: the caller passes room for a handle, which nothing ever follows.
        unsafe { out.write(std::ptr::without_provenance_mut(HANDLES.fetch_add(1, Ordering::Relaxed))) };
        SUCCESS
    }
    [hipEventCreateWithFlags](out: &mut *mut Instant) {
        *out = Box::into_raw(Box::new(Instant::now()));
        SUCCESS
    }
    [hipEventRecord](event: &mut Instant) {
        *event = Instant::now();
        SUCCESS
    }
    [hipEventElapsedTime](milliseconds: &mut f32, start: &Instant, end: &Instant) {
        *milliseconds = 1e3 * end.duration_since(*start).as_secs_f32();
        SUCCESS
    }
    [hipEventDestroy](_event: Box<Instant>) { SUCCESS }
    [
        hipSetDevice, hipSetDeviceFlags, hipMemPoolTrimTo, hipStreamDestroy, hipStreamSynchronize,
        hipStreamWaitEvent, hipEventSynchronize, hipGraphUpload, hipGraphDestroy, hipModuleUnload
    ]() { SUCCESS }
}
