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

fn chip(client: &Client) -> Chip {
    let fingerprint = &client.properties().identity.fingerprint;
    let nvidia = fingerprint.strip_prefix("ptx_sm").and_then(|capability| capability.parse().ok());
    let amd = fingerprint.strip_prefix("hip-kernel_").and_then(|name| name.split(':').next());
    nvidia.map(Chip::Nvidia).or_else(|| amd.map(|name| Chip::Amd(name.into()))).unwrap_or(Chip::Other)
}

impl Backend<Handle> for Client {
    fn describe(&self) -> Result<DeviceInfo> {
        let DeviceProperties { identity, hardware, .. } = self.properties();
        let multiprocessors = hardware.num_streaming_multiprocessors.unwrap_or(32);
        Ok(DeviceInfo::new(
            &identity.name,
            chip(self),
            multiprocessors,
            hardware.max_shared_memory_size as u32,
        ))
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

    fn binding_alignment(&self) -> usize {
        // CUDA and HIP take any address.
        if chip(self) == Chip::Other { self.properties().memory.alignment as usize } else { 1 }
    }

    fn launch(&self, launch: Launch<Handle>) -> Result<()> {
        let Launch { kernel, grid: [x, y], maps, buffers, scalars } = launch;
        let (needed, limit) = (buffers.len() + 1, self.properties().hardware.max_bindings as usize);
        if needed > limit {
            return Err(Error::Unsupported(format!(
                "the call binds {needed} buffers: this device allows {limit}"
            )));
        }
        let arguments = KernelArguments::new()
            .with_info(kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)))
            .with_tensor_maps(maps.iter().map(tensor_map).collect())
            .with_buffers(buffers.iter().map(|binding| handle(binding).binding()).collect());
        Client::launch(self, Box::new(kernel), CubeCount::Static(x, y, 1), arguments);
        Ok(())
    }
}
