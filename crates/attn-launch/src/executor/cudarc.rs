//! Launches on a cudarc stream: `cubecl-cpp` makes the source, NVRTC compiles it and the driver runs it.

use super::{Backend, Binding, Executor, Launch, TensorMap, device_error, require_nvrtc};
use attn_kernels::{Dialect, Kernel};
use attn_spec::{Chip, DeviceInfo, Result};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr, LaunchConfig, PushKernelArg};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

type Buffer = CudaSlice<u8>;

/// An [`Executor`] that needs no CubeCL runtime. Its buffers must be used on its stream alone.
#[derive(Debug)]
pub struct CudaDriver {
    stream: Arc<CudaStream>,
    compiled: Mutex<HashMap<Kernel, (CudaFunction, u32)>>,
}

impl CudaDriver {
    /// Launches on `stream`.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        require_nvrtc()?;
        Ok(Self { stream, compiled: Mutex::default() })
    }

    fn capability(&self) -> Result<u32> {
        let (major, minor) = self.stream.context().compute_capability().map_err(device_error)?;
        Ok((10 * major + minor) as u32)
    }

    /// The kernel's function and its shared memory.
    fn function(&self, kernel: Kernel) -> Result<(CudaFunction, u32)> {
        let mut compiled = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = compiled.get(&kernel) {
            return Ok(function.clone());
        }
        let source = kernel.source(Dialect::Cuda)?;
        let capability = self.capability()?;
        let architecture =
            format!("--gpu-architecture=sm_{capability}{}", if capability == 90 { "a" } else { "" });
        let options = cudarc::nvrtc::CompileOptions { options: vec![architecture], ..Default::default() };
        let ptx = cudarc::nvrtc::compile_ptx_with_opts(&source.text, options).map_err(device_error)?;
        let module = self.stream.context().load_module(ptx).map_err(device_error)?;
        let function = module.load_function(kernel.entry_point()).map_err(device_error)?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(limit, source.shared_bytes as i32).map_err(device_error)?;
        Ok(compiled.entry(kernel).or_insert((function, source.shared_bytes as u32)).clone())
    }

    fn address(&self, binding: &Binding<Buffer>) -> u64 {
        binding.buffer.device_ptr(&self.stream).0 + binding.offset as u64
    }

    fn encode(&self, map: &TensorMap<Buffer>) -> Result<sys::CUtensorMap> {
        // The driver lists axes from the innermost, whose stride it takes for granted.
        let shape = [3, 2, 1, 0].map(|axis| map.shape[axis] as u64);
        let strides = [2, 1, 0].map(|axis| 2 * map.strides[axis] as u64);
        let (size, steps) = ([TensorMap::<Buffer>::BOX_WIDTH as u32, map.box_keys as u32, 1, 1], [1; 4]);
        let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: the arrays have the lengths that a rank of 4 asks for, and outlive the call.
        let result = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut encoded,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                self.address(&map.data) as *mut _,
                shape.as_ptr(),
                strides.as_ptr(),
                size.as_ptr(),
                steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        result.result().map(|()| encoded).map_err(device_error)
    }
}

impl Executor for CudaDriver {
    type Buffer = Buffer;
}

impl Backend<Buffer> for CudaDriver {
    fn describe(&self) -> Result<DeviceInfo> {
        let context = self.stream.context();
        let attribute = |which| context.attribute(which).map(|value| value as u32).map_err(device_error);
        Ok(DeviceInfo::new(
            context.name().map_err(device_error)?,
            Chip::Nvidia(self.capability()?),
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        ))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        // SAFETY: any bits are valid bytes, and the host sees them only through a copy.
        unsafe { self.stream.alloc(bytes) }.map_err(device_error)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        self.stream.clone_htod(bytes).map_err(device_error)
    }

    fn download(&self, buffer: &Buffer) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(buffer).map_err(device_error)?;
        self.wait().map(|()| bytes)
    }

    fn wait(&self) -> Result<()> {
        self.stream.synchronize().map_err(device_error)
    }

    fn clear(&self, buffer: &Buffer) -> Result<()> {
        let (address, _in_use) = buffer.device_ptr(&self.stream);
        // SAFETY: the range is exactly the buffer, and the write is ordered with its other uses by the stream.
        unsafe { cudarc::driver::result::memset_d8_async(address, 0, buffer.len(), self.stream.cu_stream()) }
            .map_err(device_error)
    }

    fn size(buffer: &Buffer) -> usize {
        buffer.len()
    }

    fn launch(&self, launch: Launch<Buffer>) -> Result<()> {
        let Launch { kernel, grid: [x, y], maps, buffers, scalars } = launch;
        let (function, shared_mem_bytes) = self.function(kernel)?;
        self.stream.context().bind_to_thread().map_err(device_error)?;
        let maps = maps.iter().map(|map| self.encode(map)).collect::<Result<Vec<_>>>()?;
        let addresses: Vec<_> = buffers.iter().map(|binding| self.address(binding)).collect();
        let info = kernel.pack(&scalars, maps.len(), buffers.iter().map(|binding| binding.len)).data;

        // The driver copies as many bytes as a parameter has, so a struct is passed by its first word.
        let mut builder = self.stream.launch_builder(&function);
        for argument in maps.iter().map(|map| &map.opaque[0]).chain(&addresses).chain(&info[..1]) {
            builder.arg(argument);
        }
        let config =
            LaunchConfig { grid_dim: (x, y, 1), block_dim: (kernel.threads(), 1, 1), shared_mem_bytes };
        // SAFETY: the arguments follow the kernel's one signature, and every view was checked against its buffer.
        unsafe { builder.launch(config) }.map(drop).map_err(device_error)
    }
}
