//! A Llama-style model, as a scheduler sees it.

use crate::hub;
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;

pub const PAGE_SIZE: usize = 16;

pub trait Model {
    /// The logits of each request's last token, one request after another.
    fn forward(&mut self, step: &Step) -> Result<Vec<f32>>;
}

/// What `config.json` says.
#[derive(Clone, serde::Deserialize)]
pub struct Shape {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub vocab_size: usize,
    pub rms_norm_eps: f32,
    pub rope_theta: f32,
    pub rope_scaling: Option<serde_json::Value>,
    pub tie_word_embeddings: bool,
    pub eos_token_id: u32,
}

impl Shape {
    pub const SMOLLM2: Self = Self {
        hidden_size: 576,
        intermediate_size: 1536,
        num_hidden_layers: 30,
        num_attention_heads: 9,
        num_key_value_heads: 3,
        vocab_size: 49152,
        rms_norm_eps: 1e-5,
        rope_theta: 1e5,
        rope_scaling: None,
        tie_word_embeddings: true,
        eos_token_id: 2,
    };

    pub fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads.max(1)
    }

    /// RoPE's angle for each pair of a head's elements.
    pub fn angles(&self, position: usize) -> impl Iterator<Item = f32> {
        let size = self.head_size();
        (0..size / 2)
            .map(move |pair| position as f32 * self.rope_theta.powf(-2.0 * pair as f32 / size as f32))
    }
}

/// What a model is built from.
pub struct Recipe {
    pub shape: Shape,
    /// A safetensors file. Without one the weights are [`random_weights`].
    pub weights: Option<PathBuf>,
    /// In each layer's cache.
    pub pages: usize,
}

impl Recipe {
    pub fn fetch(model: &str, pages: usize) -> Result<Self> {
        let shape: Shape =
            serde_json::from_slice(&hub::read(model, "config.json")?).context("config.json")?;
        ensure!(shape.rope_scaling.is_none(), "this example has no rope scaling");
        Ok(Self { shape, weights: Some(hub::fetch(model, "model.safetensors")?), pages })
    }
}

pub fn random_weights(name: &str, shape: &[usize]) -> Vec<f32> {
    let mut rng =
        fastrand::Rng::with_seed(name.bytes().fold(0, |seed, byte| seed.rotate_left(5) ^ u64::from(byte)));
    let limit = if let [_, width] = shape { (3.0 / *width as f32).sqrt() } else { 2.0 };
    (0..shape.iter().product()).map(|_| limit * (2.0 * rng.f32() - 1.0)).collect()
}

/// One step's tokens, and its requests.
#[derive(Default)]
pub struct Step {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// Where each request's tokens end.
    pub ends: Vec<u32>,
    pub key_lens: Vec<u32>,
    pub pages: Vec<Vec<u32>>,
}

impl Step {
    /// Where each request's tokens start, and where the last end.
    pub fn starts(&self) -> Vec<u32> {
        [&[0], &self.ends[..]].concat()
    }

    /// The page table and its shape. Attention reads no entry past a request's length.
    pub fn table(&self) -> (Vec<u32>, [usize; 2]) {
        let width = self.pages.iter().map(Vec::len).max().unwrap_or(0);
        let rows =
            self.pages.iter().flat_map(|pages| pages.iter().copied().chain(std::iter::repeat(0)).take(width));
        (rows.collect(), [self.pages.len(), width])
    }
}
