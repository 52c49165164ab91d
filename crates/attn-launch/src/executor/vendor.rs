//! What both kinds of executor ask of the vendors' libraries, whose bindings panic where one is missing.

use attn_spec::{Error, Result};

pub fn require(present: bool, missing: &str) -> Result<()> {
    present.then_some(()).ok_or_else(|| Error::Unsupported(missing.into()))
}

/// Whether the library behind one of cudarc's `sys` modules is there. If any crate has cudarc link its libraries,
/// as candle does, the module has no such function, and the glob does not hide ours.
#[cfg(any(feature = "cuda", feature = "cudarc"))]
macro_rules! is_present {
    ($library:ident) => {{
        #[allow(dead_code)]
        unsafe fn is_culib_present() -> bool {
            true
        }
        // SAFETY: this only tries to open the library.
        unsafe {
            #[allow(unused_imports)]
            use cudarc::$library::sys::*;
            is_culib_present()
        }
    }};
}

#[cfg(any(feature = "cuda", feature = "cudarc"))]
pub fn require_cuda() -> Result<()> {
    require(is_present!(driver), "no CUDA driver: libcuda.so was not found")
}

#[cfg(any(feature = "cuda", feature = "cudarc"))]
pub fn require_nvrtc() -> Result<()> {
    require(is_present!(nvrtc), "no NVRTC: libnvrtc.so was not found")
}

#[cfg(any(feature = "hip", feature = "hiprtc"))]
pub fn require_hip() -> Result<()> {
    let missing = "no HIP runtime: libamdhip64.so or libhiprtc.so was not found; set ROCM_PATH";
    require(cubecl_hip_sys::is_available(), missing)
}

/// An AMD GPU, and its chip's name with features, such as `gfx950:sramecc+:xnack-`.
#[cfg(any(feature = "hip", feature = "hiprtc"))]
pub fn describe_amd(index: i32) -> Result<(attn_spec::DeviceInfo, String)> {
    // SAFETY: the struct is plain C data, for which zeros are valid, and it outlives the call that fills it.
    let (status, properties) = unsafe {
        let mut properties = std::mem::zeroed();
        (cubecl_hip_sys::hipGetDevicePropertiesR0600(&mut properties, index), properties)
    };
    require(status == 0, &format!("no HIP device {index}"))?;
    let [name, full_chip] = [properties.name, properties.gcnArchName]
        .map(|text| String::from_iter(text.iter().take_while(|c| **c != 0).map(|c| char::from(*c as u8))));
    let chip = attn_spec::Chip::Amd(full_chip.chars().take_while(|c| *c != ':').collect());
    let (units, shared_memory) = (properties.multiProcessorCount as u32, properties.sharedMemPerBlock as u32);
    Ok((attn_spec::DeviceInfo::new(name, chip, units, shared_memory), full_chip))
}
