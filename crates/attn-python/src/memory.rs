//! Python's tensors, by DLPack.

use crate::errors::Failure;
use attn_launch::{DType, Error, Lack, Mistake, Result, Tensor};
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ImportedDlpack, StreamArg, from_dlpack};
use pyo3::prelude::*;
use std::ffi::c_void;

/// A GPU's buffers start at multiples of this, as every allocation does.
const GPU_ALIGNMENT: usize = 16;

/// The addresses from a tensor's first byte to its last.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub start: usize,
    pub bytes: usize,
    pub is_output: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Device {
    Cpu,
    Gpu(GpuId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuId {
    Cuda(usize),
    Rocm(usize),
}

/// The stream that a tensor's framework is on, which is where our calls go.
struct CurrentStream;

// SAFETY: work on the producer's own stream needs no ordering.
unsafe impl DlpackStream for CurrentStream {
    fn as_python_arg(&self, _: Python, device: DLDevice) -> PyResult<StreamArg> {
        let has_streams = [DLDeviceType::CUDA, DLDeviceType::ROCM].contains(&device.device_type);
        Ok(if has_streams { stream::no_sync() } else { stream::none() })
    }

    unsafe fn wait_for_producer(&self, _: DLDevice, _: *mut c_void) -> PyResult<bool> {
        Ok(true)
    }
}

/// Bytes are those of an NVFP4 cache, or of a workspace.
fn dtype_of(name: &str, DLDataType { code, bits, lanes }: DLDataType) -> Result<DType> {
    Ok(match (code, bits, lanes) {
        (Code::BFLOAT, 16, 1) => DType::BF16,
        (Code::FLOAT, 16, 1) => DType::F16,
        (Code::FLOAT, 32, 1) => DType::F32,
        (Code::FLOAT8_E4M3FN, 8, 1) => DType::E4M3,
        (Code::FLOAT8_E5M2, 8, 1) => DType::E5M2,
        (Code::UINT, 8, 1) => DType::Nvfp4,
        (Code::INT, 32, 1) => DType::I32,
        (Code::INT, 64, 1) => DType::I64,
        (Code::BOOL, 8, 1) => DType::Bool,
        _ => {
            let accepted =
                "bfloat16, float16, float32, float8_e4m3fn, float8_e5m2, uint8, int32, int64 or bool";
            return Err(Mistake::Type.error(name, format_args!("another type of {bits} bits"), accepted));
        }
    })
}

fn device_of(name: &str, DLDevice { device_type, device_id }: DLDevice) -> Result<Device> {
    match (device_type, usize::try_from(device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST, _) => Ok(Device::Cpu),
        (DLDeviceType::CUDA, Ok(index)) => Ok(Device::Gpu(GpuId::Cuda(index))),
        (DLDeviceType::ROCM, Ok(index)) => Ok(Device::Gpu(GpuId::Rocm(index))),
        _ => Err(Error::Unsupported(Lack::Device(format!("{name}: attn serves CPU, CUDA and ROCm tensors")))),
    }
}

/// Keeps the tensors of a call alive.
#[derive(Default)]
pub struct Imports {
    kept: Vec<ImportedDlpack>,
    device: Option<Device>,
}

impl Imports {
    pub fn device_of(tensor: &Bound<PyAny>) -> Result<Device, Failure> {
        let mut imports = Self::default();
        imports.add("device", tensor, false)?;
        Ok(imports.device()?)
    }

    pub fn device(&self) -> Result<Device> {
        self.device.ok_or_else(|| Error::invalid("tensors", "none", "at least one"))
    }

    pub fn add(
        &mut self,
        name: &str,
        tensor: &Bound<PyAny>,
        is_output: bool,
    ) -> Result<Tensor<Memory>, Failure> {
        let imported = from_dlpack(tensor.as_borrowed(), Some(&CurrentStream), None)?;
        let malformed = |cause| Error::invalid(name, cause, "a DLPack tensor");
        let view = imported.validate().map_err(malformed)?;
        let (device, dtype) = (device_of(name, view.device())?, dtype_of(name, view.dtype())?);
        let first = *self.device.get_or_insert(device);
        Mistake::Foreign.unless(
            device == first,
            name,
            format_args!("one on {device:?}"),
            format_args!("all on {first:?}"),
        )?;

        let unsigned = |numbers: &[i64]| {
            let all: Result<Vec<_>, _> = numbers.iter().copied().map(usize::try_from).collect();
            all.map_err(|_| {
                Mistake::Layout.error(name, format_args!("{numbers:?}"), "no negative length or stride")
            })
        };
        let (shape, strides) =
            (unsigned(view.shape())?, unsigned(&view.strides_or_compact().map_err(malformed)?)?);
        let address = view.data_ptr() as usize + view.byte_offset() as usize;
        let skipped = if device == Device::Cpu { 0 } else { address % GPU_ALIGNMENT };
        let is_aligned = address.is_multiple_of(dtype.bytes());
        Mistake::Layout.unless(
            is_aligned,
            name,
            format_args!("the address {address:#x}"),
            "one of a whole element",
        )?;
        let bytes = if shape.contains(&0) {
            0
        } else {
            let last: usize = shape.iter().zip(&strides).map(|(len, stride)| (len - 1) * stride).sum();
            skipped + (last + 1) * dtype.bytes()
        };
        let has_memory = bytes == 0 || !view.data_ptr().is_null();
        Mistake::Layout.unless(
            has_memory,
            name,
            "one with no memory",
            "a plain tensor, such as a DTensor's local one",
        )?;
        self.kept.push(imported);

        // A tensor of rank 0 counts as a list of one.
        let (shape, strides) = if shape.is_empty() { (vec![1], vec![1]) } else { (shape, strides) };
        let memory = Memory { start: address - skipped, bytes, is_output };
        Ok(Tensor::new(memory, dtype, shape).with_strides(strides).with_offset(skipped / dtype.bytes()))
    }
}
