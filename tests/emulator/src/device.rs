//! Two devices, their memory, the streams that have nothing to order, and events that read the host's clock.

use crate::{SUCCESS, chip::amd, launch::is_capturing};
use cubecl_hip_sys::hipDeviceProp_tR0600;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::time::Instant;

const MEMORY: usize = 4 << 30;
const OUT_OF_MEMORY: i32 = 2;
const NOT_SUPPORTED: i32 = 801;

static DEVICE_WAITS: AtomicI32 = AtomicI32::new(0);

thread_local! {
    static DEVICE: Cell<i32> = const { Cell::new(0) };
    /// The streams that this thread has told to wait for an event.
    static WAITING: RefCell<VecDeque<i32>> = const { RefCell::new(VecDeque::new()) };
}

unsafe extern "C" {
    fn aligned_alloc(alignment: usize, bytes: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

pub fn set_text(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipGetDevicePropertiesR0600(out: *mut hipDeviceProp_tR0600, _device: i32) -> i32 {
    // SAFETY: the caller passes room for the struct, which is plain C data that zeros are valid for.
    let properties = unsafe {
        out.write_bytes(0, 1);
        &mut *out
    };
    set_text(&mut properties.name, "attn emulator");
    set_text(&mut properties.gcnArchName, &format!("{}:sramecc+:xnack-", amd().name));
    properties.warpSize = amd().lanes;
    properties.multiProcessorCount = amd().multiprocessors;
    properties.sharedMemPerBlock = amd().shared_bytes;
    properties.maxThreadsPerBlock = 1024;
    properties.maxThreadsDim = [1024; 3];
    properties.maxGridSize = [i32::MAX, 65535, 65535];
    properties.textureAlignment = 256;
    SUCCESS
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

export! {
    [hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, cuDeviceGetLuid]() { NOT_SUPPORTED }
    [cuDeviceTotalMem_v2](out: &mut usize) {
        *out = MEMORY;
        SUCCESS
    }
    [hipMalloc, hipMallocAsync, hipHostMalloc, cuMemAlloc_v2, cuMemAllocAsync, cuMemAllocHost_v2, cuMemHostAlloc](
        out: *mut *mut c_void, bytes: usize
    ) {
        // SAFETY: the size is a multiple of the alignment, and the caller passes room for the address.
        let memory = unsafe {
            out.write(aligned_alloc(4096, bytes.next_multiple_of(4096)));
            out.read()
        };
        if memory.is_null() { OUT_OF_MEMORY } else { SUCCESS }
    }
    [hipFree, hipFreeAsync, hipFreeHost, hipHostFree, cuMemFree_v2, cuMemFreeHost](memory: *mut c_void) {
        // SAFETY: the caller passes what `hipMalloc` gave it.
        unsafe { free(memory) };
        SUCCESS
    }
    // What a capture frees belongs to its graph, and is kept for good.
    [cuMemFreeAsync](memory: *mut c_void, stream: usize) {
        // SAFETY: the caller's promise is the same.
        if is_capturing(stream) { SUCCESS } else { unsafe { cuMemFree_v2(memory) } }
    }
    [
        hipMemcpyHtoDAsync, hipMemcpyDtoHAsync, hipMemcpyDtoDAsync, cuMemcpyHtoDAsync_v2, cuMemcpyDtoHAsync_v2,
        cuMemcpyDtoDAsync_v2
    ](to: *mut u8, from: *const u8, bytes: usize) {
        // SAFETY: the caller passes `bytes` bytes on each side.
        unsafe { to.copy_from(from, bytes) };
        SUCCESS
    }
    [hipMemsetAsync, hipMemsetD8Async, cuMemsetD8Async](to: *mut u8, byte: i32, bytes: usize) {
        // SAFETY: the caller passes `bytes` bytes.
        unsafe { to.write_bytes(byte as u8, bytes) };
        SUCCESS
    }
    [hipRuntimeGetVersion](out: &mut i32) {
        // 7.99, so that no real ROCm finds this one's code in a driver's cache.
        *out = 79_900_000;
        SUCCESS
    }
    [hipGetDevice](out: &mut i32) {
        *out = DEVICE.get();
        SUCCESS
    }
    [hipSetDevice](device: i32) {
        DEVICE.set(device);
        SUCCESS
    }
    [hipDeviceSynchronize, cuCtxSynchronize]() {
        DEVICE_WAITS.fetch_add(1, Ordering::Relaxed);
        SUCCESS
    }
    [emulator_device_waits]() { DEVICE_WAITS.load(Ordering::Relaxed) }
    [hipStreamWaitEvent](stream: usize) {
        WAITING.with_borrow_mut(|streams| streams.push_back(stream as i32));
        SUCCESS
    }
    [emulator_next_waiting_stream]() { WAITING.with_borrow_mut(VecDeque::pop_front).unwrap_or(-1) }
    [hipGetDeviceCount, cuDeviceGetCount](out: *mut i32) {
        // SAFETY: the caller passes room for the count.
        unsafe { out.write(2) };
        SUCCESS
    }
    [hipStreamCreateWithFlags, cuStreamCreate](out: *mut *mut c_void) {
        // The first few name the default streams.
        static HANDLES: AtomicUsize = AtomicUsize::new(16);
        // SAFETY: the caller passes room for a handle, which nothing ever follows.
        unsafe { out.write(std::ptr::without_provenance_mut(HANDLES.fetch_add(1, Ordering::Relaxed))) };
        SUCCESS
    }
    [hipEventCreateWithFlags, cuEventCreate](out: &mut *mut Instant) {
        *out = Box::into_raw(Box::new(Instant::now()));
        SUCCESS
    }
    [hipEventRecord, cuEventRecord](event: &mut Instant) {
        *event = Instant::now();
        SUCCESS
    }
    [hipEventElapsedTime, cuEventElapsedTime](milliseconds: &mut f32, start: &Instant, end: &Instant) {
        *milliseconds = 1e3 * end.duration_since(*start).as_secs_f32();
        SUCCESS
    }
    [hipEventDestroy, cuEventDestroy_v2](_event: Box<Instant>) { SUCCESS }
    [
        hipSetDeviceFlags, hipMemPoolTrimTo, hipStreamDestroy, hipStreamSynchronize,
        hipEventSynchronize, hipGraphUpload, hipGraphDestroy, hipModuleUnload, cuEventSynchronize, cuGraphUpload,
        cuGraphDestroy
    ]() { SUCCESS }
}
