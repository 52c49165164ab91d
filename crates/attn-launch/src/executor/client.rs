//! Launches through a CubeCL client.

use super::adapter::{matrices, multiprocessors, subgroup_lanes};
use super::backend::{Backend, Executor, Watch, device_error};
use super::launch::{Access, Binding, Launch, TensorMap};
use attn_kernels::Instance;
use attn_spec::{Chip, DeviceInfo, Error, Lack, Place, Result};
use cubecl::bytes::Bytes;
use cubecl::ir::attributes::BufferIOAttr;
use cubecl::prelude::*;
use cubecl::server::{Handle, KernelArguments, TensorMapBinding};
use cubecl_environment::stream::StreamId;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

impl Executor for Client {
    type Buffer = Handle;
}

fn handle(binding: &Binding<Handle>) -> Handle {
    binding.buffer.clone().offset_start(binding.offset as u64)
}

/// CubeCL takes a tensor map, and CUDA's and HIP's atomic stores, to be both read and written. If it skipped one launch
/// it would mark those bytes as failed, and skip all later ones. So they are bound as no bytes, at the right address.
fn untracked(handle: Handle) -> Handle {
    let bytes = handle.size_in_used();
    handle.offset_end(bytes)
}

fn tensor_map(map: &TensorMap<Handle>) -> TensorMapBinding {
    let data = handle(&map.data);
    // SAFETY: the shape and strides are those of a view that was checked against this buffer.
    let tensor = unsafe { TensorArg::from_raw_parts(data.clone(), map.strides.into(), map.shape.into()) };
    let tile_size = [1, 1, map.box_keys, TensorMap::<Handle>::BOX_WIDTH].into();
    let argument = TensorMapArg::<Tiled>::new(TiledArgs { tile_size }, tensor, u16::elem_type_native())
        .with_swizzle(TensorMapSwizzle::B128)
        .with_prefetch(TensorMapPrefetch::B128);
    TensorMapBinding::new(untracked(data).binding(), argument.metadata)
}

/// CubeCL panics when an allocation cannot be served, so rule out the ones that never could be.
fn require_allocatable(client: &Client, bytes: usize) -> Result<()> {
    let limit = client.properties().memory.max_page_size;
    if bytes as u64 > limit {
        return Err(Error::Unsupported(Lack::Capacity(format!(
            "a buffer of {bytes} bytes: this device allows at most {limit}"
        ))));
    }
    Ok(())
}

/// Leaves out the absent buffers if there would be too many, and gives a bit for each of those. Otherwise they stay, so that one
/// kernel serves any lists. The scalars take the binding that CubeCL keeps back from `limit`.
fn fit_bindings(buffers: &mut Vec<Binding<Handle>>, limit: usize) -> Result<u64> {
    if buffers.len() <= limit {
        return Ok(0);
    }
    let unbound = buffers.iter().rev().fold(0, |bits, binding| bits << 1 | u64::from(binding.is_absent));
    buffers.retain(|binding| !binding.is_absent);
    if buffers.len() > limit {
        let (needed, allowed) = (buffers.len() + 1, limit + 1);
        return Err(Error::Unsupported(Lack::Capacity(format!(
            "the call binds {needed} buffers: this device allows {allowed}"
        ))));
    }
    Ok(unbound)
}

fn chip(client: &Client) -> Chip {
    let fingerprint = &client.properties().identity.fingerprint;
    let nvidia = fingerprint.strip_prefix("ptx_sm").and_then(|capability| capability.parse().ok());
    let amd = fingerprint.strip_prefix("hip-kernel_").and_then(|name| name.split(':').next());
    nvidia.map(Chip::Nvidia).or_else(|| amd.map(|name| Chip::Amd(name.into()))).unwrap_or(Chip::Other)
}

/// A client that was given the WGSL compiler has the same name and features as one that was not.
fn language(client: &Client) -> &str {
    #[cfg(feature = "wgpu")]
    if client.service_id().service
        == std::any::TypeId::of::<cubecl_wgpu::WgpuServer<cubecl_wgpu::WgslCompiler>>()
    {
        return "wgpu<wgsl>";
    }
    client.name()
}

/// Leaves the waiting for each read to a thread of its own.
struct Reader {
    client: Client,
    words: Handle,
    /// That thread shares this for as long as its read takes.
    is_raised: Arc<AtomicBool>,
}

impl Watch for Reader {
    fn refresh(&self) -> Result<()> {
        if Arc::strong_count(&self.is_raised) == 1 && !self.client.is_capturing() {
            let (client, words, is_raised) =
                (self.client.clone(), self.words.clone(), self.is_raised.clone());
            let (stream, (queueing, queued)) = (StreamId::current(), std::sync::mpsc::channel::<()>());
            std::thread::spawn(move || {
                let read = stream.executes(|| client.read_async(vec![words]));
                drop(queueing);
                let is_zero = |words: Vec<Bytes>| words[0].iter().all(|byte| *byte == 0);
                is_raised.store(!cubecl::future::block_on(read).is_ok_and(is_zero), Relaxed);
            });
            // Any later, the read could fall into a capture.
            queued.recv().ok();
        }
        Ok(())
    }

    fn is_raised(&self) -> bool {
        self.is_raised.load(Relaxed) && !self.client.is_capturing()
    }
}

impl Backend<Handle> for Client {
    type Stream = StreamId;

    fn stream(&self) -> StreamId {
        StreamId::current()
    }

    /// A client offers no events, so the host waits.
    fn order(&self, earlier: &StreamId, _later: &StreamId) -> Result<()> {
        earlier.executes(|| self.wait())
    }

    fn is_ordered_by_caller(&self) -> bool {
        self.is_capturing()
    }

    fn describe(&self) -> Result<DeviceInfo> {
        let DeviceProperties { identity, hardware, .. } = self.properties();
        let multiprocessors =
            hardware.num_streaming_multiprocessors.unwrap_or_else(|| multiprocessors(identity));
        let mut device = DeviceInfo::new(
            &identity.name,
            chip(self),
            multiprocessors,
            hardware.max_shared_memory_size as u32,
        );
        device.matrices = match language(self) {
            "wgpu<spirv>" => matrices(self.properties(), false),
            "wgpu<msl>" => matrices(self.properties(), true),
            _ => None,
        };
        if device.chip == Chip::Other {
            device.subgroup_lanes = subgroup_lanes(self.properties());
        }
        Ok(device)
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

    fn clear(&self, buffer: &Handle, bytes: Range<usize>) -> Result<()> {
        let part = buffer
            .clone()
            .offset_start(bytes.start as u64)
            .offset_end((Self::size(buffer) - bytes.end) as u64);
        self.write(&part, Bytes::from_elems(vec![0u8; bytes.len()]));
        Ok(())
    }

    fn place(buffer: &Handle) -> Option<Place> {
        Some(Place { allocation: buffer.memory.descriptor().id.value, start: Self::start(buffer) as u64 })
    }

    fn watch(&self, buffer: &Handle) -> Result<Box<dyn Watch>> {
        Ok(Box::new(Reader { client: self.clone(), words: buffer.clone(), is_raised: Arc::default() }))
    }

    fn check(&self, buffer: &Handle) -> Result<()> {
        Client::check(self, [buffer]).map_err(device_error)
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
        let Launch { kernel, grid: [x, y], maps, mut buffers, scalars } = launch;
        let unbound = fit_bindings(&mut buffers, self.properties().hardware.max_bindings as usize)?;
        let mut arguments = KernelArguments::new()
            .with_info(kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)))
            .with_tensor_maps(maps.iter().map(tensor_map).collect());
        // If the kernel does not compile, CubeCL marks as failed whatever is not declared to be only read.
        arguments.declared_io = vec![BufferIOAttr::ReadOnly; maps.len()];
        for binding in &buffers {
            let is_untracked = binding.access == Access::Report && chip(self) != Chip::Other;
            let handle = if is_untracked { untracked(handle(binding)) } else { handle(binding) };
            let io = if binding.access == Access::Write {
                BufferIOAttr::ReadWrite
            } else {
                BufferIOAttr::ReadOnly
            };
            arguments = arguments.with_buffer_io(handle.binding(), io);
        }
        Client::launch(self, Box::new(Instance { kernel, unbound }), CubeCount::Static(x, y, 1), arguments);
        Ok(())
    }
}
