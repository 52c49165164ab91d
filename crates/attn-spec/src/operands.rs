use crate::error::{require, require_finite};
use crate::{Batch, Config, DType, Keys, Queries, Result, Tensor};

/// The tensors of one layer.
///
/// `tokens` below is one axis, or the two axes `requests, len` when queries are uniform. Axes may lie in
/// memory in any order: give the strides.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operands<B> {
    /// `[tokens, heads, head_size]`.
    pub q: Tensor<B>,
    /// `[pages, page_size, kv_heads, head_size]`; dense keys are one page a request.
    pub k: Tensor<B>,
    /// `[pages, page_size, kv_heads, value_size]`, unless the values are in the keys.
    pub v: Option<Tensor<B>>,
    /// Written: `[tokens, heads, value_size]`, bf16 or f16.
    pub out: Tensor<B>,
    /// Written: `[tokens, heads]`, f32.
    pub lse: Option<Tensor<B>>,
    /// `[requests, heads, queries, keys]`, bool: true shows a key. The first two axes may have length 1.
    pub mask: Option<Tensor<B>>,
    /// `[tokens, heads, extent]`, bf16, f16 or f32: element `d` is added to the score of the key `d` before
    /// the query's position.
    pub relative_bias: Option<Tensor<B>>,
    /// The factor that dequantises queries.
    pub q_scale: f32,
    /// The factor that dequantises keys.
    pub k_scale: f32,
    /// The factor that dequantises values.
    pub v_scale: f32,
}

impl<B> Operands<B> {
    /// Separate keys and values.
    pub fn new(q: Tensor<B>, k: Tensor<B>, v: Tensor<B>, out: Tensor<B>) -> Self {
        Self { v: Some(v), ..Self::latent(q, k, out) }
    }

    /// One cache that holds both keys and values: see [`Config::with_values_in_keys`].
    pub fn latent(q: Tensor<B>, k: Tensor<B>, out: Tensor<B>) -> Self {
        let (v, lse, mask, relative_bias) = (None, None, None, None);
        Self { q, k, v, out, lse, mask, relative_bias, q_scale: 1.0, k_scale: 1.0, v_scale: 1.0 }
    }

    /// Sets [`Self::lse`].
    pub fn with_lse(self, lse: Tensor<B>) -> Self {
        Self { lse: Some(lse), ..self }
    }

    /// Sets [`Self::mask`].
    pub fn with_mask(self, mask: Tensor<B>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Sets [`Self::relative_bias`].
    pub fn with_relative_bias(self, bias: Tensor<B>) -> Self {
        Self { relative_bias: Some(bias), ..self }
    }

    /// Sets the three dequantisation factors.
    pub fn with_scales(self, q_scale: f32, k_scale: f32, v_scale: f32) -> Self {
        Self { q_scale, k_scale, v_scale, ..self }
    }

    /// The same operands in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Operands<C> {
        let moved = |tensor: &'a Tensor<B>| tensor.map(&buffer);
        Operands {
            q: moved(&self.q),
            k: moved(&self.k),
            v: self.v.as_ref().map(moved),
            out: moved(&self.out),
            lse: self.lse.as_ref().map(moved),
            mask: self.mask.as_ref().map(moved),
            relative_bias: self.relative_bias.as_ref().map(moved),
            q_scale: self.q_scale,
            k_scale: self.k_scale,
            v_scale: self.v_scale,
        }
    }

    /// Checks types and shapes against a checked config and batch. `bytes` gives a buffer's size.
    pub fn check<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let check = |name, tensor: &Tensor<B>, types: &[DType], shape: &[Option<usize>]| {
            tensor.require_type(name, types)?;
            tensor.require_shape(name, shape)?;
            tensor.require_inside(name, bytes(&tensor.buffer))
        };
        let check_rows = |name, tensor: &Tensor<B>, types: &[DType], row: &[Option<usize>]| {
            let tokens = match batch.queries {
                Queries::Uniform { len } if tensor.shape.len() == row.len() + 3 => {
                    &[Some(batch.requests), Some(len)][..]
                }
                _ => &[Some(batch.tokens())],
            };
            check(name, tensor, types, &[tokens, &[Some(config.heads)], row].concat())
        };
        check_rows("q", &self.q, &[config.query_type], &[Some(config.head_size)])?;

        let (pages, page_size) = match batch.keys {
            Keys::Dense { len } => (Some(batch.requests), len),
            _ => (None, config.page_size),
        };
        let cache = |pages, size| [pages, Some(page_size), Some(config.kv_heads), Some(size)];
        check("k", &self.k, &[config.cache_type], &cache(pages, config.head_size))?;
        match &self.v {
            Some(v) => {
                require(!config.values_in_keys, "v", "a tensor", "none, as the values are in the keys")?;
                check("v", v, &[config.cache_type], &cache(Some(self.k.shape[0]), config.value_size))?;
            }
            None => {
                require(config.values_in_keys, "v", "none", "a tensor, as the values are not in the keys")?
            }
        }

        check_rows("out", &self.out, DType::HALVES, &[Some(config.value_size)])?;
        self.out.require_disjoint("out")?;
        if let Some(lse) = &self.lse {
            check_rows("lse", lse, &[DType::F32], &[])?;
            lse.require_disjoint("lse")?;
        }
        if let Some(bias) = &self.relative_bias {
            check_rows("relative_bias", bias, &[DType::BF16, DType::F16, DType::F32], &[None])?;
        }
        if let Some(mask) = &self.mask {
            let or_broadcast = |axis, len| Some(if mask.shape.get(axis) == Some(&1) { 1 } else { len });
            let queries = if let Queries::Uniform { len } = batch.queries { Some(len) } else { None };
            let keys = if let Keys::Dense { len } = batch.keys { Some(len) } else { None };
            let shape = [or_broadcast(0, batch.requests), or_broadcast(1, config.heads), queries, keys];
            check("mask", mask, &[DType::Bool], &shape)?;
        }

        for (name, scale) in [("q_scale", self.q_scale), ("k_scale", self.k_scale), ("v_scale", self.v_scale)]
        {
            require_finite(name, scale)?;
        }
        require_finite("scale * q_scale * k_scale", config.scale * self.q_scale * self.k_scale)
    }
}
