//! From Burn's devices and types to `attn-launch`'s.

use crate::queue;
use attn_launch::{DType, Error, Gpu, Lack, Mistake, Result};
use burn::backend::Cube;
use burn::prelude::*;
use burn::tensor::{BoolStore, DType as Burn};
use burn_cubecl::{CubeDevice, cubecl::client::Client};
use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn unserved(name: &str) -> Error {
    Error::Unsupported(Lack::Device(format!(
        "{name}: attn serves unquantised tensors on CUDA, ROCm and wgpu, without autodiff"
    )))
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
    /// The calls that the device has accepted: their names, and how many tensors they had.
    pub accepted: Mutex<BTreeSet<(&'static str, usize)>>,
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
        let probe =
            Tensor::<1>::empty([1], device).try_into_primitive::<Cube>().map_err(|_| unserved("device"))?;
        let probe = queue::resolve(probe);
        let (cube, gpu, accepted) = (probe.device, Gpu::new(probe.client)?, Mutex::default());
        let bridge = Box::leak(Box::new(Self { device: device.clone(), cube, gpu, accepted }));
        open.push(bridge);
        Ok(bridge)
    }

    /// Queues what fusion has put off on this thread, and waits for the device.
    pub fn wait(&self) -> Result<()> {
        self.device.sync().map_err(|error| Error::Device(error.to_string()))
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
