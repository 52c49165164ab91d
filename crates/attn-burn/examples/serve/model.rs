//! A Llama-style decoder, over the flat run of tokens that one step holds.

use crate::weights::Weights;
use anyhow::{Result, ensure};
use attn_burn::{Config, DType, PagedCache, Plan, Requests};
use burn::prelude::*;
use burn::tensor::activation::silu;

pub const PAGE_SIZE: usize = 16;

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
}

/// One step's tokens, and its requests.
#[derive(Default)]
pub struct Step {
    pub tokens: Vec<i32>,
    pub positions: Vec<i32>,
    pub slots: Vec<i32>,
    /// Where each request's tokens end.
    pub ends: Vec<i32>,
    pub key_lens: Vec<i32>,
    pub pages: Vec<Vec<i32>>,
}

struct Layer {
    norms: [Tensor<1>; 2],
    /// q, k, v and o.
    attention: [Tensor<2>; 4],
    /// gate, up and down.
    mlp: [Tensor<2>; 3],
    cache: PagedCache,
}

pub struct Model {
    pub shape: Shape,
    config: Config,
    embedding: Tensor<2>,
    layers: Vec<Layer>,
    norm: Tensor<1>,
    head: Tensor<2>,
}

fn linear(x: &Tensor<2>, weight: &Tensor<2>) -> Tensor<2> {
    x.clone().matmul(weight.clone().transpose())
}

fn rms_norm(x: &Tensor<2>, weight: &Tensor<1>, epsilon: f32) -> Tensor<2> {
    x.clone() / (x.clone().square().mean_dim(1) + epsilon).sqrt() * weight.clone().unsqueeze()
}

fn rotate(x: Tensor<3>, angles: &Tensor<3>) -> Tensor<3> {
    let (half, cos, sin) = (angles.dims()[2], angles.clone().cos(), angles.clone().sin());
    let (a, b) = (x.clone().narrow(2, 0, half), x.narrow(2, half, half));
    Tensor::cat(vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin], 2)
}

impl Layer {
    fn forward(
        &mut self,
        x: Tensor<2>,
        plan: &Plan,
        slots: &Tensor<1, Int>,
        angles: &Tensor<3>,
        epsilon: f32,
    ) -> Result<Tensor<2>> {
        let ([q, k, v, o], [gate, up, down]) = (&self.attention, &self.mlp);
        let ([tokens, _, half], normed) = (angles.dims(), rms_norm(&x, &self.norms[0], epsilon));
        let [q, k, v] =
            [q, k, v].map(|w| linear(&normed, w).reshape([tokens, w.dims()[0] / (2 * half), 2 * half]));

        self.cache.append(rotate(k, angles), v, slots.clone())?;
        let attended = self.cache.attend(plan, rotate(q, angles))?;

        let x = x + linear(&attended.flatten(1, 2), o);
        let normed = rms_norm(&x, &self.norms[1], epsilon);
        Ok(x + linear(&(silu(linear(&normed, gate)) * linear(&normed, up)), down))
    }
}

impl Model {
    pub fn new(shape: Shape, weights: &Weights, dtype: DType, pages: usize, device: &Device) -> Result<Self> {
        ensure!(shape.rope_scaling.is_none(), "this example has no rope scaling");
        let Shape { hidden_size: width, intermediate_size: inner, num_attention_heads: heads, .. } = shape;
        let config = Config::new(dtype, heads, shape.num_key_value_heads, width / heads.max(1));
        let config = config.with_page_size(PAGE_SIZE).with_causal(true);
        let kv_width = config.kv_heads * config.head_size;
        let layer = |n| {
            let vector =
                |name| weights.get(&format!("model.layers.{n}.{name}_layernorm.weight"), [width], device);
            let matrix =
                |name, shape| weights.get(&format!("model.layers.{n}.{name}_proj.weight"), shape, device);
            let (square, kv, wide) = ([width, width], [kv_width, width], [inner, width]);
            anyhow::Ok(Layer {
                norms: [vector("input")?, vector("post_attention")?],
                attention: [
                    matrix("self_attn.q", square)?,
                    matrix("self_attn.k", kv)?,
                    matrix("self_attn.v", kv)?,
                    matrix("self_attn.o", square)?,
                ],
                mlp: [
                    matrix("mlp.gate", wide)?,
                    matrix("mlp.up", wide)?,
                    matrix("mlp.down", [width, inner])?,
                ],
                cache: PagedCache::new(&config, pages, device)?,
            })
        };
        let layers = (0..shape.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let table = |name| weights.get(name, [shape.vocab_size, width], device);
        let (embedding, norm) =
            (table("model.embed_tokens.weight")?, weights.get("model.norm.weight", [width], device)?);
        let head = if shape.tie_word_embeddings { embedding.clone() } else { table("lm_head.weight")? };
        Ok(Self { shape, config, embedding, layers, norm, head })
    }

    /// The logits of each request's last token, one request after another.
    pub fn forward(&mut self, step: &Step) -> Result<Vec<f32>> {
        let (device, epsilon, size) = (self.norm.device(), self.shape.rms_norm_eps, self.config.head_size);
        let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, &device);

        let width = step.pages.iter().map(Vec::len).max().unwrap_or(0);
        let table = step
            .pages
            .iter()
            .flat_map(|pages| pages.iter().copied().chain(std::iter::repeat(-1)).take(width));
        let table = Tensor::from_data(TensorData::new(table.collect(), [step.pages.len(), width]), &device);
        let starts = ints(&[&[0], &step.ends[..]].concat());
        let requests = Requests::new(step.tokens.len(), starts, table, ints(&step.key_lens))?;
        let (plan, slots) = (requests.plan(&self.config)?, ints(&step.slots));

        let rates =
            Vec::from_iter((0..size / 2).map(|i| self.shape.rope_theta.powf(-2.0 * i as f32 / size as f32)));
        let angles =
            step.positions.iter().flat_map(|position| rates.iter().map(move |rate| *position as f32 * rate));
        let angles =
            Tensor::from_data(TensorData::new(angles.collect(), [step.tokens.len(), 1, size / 2]), &device);

        let mut x = self.embedding.clone().select(0, ints(&step.tokens));
        for layer in &mut self.layers {
            x = layer.forward(x, &plan, &slots, &angles, epsilon)?;
        }
        let last = rms_norm(&x.select(0, ints(&step.ends) - 1), &self.norm, epsilon);
        let logits = linear(&last, &self.head).try_into_data()?.iter().collect();
        let status = attn_burn::take_status(&device)?;
        ensure!(status.is_ok(), "the device reported {status}");
        Ok(logits)
    }
}
