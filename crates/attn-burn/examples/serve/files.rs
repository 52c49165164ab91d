//! A model's files, from a folder or the hub.

use crate::model::Shape;
use anyhow::{Context, Result, bail, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use safetensors::{Dtype, SafeTensors};
use std::path::{Path, PathBuf};
use std::{fs, io};
use ureq::tls::{RootCerts, TlsConfig};

/// Finds a file, downloading it into the user's cache folder the first time.
pub fn fetch(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(name));
    }
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric);
    ensure!(
        model.split('/').count() == 2 && model.split('/').all(is_name),
        "{model} is no folder or hub name"
    );
    let folder =
        dirs::cache_dir().context("no cache folder: give --model a folder")?.join("attn-models").join(model);
    if !folder.join(name).exists() {
        let url = format!("https://huggingface.co/{model}/resolve/main/{name}");
        eprintln!("downloading {url}");
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let response = ureq::get(&url).config().tls_config(tls).build().call().context(url)?;
        fs::create_dir_all(&folder)?;
        let mut partial = tempfile::NamedTempFile::new_in(&folder)?;
        io::copy(&mut response.into_body().into_reader(), &mut partial)?;
        partial.persist(folder.join(name))?;
    }
    Ok(folder.join(name))
}

pub fn load(model: &str) -> Result<(Shape, Weights)> {
    let read = |name| {
        fetch(model, name).and_then(|path| fs::read(&path).with_context(|| path.display().to_string()))
    };
    Ok((
        serde_json::from_slice(&read("config.json")?).context("config.json")?,
        Weights::File(read("model.safetensors")?),
    ))
}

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
