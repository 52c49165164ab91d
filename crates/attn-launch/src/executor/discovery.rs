//! Opening a CubeCL client. A runtime panics where anything that it needs is missing, so these look first.

use super::vendor::require;
use crate::Gpu;
use attn_spec::Result;
use cubecl::prelude::Client;
use cubecl_common::device::Device;
use cubecl_runtime::runtime::Runtime;

fn devices<R: Runtime>() -> Vec<R::Device> {
    R::enumerate_all_devices().into_iter().map(R::Device::from_id).collect()
}

fn require_device(kind: &str, index: usize, count: usize) -> Result<()> {
    require(index < count, &format!("no {kind} device {index}: the driver reports {count}"))
}

impl Gpu<Client> {
    /// Opens the NVIDIA GPU numbered `index`, or says what is missing.
    #[cfg(feature = "cuda")]
    pub fn cuda(index: usize) -> Result<Self> {
        use cubecl_cuda::{CudaDevice, CudaRuntime, install::cuda_path};
        super::vendor::require_cuda()?;
        require_device("CUDA", index, devices::<CudaRuntime>().len())?;
        super::vendor::require_nvrtc()?;
        require(cuda_path().is_some(), "no CUDA toolkit: set CUDA_PATH")?;
        Self::new(CudaRuntime::client(&CudaDevice { index }))
    }

    /// Opens the AMD GPU numbered `index`, or says what is missing.
    #[cfg(feature = "hip")]
    pub fn hip(index: usize) -> Result<Self> {
        use cubecl_hip::{AmdDevice, HipRuntime};
        super::vendor::require_hip()?;
        require_device("HIP", index, devices::<HipRuntime>().len())?;
        let (_, chip) = super::vendor::describe_amd(index as i32)?;
        let known = cubecl::ir::amd::GfxArch::parse(&chip).plane_dim().is_some();
        if chip.starts_with("gfx950") {
            let remedy = "this build's cubecl-hip cannot start on a gfx950: build with attn's `scripts/cargo-gfx950 build --release`";
            require(known || option_env!("ATTN_GFX950_PATCH").is_some(), remedy)?;
        } else {
            require(known, &format!("cubecl-hip does not know the chip {chip}"))?;
        }
        Self::new(HipRuntime::client(&AmdDevice { index }))
    }

    /// Opens wgpu's adapter numbered `index`, or says that there is none. Discrete GPUs come first, and
    /// software drivers last.
    #[cfg(feature = "wgpu")]
    pub fn wgpu(index: usize) -> Result<Self> {
        use cubecl_wgpu::{WgpuDevice, WgpuDeviceKind};
        type Wgpu = cubecl_wgpu::WgpuRuntime;
        let mut devices: Vec<WgpuDevice> = devices::<Wgpu>();
        devices.sort_by_key(|device| {
            (!matches!(device.kind, WgpuDeviceKind::DiscreteGpu(_)), device.kind == WgpuDeviceKind::Cpu)
        });
        require_device("wgpu", index, devices.len())?;
        Self::new(Wgpu::client(&devices[index]))
    }
}
