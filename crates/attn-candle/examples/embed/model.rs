//! A BERT-style encoder, over a flat run of tokens.

use attn_candle::{Attention, Batch, Config, Operands, Ops, Plan, view};
use candle_core::{DType, Module, Result, Tensor};
use candle_nn::{Embedding, LayerNorm, Linear, VarBuilder, embedding, layer_norm, linear};

/// What `config.json` says.
#[derive(serde::Deserialize)]
pub struct Shape {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f64,
}

struct Layer {
    /// q, k, v and o.
    attention: [Linear; 4],
    mlp: [Linear; 2],
    norms: [LayerNorm; 2],
}

pub struct Bert {
    attention: Attention,
    words: Embedding,
    positions: Embedding,
    /// That of the first kind of token, which all are.
    kind: Tensor,
    norm: LayerNorm,
    layers: Vec<Layer>,
}

impl Bert {
    pub fn new(shape: &Shape, weights: VarBuilder) -> Result<Self> {
        let Shape { hidden_size: width, intermediate_size: inner, num_attention_heads: heads, .. } = *shape;
        let norm = |weights: VarBuilder| layer_norm(width, shape.layer_norm_eps, weights.pp("LayerNorm"));
        let layer = |n| {
            let weights = weights.pp(format!("encoder.layer.{n}"));
            let square = |name| linear(width, width, weights.pp("attention").pp(name));
            Ok(Layer {
                attention: [
                    square("self.query")?,
                    square("self.key")?,
                    square("self.value")?,
                    square("output.dense")?,
                ],
                mlp: [
                    linear(width, inner, weights.pp("intermediate.dense"))?,
                    linear(inner, width, weights.pp("output.dense"))?,
                ],
                norms: [norm(weights.pp("attention.output"))?, norm(weights.pp("output"))?],
            })
        };
        let table = |name, rows| embedding(rows, width, weights.pp(format!("embeddings.{name}_embeddings")));
        let kind = table("token_type", shape.type_vocab_size)?.embeddings().get(0)?;
        let config = Config::new(view(&kind)?.dtype, heads, heads, width / heads.max(1));
        Ok(Self {
            attention: Attention::new(&Ops::new(weights.device())?, config)?,
            words: table("word", shape.vocab_size)?,
            positions: table("position", shape.max_position_embeddings)?,
            kind,
            norm: norm(weights.pp("embeddings"))?,
            layers: (0..shape.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        })
    }

    fn layer(&self, layer: &Layer, x: Tensor, plan: &Plan) -> Result<Tensor> {
        let Layer { attention: [q, k, v, o], mlp: [up, down], norms } = layer;
        let by_head = (x.dim(0)?, (), self.attention.config().head_size);
        let project = |linear: &Linear| view(&linear.forward(&x)?.reshape(by_head)?);
        let out = x.zeros_like()?;
        self.attention.run(
            plan,
            &Operands::new(project(q)?, project(k)?, project(v)?, view(&out.reshape(by_head)?)?),
        )?;

        let x = norms[0].forward(&(&x + o.forward(&out)?)?)?;
        norms[1].forward(&(&x + down.forward(&up.forward(&x)?.gelu_erf()?)?)?)
    }

    /// The mean of each sentence's states, scaled to length 1.
    pub fn embed(&self, sentences: &[&[u32]]) -> Result<Tensor> {
        let (device, tokens) = (self.kind.device(), sentences.concat());
        let mut starts = vec![0];
        starts.extend(sentences.iter().scan(0, |end, sentence| {
            *end += sentence.len() as u32;
            Some(*end)
        }));
        let plan =
            self.attention.plan(&Batch::packed(view(&Tensor::new(&starts[..], device)?)?, tokens.len()))?;

        let positions =
            Tensor::from_iter(sentences.iter().flat_map(|sentence| 0..sentence.len() as u32), device)?;
        let x = self.words.forward(&Tensor::new(tokens, device)?)? + self.positions.forward(&positions)?;
        let x = self.norm.forward(&x?.broadcast_add(&self.kind)?)?;
        let x =
            self.layers.iter().try_fold(x, |x, layer| self.layer(layer, x, &plan))?.to_dtype(DType::F32)?;

        let sum = |(start, sentence): (&u32, &&[u32])| x.narrow(0, *start as usize, sentence.len())?.sum(0);
        let sums = Tensor::stack(&starts.iter().zip(sentences).map(sum).collect::<Result<Vec<_>>>()?, 0)?;
        sums.broadcast_div(&sums.sqr()?.sum_keepdim(1)?.sqrt()?)
    }
}
