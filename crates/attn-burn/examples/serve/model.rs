//! A Llama-style decoder, over the flat run of tokens that one step holds.

use crate::weights::Weights;
use anyhow::{Result, ensure};
use attn_burn::{Buffer, Config, DType, PagedCache, Pairing, Plan, Requests, Rope, view};
use attn_serving::model::{Model, PAGE_SIZE, Recipe, Shape, Step};
use burn::prelude::*;
use burn::tensor::activation::silu;

struct Layer {
    norms: [Tensor<1>; 2],
    /// q, k, v and o.
    attention: [Tensor<2>; 4],
    /// gate, up and down.
    mlp: [Tensor<2>; 3],
    cache: PagedCache,
}

pub struct Llama {
    shape: Shape,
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

impl Layer {
    fn forward(
        &mut self,
        x: Tensor<2>,
        requests: &Requests,
        plan: &Plan,
        rope: &Rope<Buffer>,
        shape: &Shape,
    ) -> Result<Tensor<2>> {
        let ([q, k, v, o], [gate, up, down]) = (&self.attention, &self.mlp);
        let ([tokens, _], size, epsilon) = (x.dims(), shape.head_size(), shape.rms_norm_eps);
        let normed = rms_norm(&x, &self.norms[0], epsilon);
        let qkv = [q, k, v].map(|w| linear(&normed, w).reshape([tokens, w.dims()[0] / size, size]));

        let q = self.cache.write_with_queries(qkv, requests, |write| write.with_rope(rope.clone()))?;
        let attended = self.cache.attend(plan, q)?;

        let x = x + linear(&attended.flatten(1, 2), o);
        let normed = rms_norm(&x, &self.norms[1], epsilon);
        Ok(x + linear(&(silu(linear(&normed, gate)) * linear(&normed, up)), down))
    }
}

impl Llama {
    pub fn new(recipe: &Recipe, dtype: DType, device: &Device) -> Result<Self> {
        let (shape, pages, weights) = (recipe.shape.clone(), recipe.pages, Weights::read(recipe)?);
        let Shape { hidden_size: width, intermediate_size: inner, num_attention_heads: heads, .. } = shape;
        let config = Config::new(dtype, heads, shape.num_key_value_heads, shape.head_size());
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
}

impl Model for Llama {
    fn forward(&mut self, step: &Step) -> Result<Vec<f32>> {
        let (device, epsilon, tokens) = (self.norm.device(), self.shape.rms_norm_eps, step.tokens.len());
        let ints = |values: &[u32]| Tensor::<1, Int>::from_data(values, &device);
        let (table, table_shape) = step.table();
        let requests = Requests::new(
            tokens,
            ints(&step.starts()),
            ints(&table).reshape(table_shape),
            ints(&step.key_lens),
        )?;
        let plan = requests.plan(&self.config)?;

        // A table of just this step's positions.
        let angles = step.positions.iter().flat_map(|position| self.shape.angles(*position)).collect();
        let angles =
            Tensor::<2>::from_data(TensorData::new(angles, [tokens, self.shape.head_size() / 2]), &device);
        let rope = Rope::new(view(Tensor::cat(vec![angles.clone().cos(), angles.sin()], 1)), Pairing::Halves)
            .with_positions(view(Tensor::<1, Int>::arange(0..tokens as i64, &device)));

        let mut x = self.embedding.clone().select(0, ints(&step.tokens));
        for layer in &mut self.layers {
            x = layer.forward(x, &requests, &plan, &rope, &self.shape)?;
        }
        let last = rms_norm(&x.select(0, ints(&step.ends) - 1), &self.norm, epsilon);
        let logits = linear(&last, &self.head).try_into_data()?.iter().collect();
        let status = attn_burn::take_status(&device)?;
        ensure!(status.is_ok(), "the device reported {status}");
        Ok(logits)
    }
}
