//! Opening a CubeCL client. A runtime panics where anything that it needs is missing, so these look first.

use crate::Gpu;
use attn_spec::{Error, Lack, Result};
use cubecl::prelude::Client;
use cubecl_common::device::Device;
use cubecl_runtime::runtime::Runtime;

fn require(present: bool, lack: fn(String) -> Lack, missing: &str) -> Result<()> {
    present.then_some(()).ok_or_else(|| Error::Unsupported(lack(missing.into())))
}

fn devices<R: Runtime>() -> Vec<R::Device> {
    R::enumerate_all_devices().into_iter().map(R::Device::from_id).collect()
}

fn require_device(kind: &str, index: usize, count: usize) -> Result<()> {
    require(index < count, Lack::Device, &format!("no {kind} device {index}: the driver reports {count}"))
}

/// The compute capability to plan for, if the driver and the NVRTC that CubeCL will open can serve this GPU.
#[cfg(feature = "cuda")]
fn cuda_capability(index: usize) -> Result<u32> {
    use crate::executor::backend::device_error;
    use crate::executor::versions::{Version, require_loadable, unknown_chip, usable_capability};
    use cudarc::driver::{result::device, sys as cuda, sys::CUdevice_attribute as Attribute};
    use cudarc::nvrtc::sys as nvrtc;

    let (mut driver, mut major, mut minor, mut count) = (0, 0, 0, 0);
    // SAFETY: each library is there before it is called, every number outlives its call, the list has the length
    // that NVRTC asks for, and the driver checks a device's number.
    unsafe {
        require(
            cuda::is_culib_present(),
            Lack::Library,
            "no CUDA driver: libcuda.so of CUDA 12 or later was not found",
        )?;
        cuda::cuDriverGetVersion(&mut driver).result().map_err(device_error)?;
        let driver = Version::of_driver(driver)?;
        require_device("CUDA", index, devices::<cubecl_cuda::CudaRuntime>().len())?;
        let attribute = |which| device::get_attribute(device::get(index as i32)?, which);
        let capability = 10
            * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR).map_err(device_error)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR).map_err(device_error)?;

        let missing = "no NVRTC: libnvrtc.so of CUDA 12 or later is not on the library path";
        require(nvrtc::is_culib_present(), Lack::Library, missing)?;
        nvrtc::nvrtcVersion(&mut major, &mut minor).result().map_err(device_error)?;
        let version = Version(major, minor).supported("NVRTC")?;
        nvrtc::nvrtcGetNumSupportedArchs(&mut count).result().map_err(device_error)?;
        let mut known = vec![0; count as usize];
        nvrtc::nvrtcGetSupportedArchs(known.as_mut_ptr()).result().map_err(device_error)?;
        // CubeCL has NVRTC make PTX for this very chip.
        if !known.contains(&capability) {
            return Err(unknown_chip(capability as u32, version));
        }
        require_loadable(version, driver, true)?;
        Ok(usable_capability(capability as u32, version))
    }
}

/// The chip's name with its features, if the HIP that CubeCL will open can serve this GPU.
#[cfg(feature = "hip")]
fn hip_chip(index: usize) -> Result<String> {
    use cubecl_hip_sys as hip;
    let missing = "no HIP runtime: a client needs libamdhip64.so and libhiprtc.so of ROCm 6 or later, with no \
                   version in their names; set ROCM_PATH, or use a Driver";
    require(hip::is_available(), Lack::Library, missing)?;
    let mut version = 0;
    // SAFETY: the number outlives the call.
    unsafe { hip::hipRuntimeGetVersion(&mut version) };
    let major = version / 10_000_000;
    require(major >= 6, Lack::Version, &format!("ROCm {major} is too old: 6 or later is needed"))?;
    require_device("HIP", index, devices::<cubecl_hip::HipRuntime>().len())?;

    // CubeCL runs this for every kernel, and panics if it complains.
    let answer = std::process::Command::new("hipconfig").arg("-p").output();
    let missing = "no working hipconfig: a client needs ROCm's bin folder on the PATH, unlike a Driver";
    require(
        answer.is_ok_and(|answer| answer.status.success() && answer.stderr.is_empty()),
        Lack::Library,
        missing,
    )?;

    // SAFETY: the struct is plain C data, for which zeros are valid, and it outlives the call that fills it.
    let (status, properties) = unsafe {
        let mut properties = std::mem::zeroed();
        (hip::hipGetDevicePropertiesR0600(&mut properties, index as i32), properties)
    };
    require(status == 0, Lack::Device, &format!("no HIP device {index}"))?;
    Ok(properties.gcnArchName.iter().take_while(|c| **c != 0).map(|c| char::from(*c as u8)).collect())
}

impl Gpu<Client> {
    /// Opens the NVIDIA GPU numbered `index`, or says what is missing.
    #[cfg(feature = "cuda")]
    pub fn cuda(index: usize) -> Result<Self> {
        use crate::executor::backend::Backend;
        use cubecl_cuda::{CudaDevice, CudaRuntime, install::cuda_path};
        let chip = attn_spec::Chip::Nvidia(cuda_capability(index)?);
        require(cuda_path().is_some(), Lack::Library, "no CUDA toolkit: set CUDA_PATH")?;
        let client = CudaRuntime::client(&CudaDevice { index });
        let mut device = client.describe()?;
        device.chip = chip;
        // SAFETY: the chip has all the instructions of the capability that it is given.
        unsafe { Self::described_as(client, device) }
    }

    /// Opens the AMD GPU numbered `index`, or says what is missing.
    #[cfg(feature = "hip")]
    pub fn hip(index: usize) -> Result<Self> {
        use cubecl_hip::{AmdDevice, HipRuntime};
        let chip = hip_chip(index)?;
        let known = cubecl::ir::amd::GfxArch::parse(&chip).plane_dim().is_some();
        if chip.starts_with("gfx950") {
            let remedy = "this build's cubecl-hip cannot start on a gfx950: build with attn's `scripts/cargo-gfx950 build --release`";
            require(known || option_env!("ATTN_GFX950_PATCH").is_some(), Lack::Version, remedy)?;
        } else {
            require(known, Lack::Version, &format!("cubecl-hip does not know the chip {chip}"))?;
        }
        Self::new(HipRuntime::client(&AmdDevice { index }))
    }

    /// Opens wgpu's adapter numbered `index`, or says that there is none. Discrete GPUs come first, and
    /// software drivers last.
    #[cfg(feature = "wgpu")]
    pub fn wgpu(index: usize) -> Result<Self> {
        let gpu = Self::new(wgpu_client::<cubecl_wgpu::AutoCompiler>(index)?)?;
        // SPIR-V is only for the matrices. It crashes some drivers that have none, such as Debian 12's Mesa.
        let is_needless = gpu.executor().name() == "wgpu<spirv>" && gpu.device().matrices.is_none();
        if is_needless { Self::wgsl(index) } else { Ok(gpu) }
    }

    /// The same with kernels in WGSL, as in a browser, whatever else the adapter could compile.
    #[cfg(feature = "wgpu")]
    pub fn wgsl(index: usize) -> Result<Self> {
        Self::new(wgpu_client::<cubecl_wgpu::WgslCompiler>(index)?)
    }
}

#[cfg(feature = "wgpu")]
fn wgpu_client<C: cubecl_wgpu::WgpuCompiler>(index: usize) -> Result<Client> {
    use cubecl_wgpu::{WgpuDeviceKind, WgpuRuntime};
    let mut devices = devices::<WgpuRuntime<C>>();
    devices.sort_by_key(|device| {
        (!matches!(device.kind, WgpuDeviceKind::DiscreteGpu(_)), device.kind == WgpuDeviceKind::Cpu)
    });
    require_device("wgpu", index, devices.len())?;
    Ok(WgpuRuntime::<C>::client(&devices[index]))
}
