//! A Llama-style decoder, over the flat run of tokens that one step holds.

use anyhow::{Result, ensure};
use attn_candle::{
    Attention, Batch, Cache, Config, Ops, PageOrder, Pairing, Plan, Queries, Rope, Write, view,
};
use attn_serving::model::{Model, PAGE_SIZE, Recipe, Shape, Step, random_weights};
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder};

struct Layer {
    norms: [RmsNorm; 2],
    /// q, k, v and o.
    attention: [Linear; 4],
    /// gate, up and down.
    mlp: [Linear; 3],
    cache: Cache<Tensor>,
}

pub struct Llama {
    ops: Ops,
    attention: Attention,
    rope: Rope<Tensor>,
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
}

impl Llama {
    pub fn new(Recipe { shape, weights, pages }: &Recipe, device: &Device) -> Result<Self> {
        let dtype = device.bf16_default_to_f32();
        let file = weights.as_ref().map(|path| {
            anyhow::Ok(VarBuilder::from_buffered_safetensors(std::fs::read(path)?, dtype, device)?)
        });
        let file = file.transpose()?;
        let get = |name: &str, shape: &[usize]| match &file {
            Some(file) => file.get(shape, name),
            None => Tensor::from_vec(random_weights(name, shape), shape, device)?.to_dtype(dtype),
        };
        let Shape { hidden_size: width, intermediate_size: inner, num_attention_heads: heads, .. } = *shape;
        let norm = |name: &str| {
            get(&format!("model.{name}.weight"), &[width])
                .map(|weight| RmsNorm::new(weight, shape.rms_norm_eps.into()))
        };
        let table = |name| get(name, &[shape.vocab_size, width]);
        let embedding = table("model.embed_tokens.weight")?;
        let head = if shape.tie_word_embeddings { embedding.clone() } else { table("lm_head.weight")? };

        let (ops, size) = (Ops::new(device)?, shape.head_size());
        let config = Config::new(view(&embedding)?.dtype, heads, shape.num_key_value_heads, size);
        let config = config.with_page_size(PAGE_SIZE).with_causal(true);
        let layer = |n| {
            let linear = |name, shape: [usize; 2]| {
                get(&format!("model.layers.{n}.{name}_proj.weight"), &shape)
                    .map(|weight| Linear::new(weight, None))
            };
            let (square, kv, wide) = ([width, width], [config.kv_heads * size, width], [inner, width]);
            anyhow::Ok(Layer {
                norms: [
                    norm(&format!("layers.{n}.input_layernorm"))?,
                    norm(&format!("layers.{n}.post_attention_layernorm"))?,
                ],
                attention: [
                    linear("self_attn.q", square)?,
                    linear("self_attn.k", kv)?,
                    linear("self_attn.v", kv)?,
                    linear("self_attn.o", square)?,
                ],
                mlp: [
                    linear("mlp.gate", wide)?,
                    linear("mlp.up", wide)?,
                    linear("mlp.down", [width, inner])?,
                ],
                cache: ops.allocate_cache(&config, *pages, PageOrder::TokenMajor)?,
            })
        };
        let layers = (0..shape.num_hidden_layers).map(layer).collect::<Result<_>>()?;
        let angles = (0..pages * PAGE_SIZE).flat_map(|position| shape.angles(position));
        let angles = Tensor::from_iter(angles, device)?.reshape((pages * PAGE_SIZE, size / 2))?;
        Ok(Self {
            attention: Attention::new(&ops, config)?,
            ops,
            rope: Rope::new(view(&Tensor::cat(&[angles.cos()?, angles.sin()?], 1)?)?, Pairing::Halves),
            embedding: Embedding::new(embedding, width),
            layers,
            norm: norm("norm")?,
            head: Linear::new(head, None),
        })
    }

    fn layer(
        &self,
        layer: &Layer,
        x: Tensor,
        batch: &Batch<Tensor>,
        plan: &Plan,
    ) -> candle_core::Result<Tensor> {
        let Layer { norms, attention: [q, k, v, o], mlp: [gate, up, down], cache } = layer;
        let (normed, by_head) = (norms[0].forward(&x)?, (x.dim(0)?, (), self.attention.config().head_size));
        let project = |linear: &Linear| linear.forward(&normed)?.reshape(by_head);
        let (q, k, v) = (project(q)?, project(k)?, project(v)?);
        let (turned, out) = (view(&q.zeros_like()?)?, q.zeros_like()?);

        // The batch gives each token's slot and position.
        let write = Write::new(view(&k)?, view(&v)?, batch.clone(), cache.clone());
        self.ops.write(&write.with_queries(view(&q)?, turned.clone()).with_rope(self.rope.clone()))?;
        self.attention.run(plan, &cache.operands(turned.borrowed(), view(&out)?.borrowed()))?;

        let x = (x + o.forward(&out.flatten_from(1)?)?)?;
        let normed = norms[1].forward(&x)?;
        x + down.forward(&(gate.forward(&normed)?.silu()? * up.forward(&normed)?)?)?
    }
}

impl Model for Llama {
    fn forward(&mut self, step: &Step) -> Result<Vec<f32>> {
        let device = self.head.weight().device();
        let list = |values: &[u32]| Tensor::new(values, device);
        let queries = Queries::Ragged { indptr: view(&list(&step.starts())?)?, tokens: step.tokens.len() };
        let (table, table_shape) = step.table();
        let batch = Batch::paged(
            queries,
            view(&list(&table)?.reshape(&table_shape)?)?,
            view(&list(&step.key_lens)?)?,
        );
        let plan = self.attention.plan(&batch)?;

        let x = self.embedding.forward(&list(&step.tokens)?)?;
        let x = self.layers.iter().try_fold(x, |x, layer| self.layer(layer, x, &batch, &plan))?;
        let last = x.index_select(&Tensor::from_iter(step.ends.iter().map(|end| end - 1), device)?, 0)?;
        let logits =
            self.head.forward(&self.norm.forward(&last)?)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        let status = self.ops.take_status()?;
        ensure!(status.is_ok(), "the device reported {status}");
        Ok(logits)
    }
}
