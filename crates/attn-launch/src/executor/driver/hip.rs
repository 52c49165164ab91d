//! What is particular to HIP.

use super::Driver;
use super::library::{Library, ROCM, text};
use super::rtc::Hiprtc;
use super::stream::{Loaded, Stream, Vendor};
use attn_kernels::Kernel;
use attn_spec::{Chip, DeviceInfo, Error, Lack, Result};
use std::ffi::c_void;

pub static LIBRARY: Library = Library {
    title: "HIP runtime",
    stem: "libamdhip64",
    prefix: "hip",
    error_name: Some("hipDrvGetErrorName"),
    files: &["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "amdhip64.dll"],
    toolkit: &ROCM,
};

functions! {
    struct Hip {
        fn version(number: &mut i32) = hipRuntimeGetVersion;
        fn count(devices: &mut i32) = hipGetDeviceCount;
        fn current(device: &mut i32) = hipGetDevice;
        fn set_current(device: i32) = hipSetDevice;
        fn properties(properties: &mut Properties, device: i32) = hipGetDevicePropertiesR0600;
        fn launch_grid(
            function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
            shared_bytes: u32, stream: usize, arguments: *mut *mut c_void, extra: usize
        ) = hipModuleLaunchKernel;
    }
}

/// The fields that we read of `hipDeviceProp_tR0600`, whose layout ROCm 6 and 7 share.
#[repr(C)]
struct Properties {
    name: [u8; 256],
    _before_shared_memory: [u8; 40],
    shared_memory: usize,
    _before_units: [u8; 84],
    units: u32,
    _before_chip: [u8; 768],
    /// With its features, such as `gfx950:sramecc+:xnack-`.
    chip: [u8; 256],
    _rest: [u8; 56],
}

impl Vendor for Hip {
    fn context(&self) -> Result<usize> {
        let mut device = 0;
        // SAFETY: it only writes the number.
        unsafe { self.current(&mut device) }.map(|()| device as usize)
    }

    unsafe fn set_context(&self, device: usize) -> Result<()> {
        // SAFETY: the runtime checks a device's number.
        unsafe { self.set_current(device as i32) }
    }

    unsafe fn launch(
        &self,
        stream: usize,
        kernel: &Kernel,
        Loaded { function, shared_bytes, .. }: Loaded,
        [x, y]: [u32; 2],
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (threads, arguments) = (kernel.threads(), arguments.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.launch_grid(function, x, y, 1, threads, 1, 1, shared_bytes, stream, arguments, 0) }
    }
}

/// Makes the GPU numbered `index` current.
pub fn select(index: usize) -> Result<()> {
    let (hip, mut count) = (Hip::new(LIBRARY.open()?), 0);
    let absent = |cause| Error::Unsupported(Lack::Device(format!("no HIP device {index}: {cause}")));
    // SAFETY: it only writes the number.
    unsafe { hip.count(&mut count) }.map_err(|error| absent(error.to_string()))?;
    if index >= count as usize {
        return Err(absent(format!("the driver reports {count}")));
    }
    // SAFETY: there is such a device.
    unsafe { hip.set_context(index) }
}

impl Driver {
    /// Launches on a `hipStream_t` of this thread's current device. Null is the default stream.
    ///
    /// # Safety
    ///
    /// The stream must outlive the driver and the buffers that it allocates.
    pub unsafe fn from_hip(stream: *mut c_void) -> Result<Self> {
        let hip = Hip::new(LIBRARY.open()?);
        let (index, mut version) = (hip.context()?, 0);
        // SAFETY: the struct is plain C data, for which zeros are valid, and the calls only write it and the number.
        let Properties { name, shared_memory, units, chip, .. } = unsafe {
            let mut properties = std::mem::zeroed();
            hip.properties(&mut properties, index as i32)?;
            hip.version(&mut version).map(|()| properties)?
        };
        let family = Chip::Amd(text(&chip).chars().take_while(|c| *c != ':').collect());
        let device = DeviceInfo::new(text(&name), family, units, shared_memory as u32);
        // SAFETY: the caller vouches for the stream, and a device lasts.
        let stream = unsafe { Stream::new(hip.opened, Box::new(hip), [index, stream as usize], true, None) };
        Ok(Self::on(stream, device, Hiprtc::find(text(&chip), version)?))
    }
}

#[test]
#[cfg(feature = "hip")]
fn the_declarations_are_those_of_the_headers() {
    use cubecl_hip_sys::hipDeviceProp_tR0600 as Theirs;
    use std::alloc::Layout;
    use std::mem::offset_of;

    assert_eq!(Layout::new::<Properties>(), Layout::new::<Theirs>());
    assert_eq!(offset_of!(Properties, name), offset_of!(Theirs, name));
    assert_eq!(offset_of!(Properties, shared_memory), offset_of!(Theirs, sharedMemPerBlock));
    assert_eq!(offset_of!(Properties, units), offset_of!(Theirs, multiProcessorCount));
    assert_eq!(offset_of!(Properties, chip), offset_of!(Theirs, gcnArchName));
}
