//! A model's tensors, by name.

use anyhow::{Context, Result, bail, ensure};
use attn_serving::model::{Recipe, random_weights};
use burn::prelude::*;
use burn::tensor::DType;
use safetensors::{Dtype, SafeTensors};

pub enum Weights {
    File(Vec<u8>),
    Random,
}

impl Weights {
    pub fn read(recipe: &Recipe) -> Result<Self> {
        let Some(path) = &recipe.weights else { return Ok(Self::Random) };
        Ok(Self::File(std::fs::read(path).with_context(|| path.display().to_string())?))
    }

    pub fn get<const D: usize>(&self, name: &str, shape: [usize; D], device: &Device) -> Result<Tensor<D>> {
        let Self::File(file) = self else {
            return Ok(Tensor::from_data(TensorData::new(random_weights(name, &shape), shape), device));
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
