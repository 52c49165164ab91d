//! What is particular to CUDA: contexts, early starts and tensor maps.

use super::Driver;
use super::library::{Library, Toolkit, text};
use super::rtc::Nvrtc;
use super::stream::{EncodedMap, Entered, Loaded, Owner, Stream, Vendor};
use crate::executor::TensorMap;
use crate::executor::versions::Version;
use attn_kernels::Kernel;
use attn_spec::{Chip, DeviceInfo, Error, Lack, Result};
use std::ffi::c_void;

/// It comes with the GPU's driver. A toolkit has only a stub.
pub static LIBRARY: Library = Library {
    title: "CUDA driver",
    stem: "libcuda",
    prefix: "cu",
    error_name: Some("cuGetErrorName"),
    files: &["libcuda.so.1", "libcuda.so", "nvcuda.dll"],
    toolkit: &Toolkit { oldest: "CUDA 12", runtime: None, variables: &[], usual_folder: None },
};

functions! {
    struct Cuda {
        fn version(number: &mut i32) = cuDriverGetVersion;
        fn initialise(flags: u32) = cuInit;
        fn count(devices: &mut i32) = cuDeviceGetCount;
        fn device_at(device: &mut i32, index: i32) = cuDeviceGet;
        fn retain_primary(context: &mut usize, device: i32) = cuDevicePrimaryCtxRetain;
        fn current(context: &mut usize) = cuCtxGetCurrent;
        fn set_current(context: usize) = cuCtxSetCurrent;
        fn current_device(device: &mut i32) = cuCtxGetDevice;
        fn name(name: *mut u8, bytes: i32, device: i32) = cuDeviceGetName;
        fn attribute(value: &mut i32, which: u32, device: i32) = cuDeviceGetAttribute;
        fn set_attribute(function: usize, which: u32, value: i32) = cuFuncSetAttribute;
        fn launch_with(
            config: &LaunchConfig, function: usize, arguments: *mut *mut c_void, extra: usize
        ) = cuLaunchKernelEx;
        fn encode_tiled(
            map: &mut EncodedMap, element: u32, rank: u32, address: u64, shape: &[u64; 4], strides: &[u64; 3],
            size: &[u32; 4], steps: &[u32; 4], interleave: u32, swizzle: u32, promotion: u32, fill: u32
        ) = cuTensorMapEncodeTiled;
    }
}

// The members that we use of CUDA's enums.
const MULTIPROCESSOR_COUNT: u32 = 16;
const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
const COMPUTE_CAPABILITY_MINOR: u32 = 76;
const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
const MEMORY_POOLS_SUPPORTED: u32 = 115;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;
const DATA_TYPE_UINT16: u32 = 1;
const INTERLEAVE_NONE: u32 = 0;
const SWIZZLE_128B: u32 = 3;
const L2_PROMOTION_128B: u32 = 2;
const OOB_FILL_NONE: u32 = 0;

/// `CUlaunchAttribute`.
#[repr(C, align(8))]
struct LaunchAttribute {
    id: u32,
    padding: u32,
    value: [i32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: usize,
    attributes: *mut LaunchAttribute,
    attribute_count: u32,
}

impl Vendor for Cuda {
    fn context(&self) -> Result<usize> {
        let mut context = 0;
        // SAFETY: it only writes the handle.
        unsafe { self.current(&mut context) }.map(|()| context)
    }

    unsafe fn set_context(&self, context: usize) -> Result<()> {
        // SAFETY: the caller vouches for the context.
        unsafe { self.set_current(context) }
    }

    unsafe fn launch(
        &self,
        stream: usize,
        kernel: &Kernel,
        loaded: Loaded,
        [x, y]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let mut early_start =
            LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, padding: 0, value: [0; 16] };
        early_start.value[0] = 1;
        let config = LaunchConfig {
            grid: [x, y, 1],
            block: [kernel.threads(), 1, 1],
            shared_bytes: loaded.shared_bytes,
            stream,
            attributes: &raw mut early_start,
            attribute_count: kernel.may_start_early().into(),
        };
        // SAFETY: the caller vouches for the arguments, and a kernel that starts early waits for the one before.
        unsafe { self.launch_with(&config, loaded.function, arguments.as_mut_ptr(), 0) }
    }

    unsafe fn prepare(&self, loaded: Loaded) -> Result<()> {
        // SAFETY: the caller vouches for the function.
        unsafe {
            self.set_attribute(loaded.function, MAX_DYNAMIC_SHARED_SIZE_BYTES, loaded.shared_bytes as i32)
        }
    }

    fn encode(
        &self,
        address: u64,
        shape: [usize; 4],
        strides: [usize; 4],
        box_keys: usize,
    ) -> Result<EncodedMap> {
        let mut encoded = EncodedMap([0; 16]);
        // SAFETY: `encoded` has a map's size and alignment, and the arrays the lengths that a rank of 4 asks for.
        unsafe {
            self.encode_tiled(
                &mut encoded,
                DATA_TYPE_UINT16,
                4,
                address,
                // The driver lists axes from the innermost, whose stride it takes for granted.
                &[3, 2, 1, 0].map(|axis| shape[axis] as u64),
                &[2, 1, 0].map(|axis| 2 * strides[axis] as u64),
                &[TensorMap::<()>::BOX_WIDTH as u32, box_keys as u32, 1, 1],
                &[1; 4],
                INTERLEAVE_NONE,
                SWIZZLE_128B,
                L2_PROMOTION_128B,
                OOB_FILL_NONE,
            )
        }?;
        Ok(encoded)
    }
}

impl Cuda {
    fn open() -> Result<(Self, Version)> {
        let (cuda, mut number) = (Self::new(LIBRARY.open()?), 0);
        // SAFETY: it only writes the number.
        unsafe { cuda.version(&mut number) }?;
        Ok((cuda, Version::of_driver(number)?))
    }

    /// The current context's GPU, a compiler for it, and whether it has memory pools.
    fn survey(&self, driver: Version) -> Result<(DeviceInfo, Nvrtc, bool)> {
        let (mut device, mut name) = (0, [0; 256]);
        // SAFETY: they only write the number, and a name of at most that length.
        unsafe { self.current_device(&mut device).and_then(|()| self.name(name.as_mut_ptr(), 256, device)) }?;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it only writes the number.
            unsafe { self.attribute(&mut value, which, device) }.map(|()| value as u32)
        };
        let capability = 10 * attribute(COMPUTE_CAPABILITY_MAJOR)? + attribute(COMPUTE_CAPABILITY_MINOR)?;
        let nvrtc = Nvrtc::find(capability, driver)?;
        let (multiprocessors, shared_memory) =
            (attribute(MULTIPROCESSOR_COUNT)?, attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?);
        let info =
            DeviceInfo::new(text(&name), Chip::Nvidia(nvrtc.capability), multiprocessors, shared_memory);
        Ok((info, nvrtc, attribute(MEMORY_POOLS_SUPPORTED)? != 0))
    }
}

/// Makes the primary context of the GPU numbered `index` current, and keeps it for good.
pub fn select(index: usize) -> Result<()> {
    let (cuda, mut count, mut device, mut context) = (Cuda::open()?.0, 0, 0, 0);
    let absent = |cause| Error::Unsupported(Lack::Device(format!("no CUDA device {index}: {cause}")));
    // SAFETY: they only write the numbers, and each handle comes from the call before.
    unsafe {
        cuda.initialise(0)
            .and_then(|()| cuda.count(&mut count))
            .map_err(|error| absent(error.to_string()))?;
        if index >= count as usize {
            return Err(absent(format!("the driver reports {count}")));
        }
        cuda.device_at(&mut device, index as i32)?;
        cuda.retain_primary(&mut context, device)?;
        cuda.set_current(context)
    }
}

impl Driver {
    /// Launches on a `CUstream` or `cudaStream_t` of this thread's current context. Null is the default stream.
    ///
    /// # Safety
    ///
    /// The stream and the context must outlive the driver and the buffers that it allocates.
    pub unsafe fn from_cuda(stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller vouches for both.
        unsafe { Self::on_cuda(None, stream as usize, None) }
    }

    /// The same in another context, if one is given.
    pub(super) unsafe fn on_cuda(
        context: Option<usize>,
        stream: usize,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let (cuda, version) = Cuda::open()?;
        let context = context.or_else(|| cuda.context().ok()).filter(|context| *context != 0);
        let context = context.ok_or_else(|| {
            Error::Unsupported(Lack::Device("this thread has no current CUDA context".into()))
        })?;
        // SAFETY: the caller vouches for the context and the stream.
        unsafe {
            let (device, nvrtc, has_pools) =
                Entered::new(&cuda, context).and_then(|_entered| cuda.survey(version))?;
            let stream = Stream::new(cuda.opened, Box::new(cuda), [context, stream], has_pools, owner);
            Ok(Self::on(stream, device, nvrtc))
        }
    }
}

/// CubeCL's runtime needs bindings that have all of these.
#[test]
#[cfg(feature = "cuda")]
fn the_declarations_are_those_of_the_headers() {
    use cudarc::driver::sys::{self, CUdevice_attribute::*, CUlaunchAttribute, CUlaunchConfig};
    use std::alloc::Layout;
    use std::mem::offset_of;

    let constants = [
        (MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as u32),
        (COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as u32),
        (COMPUTE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as u32),
        (MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as u32),
        (MEMORY_POOLS_SUPPORTED, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED as u32),
        (
            MAX_DYNAMIC_SHARED_SIZE_BYTES,
            sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as u32,
        ),
        (
            PROGRAMMATIC_STREAM_SERIALIZATION,
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION as u32,
        ),
        (DATA_TYPE_UINT16, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16 as u32),
        (INTERLEAVE_NONE, sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE as u32),
        (SWIZZLE_128B, sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B as u32),
        (L2_PROMOTION_128B, sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B as u32),
        (OOB_FILL_NONE, sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE as u32),
    ];
    assert_eq!(constants.map(|pair| pair.0), constants.map(|pair| pair.1));
    let offsets = [
        (offset_of!(LaunchAttribute, value), offset_of!(CUlaunchAttribute, value)),
        (offset_of!(LaunchConfig, block), offset_of!(CUlaunchConfig, blockDimX)),
        (offset_of!(LaunchConfig, shared_bytes), offset_of!(CUlaunchConfig, sharedMemBytes)),
        (offset_of!(LaunchConfig, stream), offset_of!(CUlaunchConfig, hStream)),
        (offset_of!(LaunchConfig, attributes), offset_of!(CUlaunchConfig, attrs)),
        (offset_of!(LaunchConfig, attribute_count), offset_of!(CUlaunchConfig, numAttrs)),
    ];
    assert_eq!(offsets.map(|pair| pair.0), offsets.map(|pair| pair.1));
    assert_eq!(Layout::new::<LaunchAttribute>(), Layout::new::<CUlaunchAttribute>());
    assert_eq!(Layout::new::<LaunchConfig>(), Layout::new::<CUlaunchConfig>());
    assert_eq!(Ok(Layout::new::<EncodedMap>()), Layout::new::<sys::CUtensorMap>().align_to(128));
}
