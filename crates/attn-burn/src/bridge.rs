//! From Burn's tensors and devices to `attn-launch`'s.
//!
//! Calls are launched at once, on the tensors' own client and stream, and are not Burn ops: attention cannot be
//! fused anyway, and so a call can borrow a cache and return an error.

use attn_launch::{DType, Error, Gpu, Lack, Mistake, Result};
use burn::backend::Cube;
use burn::prelude::*;
use burn::tensor::{BoolStore, DType as Burn};
use burn_cubecl::cubecl::{client::Client, server::Handle};
use burn_cubecl::{kernel, tensor::CubeTensor};
use std::sync::{Mutex, PoisonError};

pub type View = attn_launch::Tensor<Handle>;

/// A tensor that can be taken apart.
pub trait Resolve {
    /// Queues whatever fusion has put off, without waiting for the device.
    fn resolve(self) -> Option<CubeTensor>;
}

macro_rules! resolve {
    ($($kind:ident = $resolve:ident),*) => {$(
        impl<const D: usize> Resolve for Tensor<D, $kind> {
            fn resolve(self) -> Option<CubeTensor> {
                let tensor = self.try_into_primitive::<Cube>().ok()?;
                #[cfg(feature = "fusion")]
                let tensor = tensor.client.clone().$resolve::<burn_cubecl::CubeBackend>(tensor);
                Some(kernel::untile(tensor))
            }
        }
    )*};
}
resolve!(Float = resolve_tensor_float, Int = resolve_tensor_int, Bool = resolve_tensor_bool);

fn unserved(name: &str) -> Error {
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
    device: Device,
    pub gpu: Gpu<Client>,
}

impl Bridge {
    pub fn of(device: &Device) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Bridge>> = Mutex::new(Vec::new());
        if device.is_autodiff() {
            return Err(unserved("device"));
        }
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bridge) = open.iter().find(|bridge| bridge.device == *device) {
            return Ok(bridge);
        }
        let client = Tensor::<1>::empty([1], device).resolve().ok_or_else(|| unserved("device"))?.client;
        let bridge = Box::leak(Box::new(Self { device: device.clone(), gpu: Gpu::new(client)? }));
        open.push(bridge);
        Ok(bridge)
    }

    fn resolve(&self, name: &str, tensor: impl Resolve) -> Result<CubeTensor> {
        let tensor = tensor.resolve().ok_or_else(|| unserved(name))?;
        let here = Device::new(tensor.device.clone()) == self.device;
        Mistake::Foreign.unless(
            here,
            name,
            "a tensor on another device",
            format_args!("one on {:?}", self.device),
        )?;
        Ok(tensor)
    }

    /// A tensor that kernels read an element at a time, with any strides.
    pub fn elements(&self, name: &str, tensor: impl Resolve) -> Result<View> {
        view(name, self.resolve(name, tensor)?)
    }

    /// A tensor whose rows kernels read in aligned eights of elements, if they are whole eights.
    pub fn rows(&self, name: &str, tensor: impl Resolve) -> Result<View> {
        let tensor = self.resolve(name, tensor)?;
        let run =
            if tensor.meta.shape().iter().last().is_some_and(|size| size.is_multiple_of(8)) { 8 } else { 1 };
        let mut axes = tensor.meta.shape().iter().zip(tensor.meta.strides().iter()).rev();
        let fits = axes.next().is_some_and(|(_, stride)| *stride == 1)
            && axes.all(|(len, stride)| *len == 1 || stride.is_multiple_of(run));
        view(name, if fits { tensor } else { kernel::into_contiguous(tensor) })
    }

    /// Queries, keys or values, as `dtype`.
    pub fn floats<const D: usize>(&self, name: &str, tensor: Tensor<D>, dtype: DType) -> Result<View> {
        if dtype_of(name, tensor.dtype())? == dtype {
            return self.rows(name, tensor);
        }
        // Where the device lacks a type, Burn's cast gives wrong numbers and no error.
        let supported = |burn: &Burn| dtype_of(name, *burn) == Ok(dtype) && self.device.supports_dtype(*burn);
        let target = [Burn::BF16, Burn::F16, Burn::F32].into_iter().find(supported);
        let target = target.ok_or_else(|| {
            Error::Unsupported(Lack::Instructions(format!("{name}: Burn has no {dtype} on this device")))
        })?;
        self.rows(name, tensor.cast(target))
    }

    /// A new tensor, and the view through which a kernel fills it.
    pub fn output<const D: usize>(&self, shape: [usize; D], dtype: Burn) -> Result<(Tensor<D>, View)> {
        let tensor = Tensor::empty(shape, (&self.device, dtype));
        Ok((tensor.clone(), self.elements("out", tensor)?))
    }
}

fn view(name: &str, tensor: CubeTensor) -> Result<View> {
    let view = View::new(tensor.handle, dtype_of(name, tensor.dtype)?, tensor.meta.shape().to_vec());
    Ok(view.with_strides(tensor.meta.strides().to_vec()))
}
