//! Launches through a CubeCL client.

use super::{Backend, Binding, Executor, Launch, TensorMap, device_error};
use attn_spec::{Chip, DeviceInfo, Error, Result};
use cubecl::prelude::*;
use cubecl::server::{Handle, KernelArguments, TensorMapBinding};

impl Executor for Client {
    type Buffer = Handle;
}

fn handle(binding: &Binding<Handle>) -> Handle {
    binding.buffer.clone().offset_start(binding.offset as u64)
}

fn tensor_map(map: &TensorMap<Handle>) -> TensorMapBinding {
    let data = handle(&map.data);
    // SAFETY: the shape and strides are those of a view that was checked against this buffer.
    let tensor = unsafe { TensorArg::from_raw_parts(data.clone(), map.strides.into(), map.shape.into()) };
    let tile_size = [1, 1, map.box_keys, TensorMap::<Handle>::BOX_WIDTH].into();
    let argument = TensorMapArg::<Tiled>::new(TiledArgs { tile_size }, tensor, u16::elem_type_native())
        .with_swizzle(TensorMapSwizzle::B128)
        .with_prefetch(TensorMapPrefetch::B128);
    TensorMapBinding::new(data.binding(), argument.metadata)
}

/// CubeCL panics when an allocation cannot be served, so rule out the ones that never could be.
fn require_allocatable(client: &Client, bytes: usize) -> Result<()> {
    let limit = client.properties().memory.max_page_size;
    if bytes as u64 > limit {
        return Err(Error::Unsupported(format!(
            "a buffer of {bytes} bytes: this device allows at most {limit}"
        )));
    }
    Ok(())
}

impl Backend<Handle> for Client {
    fn describe(&self) -> Result<DeviceInfo> {
        let DeviceProperties { identity, hardware, .. } = self.properties();
        let nvidia =
            identity.fingerprint.strip_prefix("ptx_sm").and_then(|capability| capability.parse().ok());
        let amd = identity.fingerprint.strip_prefix("hip-kernel_").and_then(|name| name.split(':').next());
        let chip = nvidia.map(Chip::Nvidia).or(amd.map(|name| Chip::Amd(name.into()))).unwrap_or(Chip::Other);
        let multiprocessors = hardware.num_streaming_multiprocessors.unwrap_or(32);
        Ok(DeviceInfo::new(&identity.name, chip, multiprocessors, hardware.max_shared_memory_size as u32))
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        require_allocatable(self, bytes)?;
        Ok(self.empty(bytes))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Handle> {
        require_allocatable(self, bytes.len())?;
        Ok(self.create_from_slice(bytes))
    }

    fn download(&self, buffer: &Handle) -> Result<Vec<u8>> {
        Ok(self.read_one(buffer.clone()).map_err(device_error)?.to_vec())
    }

    fn wait(&self) -> Result<()> {
        cubecl::future::block_on(self.sync()).map_err(device_error)
    }

    fn clear(&self, buffer: &Handle) -> Result<()> {
        self.write(buffer, cubecl::bytes::Bytes::from_elems(vec![0u8; Self::size(buffer)]));
        Ok(())
    }

    fn size(buffer: &Handle) -> usize {
        buffer.size_in_used() as usize
    }

    fn start(buffer: &Handle) -> usize {
        buffer.offset_start.unwrap_or(0) as usize
    }

    fn launch(&self, launch: Launch<Handle>) -> Result<()> {
        let Launch { kernel, grid: [x, y], maps, buffers, scalars } = launch;
        let arguments = KernelArguments::new()
            .with_info(kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)))
            .with_tensor_maps(maps.iter().map(tensor_map).collect())
            .with_buffers(buffers.iter().map(|binding| handle(binding).binding()).collect());
        Client::launch(self, Box::new(kernel), CubeCount::Static(x, y, 1), arguments);
        Ok(())
    }
}

/// A CubeCL runtime panics where anything that it needs is missing, so these look first.
#[cfg(any(feature = "cuda", feature = "hip"))]
mod discovery {
    use crate::Gpu;
    use attn_spec::{Error, Result};
    use cubecl::prelude::Client;
    use cubecl_runtime::runtime::Runtime;

    fn require(holds: bool, missing: &str) -> Result<()> {
        holds.then_some(()).ok_or_else(|| Error::Unsupported(missing.into()))
    }

    fn require_device<R: Runtime>(kind: &str, index: usize) -> Result<()> {
        let count = R::enumerate_all_devices().len();
        require(index < count, &format!("no {kind} device {index}: the driver reports {count}"))
    }

    impl Gpu<Client> {
        /// Opens the NVIDIA GPU numbered `index`, or says what is missing.
        #[cfg(feature = "cuda")]
        pub fn cuda(index: usize) -> Result<Self> {
            use cubecl_cuda::{CudaDevice, CudaRuntime, install::cuda_path};
            // SAFETY: this only tries to open the library.
            let driver = unsafe { cudarc::driver::sys::is_culib_present() };
            require(driver, "no CUDA driver: libcuda.so was not found")?;
            require_device::<CudaRuntime>("CUDA", index)?;
            crate::executor::require_nvrtc()?;
            require(cuda_path().is_some(), "no CUDA toolkit: set CUDA_PATH")?;
            Self::new(CudaRuntime::client(&CudaDevice { index }))
        }

        /// Opens the AMD GPU numbered `index`, or says what is missing.
        #[cfg(feature = "hip")]
        pub fn hip(index: usize) -> Result<Self> {
            use cubecl_hip::{AmdDevice, HipRuntime};
            let missing = "no HIP runtime: libamdhip64.so or libhiprtc.so was not found; set ROCM_PATH";
            require(cubecl_hip_sys::is_available(), missing)?;
            require_device::<HipRuntime>("HIP", index)?;
            let chip = amd_chip(index);
            let known = cubecl::ir::amd::GfxArch::parse(&chip).plane_dim().is_some();
            if chip.starts_with("gfx950") {
                let remedy = "this build's cubecl-hip cannot start on a gfx950: build with attn's `scripts/cargo-gfx950 build --release`";
                require(known || option_env!("ATTN_GFX950_PATCH").is_some(), remedy)?;
            } else {
                require(known, &format!("cubecl-hip does not know the chip {chip}"))?;
            }
            Self::new(HipRuntime::client(&AmdDevice { index }))
        }
    }

    #[cfg(feature = "hip")]
    fn amd_chip(index: usize) -> String {
        // SAFETY: the struct is plain C data, for which zeros are valid, and it outlives the call that fills it.
        let properties = unsafe {
            let mut properties = std::mem::zeroed();
            cubecl_hip_sys::hipGetDevicePropertiesR0600(&mut properties, index as i32);
            properties
        };
        properties.gcnArchName.iter().take_while(|c| **c != 0).map(|c| char::from(*c as u8)).collect()
    }
}
