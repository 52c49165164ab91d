//! A model's tensors, by name.

use anyhow::{Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use safetensors::{Dtype, SafeTensors};

pub enum Weights {
    File(Vec<u8>),
    Random,
}

impl Weights {
    pub fn get<const D: usize>(&self, name: &str, shape: [usize; D], device: &Device) -> Result<Tensor<D>> {
        let Self::File(file) = self else {
            let mut rng = fastrand::Rng::with_seed(
                name.bytes().fold(0, |seed, byte| seed.rotate_left(5) ^ u64::from(byte)),
            );
            let limit = if D == 1 { 2.0 } else { (3.0 / shape[D - 1] as f32).sqrt() };
            let values = (0..shape.iter().product()).map(|_| limit * (2.0 * rng.f32() - 1.0)).collect();
            return Ok(Tensor::from_data(TensorData::new(values, shape), device));
        };
        let file = SafeTensors::deserialize(file)?;
        let tensor = file.tensor(name)?;
        ensure!(tensor.shape() == shape, "{name} has shape {:?}, not {shape:?}", tensor.shape());
        let dtype = match tensor.dtype() {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            other => bail!("{name} has type {other}"),
        };
        Ok(Tensor::from_data(TensorData::from_bytes_vec(tensor.data().to_vec(), shape, dtype), device))
    }
}
