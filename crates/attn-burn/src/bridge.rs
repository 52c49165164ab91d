//! From Burn's devices and types to `attn-launch`'s.

use crate::lock::lock;
use crate::queue::{self, Failure, Primitive};
use attn_launch::{DType, Error, Gpu, Lack, Mistake, Result};
use burn::backend::Cube;
use burn::prelude::*;
use burn::tensor::{BoolStore, DType as Burn};
use burn_cubecl::{CubeDevice, cubecl::client::Client};
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub fn unserved(name: &str) -> Error {
    Error::Unsupported(Lack::Device(format!(
        "{name}: attn serves unquantised tensors on CUDA, ROCm and wgpu, without autodiff"
    )))
}

/// A tensor whose one element means nothing.
pub fn placeholder(device: &Device) -> Result<Primitive> {
    Tensor::<1>::empty([1], device).try_into_primitive::<Cube>().map_err(|_| unserved("device"))
}

pub fn dtype_of(name: &str, dtype: Burn) -> Result<DType> {
    Ok(match dtype {
        Burn::BF16 => DType::BF16,
        Burn::F16 => DType::F16,
        Burn::F32 | Burn::Flex32 => DType::F32,
        Burn::I32 | Burn::U32 | Burn::Bool(BoolStore::U32) => DType::I32,
        Burn::I64 | Burn::U64 => DType::I64,
        Burn::Bool(_) => DType::Bool,
        _ => {
            return Err(Mistake::Type.error(
                name,
                dtype.name(),
                "bf16, f16, f32, or a 32-bit or 64-bit index",
            ));
        }
    })
}

/// A device's executor. It lasts as long as the process, like its client.
#[derive(Debug)]
pub struct Bridge {
    pub device: Device,
    pub cube: CubeDevice,
    pub gpu: Gpu<Client>,
    /// Hashes of the kinds of call that the device has accepted.
    pub accepted: Mutex<BTreeSet<u64>>,
    pub failure: Failure,
    /// How many of those the caller has been told of.
    pub told_failures: AtomicUsize,
}

impl Bridge {
    pub fn of(device: &Device) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Bridge>> = Mutex::new(Vec::new());
        if device.is_autodiff() {
            return Err(unserved("device"));
        }
        let mut open = lock(&OPEN);
        if let Some(bridge) = open.iter().find(|bridge| bridge.device == *device) {
            return Ok(bridge);
        }
        let probe = queue::resolve(placeholder(device)?);
        let (cube, gpu, accepted) = (probe.device, Gpu::new(probe.client)?, Mutex::default());
        let bridge = Box::leak(Box::new(Self {
            device: device.clone(),
            cube,
            gpu,
            accepted,
            failure: Failure::default(),
            told_failures: 0.into(),
        }));
        open.push(bridge);
        Ok(bridge)
    }

    /// Queues what fusion has put off on this thread, and waits for the device.
    pub fn wait(&self) -> Result<()> {
        self.device.sync().map_err(|error| Error::Device(error.to_string()))
    }

    /// Makes `call`, unless an earlier one has failed, or has met a fault, by now.
    pub fn watched<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.require_no_failure()?;
        self.gpu.watched(call)
    }

    pub fn require_no_failure(&self) -> Result<()> {
        if !self.failure.is_noted() {
            return Ok(());
        }
        // The calls that depended on it are part of this error.
        self.wait().ok();
        self.told_failures.fetch_add(1, Relaxed);
        self.failure
            .take()
            .map_or(Ok(()), |error| Err(Error::Device(format!("an earlier call was lost: {error}"))))
    }

    /// Queries, keys or values, as `dtype`.
    pub fn cast<const D: usize>(&self, name: &str, tensor: Tensor<D>, dtype: DType) -> Result<Tensor<D>> {
        if dtype_of(name, tensor.dtype())? == dtype {
            return Ok(tensor);
        }
        // Where the device lacks a type, Burn's cast gives wrong numbers and no error.
        let supported = |burn: &Burn| dtype_of(name, *burn) == Ok(dtype) && self.device.supports_dtype(*burn);
        let target = [Burn::BF16, Burn::F16, Burn::F32].into_iter().find(supported);
        let target = target.ok_or_else(|| {
            Error::Unsupported(Lack::Instructions(format!("{name}: Burn has no {dtype} on this device")))
        })?;
        Ok(tensor.cast(target))
    }
}
