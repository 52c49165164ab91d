use crate::error::{require, require_at_most, require_factor, require_finite};
use crate::{Batch, Config, DType, Keys, Mistake, Named, Queries, Result, Scale, Tensor};

/// The most tensors of a custom score function.
pub const MAX_EXTRAS: usize = 4;

/// The tensors of one layer.
///
/// `tokens` below is one axis, or the two axes `requests, len` when queries are uniform. Axes may lie in
/// memory in any order: give the strides.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Operands<B> {
    /// `[tokens, heads, head_size]`, less the last elements if those are in `q_rope`.
    pub q: Tensor<B>,
    /// `[tokens, heads, size]`: the end of each query. What is left for `q` must be a multiple of 64.
    pub q_rope: Option<Tensor<B>>,
    /// `[pages, page_size, kv_heads, head_size]`; dense keys are one page a request.
    pub k: Tensor<B>,
    /// `[pages, page_size, kv_heads, value_size]`, unless the values are in the keys.
    pub v: Option<Tensor<B>>,
    /// Written: `[tokens, heads, value_size]`, bf16, f16 or f32.
    pub out: Tensor<B>,
    /// Written: `[tokens, heads]`, f32.
    pub lse: Option<Tensor<B>>,
    /// `[requests, heads, queries, key positions]`, bool: true shows a key. An axis of length 1 is broadcast.
    pub mask: Option<Tensor<B>>,
    /// `[tokens, words]`, i32 or i64: bit `d` of a token's words, from the lowest, shows the key that lies `d` places
    /// after its request's first query. Keys before that query, and past the last bit, are left alone.
    ///
    /// A query's position, and that of its own key, is then the first query's plus the number of earlier queries
    /// that its words do not hide.
    pub tree_mask: Option<Tensor<B>>,
    /// Shaped like `mask`; bf16, f16 or f32: added to the scores.
    pub bias: Option<Tensor<B>>,
    /// `[tokens, heads, extent]`, bf16, f16 or f32: element `d` is added to the score of the key `d` before
    /// the query's position.
    pub relative_bias: Option<Tensor<B>>,
    /// `[heads]`, bf16, f16 or f32: a score loses its head's slope times its key's distance from the query.
    pub alibi_slopes: Option<Tensor<B>>,
    /// `[heads]`, bf16, f16 or f32: the score of one more key, whose value is zero.
    pub sinks: Option<Tensor<B>>,
    /// The tensors of a custom score function, of up to four axes each.
    pub extras: Vec<Tensor<B>>,
    /// The factor that dequantises queries.
    pub q_scale: Scale<B>,
    /// The factor that dequantises keys.
    pub k_scale: Scale<B>,
    /// The factor that dequantises values. If those are in the keys and it is not given, it is `k_scale`.
    pub v_scale: Scale<B>,
}

/// Writes what treats every optional tensor alike.
macro_rules! optional_tensors {
    ($($field:ident = $setter:ident),*) => {
        impl<B> Operands<B> {
            /// Separate keys and values.
            pub fn new(q: Tensor<B>, k: Tensor<B>, v: Tensor<B>, out: Tensor<B>) -> Self {
                Self { v: Some(v), ..Self::latent(q, k, out) }
            }

            /// One cache that holds both keys and values: see [`Config::with_values_in_keys`].
            pub fn latent(q: Tensor<B>, k: Tensor<B>, out: Tensor<B>) -> Self {
                let [q_scale, k_scale, v_scale] = [Scale::Host(1.0), Scale::Host(1.0), Scale::Unset];
                Self { q, k, v: None, out, $($field: None,)* extras: Vec::new(), q_scale, k_scale, v_scale }
            }

            $(
                #[doc = concat!("Sets [`Self::", stringify!($field), "`].")]
                pub fn $setter(self, $field: Tensor<B>) -> Self {
                    Self { $field: Some($field), ..self }
                }
            )*

            /// Every tensor but `out` and `lse`.
            #[doc(hidden)]
            pub fn inputs(&self) -> impl Iterator<Item = Named<'_, B>> {
                let optional = [
                    ("v", self.v.as_ref()),
                    ("q_scale", self.q_scale.device()),
                    ("k_scale", self.k_scale.device()),
                    ("v_scale", self.v_scale.device()),
                    $((stringify!($field), self.$field.as_ref()),)*
                ];
                let given = optional.into_iter().filter_map(|(name, tensor)| Some((name, tensor?)));
                let extras = self.extras.iter().map(|extra| ("extras", extra));
                [("q", &self.q), ("k", &self.k)].into_iter().chain(given.filter(|named| named.0 != "lse")).chain(extras)
            }

            /// The same operands in other buffers.
            pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Operands<C> {
                let moved = |tensor: &'a Tensor<B>| tensor.map(&buffer);
                Operands {
                    q: moved(&self.q),
                    k: moved(&self.k),
                    v: self.v.as_ref().map(moved),
                    out: moved(&self.out),
                    $($field: self.$field.as_ref().map(moved),)*
                    extras: self.extras.iter().map(moved).collect(),
                    q_scale: self.q_scale.map(&buffer),
                    k_scale: self.k_scale.map(&buffer),
                    v_scale: self.v_scale.map(&buffer),
                }
            }
        }
    };
}

optional_tensors! {
    q_rope = with_q_rope,
    lse = with_lse,
    mask = with_mask,
    tree_mask = with_tree_mask,
    bias = with_bias,
    relative_bias = with_relative_bias,
    alibi_slopes = with_alibi_slopes,
    sinks = with_sinks
}

impl<B> Operands<B> {
    /// Sets [`Self::extras`].
    pub fn with_extras(self, extras: impl Into<Vec<Tensor<B>>>) -> Self {
        Self { extras: extras.into(), ..self }
    }

    /// Sets the three dequantisation factors.
    pub fn with_scales(self, q: impl Into<Scale<B>>, k: impl Into<Scale<B>>, v: impl Into<Scale<B>>) -> Self {
        Self { q_scale: q.into(), k_scale: k.into(), v_scale: v.into(), ..self }
    }

    /// The factor on the values, whether it was given or follows the keys'.
    #[doc(hidden)]
    pub fn value_scale(&self) -> &Scale<B> {
        if self.v.is_none() && matches!(self.v_scale, Scale::Unset) { &self.k_scale } else { &self.v_scale }
    }

    /// As much of the factor on `dot(q, k)` as the host knows.
    #[doc(hidden)]
    pub fn known_scale(&self, config: &Config) -> f32 {
        let [q, k] = [&self.q_scale, &self.k_scale].map(|scale| f64::from(scale.host().unwrap_or(1.0)));
        (f64::from(config.scale) * q * k) as f32
    }

    /// Checks types and shapes against a checked config and batch. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        self.check_rows(config, batch, &bytes)?;
        self.check_cache(config, batch, &bytes)?;
        self.check_score_options(config, batch, &bytes)?;
        for (name, scale) in
            [("q_scale", &self.q_scale), ("k_scale", &self.k_scale), ("v_scale", &self.v_scale)]
        {
            scale.check(name, config.kv_heads, require_finite, &bytes)?;
        }
        require_factor("scale * q_scale * k_scale", self.known_scale(config))?;
        require_factor("v_scale", self.value_scale().host().unwrap_or(1.0))
    }

    /// The tensors that have a row for each query token.
    fn check_rows<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let check = |name, tensor: Option<&Tensor<B>>, types: &[DType], row: &[Option<usize>]| {
            let Some(tensor) = tensor else { return Ok(()) };
            let tokens = match batch.queries {
                Queries::Uniform { len } if tensor.shape.len() == row.len() + 2 => {
                    &[Some(batch.requests), Some(len)][..]
                }
                _ => &[Some(batch.tokens())],
            };
            tensor.check(name, types, &[tokens, row].concat(), &bytes)
        };
        let heads = Some(config.heads);
        check("q_rope", self.q_rope.as_ref(), &[config.query_type], &[heads, None])?;
        let mut q_size = config.head_size;
        if let Some(&rope) = self.q_rope.as_ref().and_then(|rope| rope.shape.last()) {
            q_size = q_size.saturating_sub(rope);
            let accepted = format_args!("some, leaving q a multiple of 64 out of {}", config.head_size);
            let holds = rope > 0 && q_size > 0 && q_size.is_multiple_of(64);
            Mistake::Shape.unless(holds, "q_rope", format_args!("{rope} elements a head"), accepted)?;
        }
        check("q", Some(&self.q), &[config.query_type], &[heads, Some(q_size)])?;
        check("out", Some(&self.out), DType::FLOATS, &[heads, Some(config.value_size)])?;
        check("lse", self.lse.as_ref(), &[DType::F32], &[heads])?;
        check("relative_bias", self.relative_bias.as_ref(), DType::FLOATS, &[heads, None])?;
        check("tree_mask", self.tree_mask.as_ref(), DType::INDICES, &[None])?;
        self.out.require_disjoint("out")?;
        self.lse.iter().try_for_each(|lse| lse.require_disjoint("lse"))
    }

    fn check_cache<C>(&self, config: &Config, batch: &Batch<C>, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let (pages, page_size) = match batch.keys {
            Keys::Dense { len } => (Some(batch.requests), len),
            _ => (None, config.page_size),
        };
        let dtype = config.cache_type;
        let shape = |pages, size| [pages, Some(page_size), Some(config.kv_heads), Some(dtype.row_len(size))];
        self.k.check("k", &[dtype], &shape(pages, config.head_size), &bytes)?;
        config.cache_layout.check_strides("k", &self.k)?;
        let Some(v) = &self.v else {
            return require(
                config.values_in_keys,
                "v",
                "none",
                "a tensor, as the values are not in the keys",
            );
        };
        require(!config.values_in_keys, "v", "a tensor", "none, as the values are in the keys")?;
        v.check("v", &[dtype], &shape(Some(self.k.shape[0]), config.value_size), &bytes)
    }

    fn check_score_options<C>(
        &self,
        config: &Config,
        batch: &Batch<C>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        for (name, tensor, types) in
            [("mask", &self.mask, &[DType::Bool][..]), ("bias", &self.bias, DType::FLOATS)]
        {
            let Some(tensor) = tensor else { continue };
            let queries = if let Queries::Uniform { len } = batch.queries { Some(len) } else { None };
            let leading =
                [tensor.one_or(0, batch.requests), tensor.one_or(1, config.heads), tensor.one_or(2, queries)];
            tensor.check(name, types, &[&leading[..], &[None]].concat(), &bytes)?;
            if let (Keys::Dense { len }, Some(offset)) = (&batch.keys, batch.key_offset.host()) {
                require_cover(name, tensor, queries.unwrap_or(1), len + offset as usize)?;
            }
        }
        for (name, tensor) in [("alibi_slopes", &self.alibi_slopes), ("sinks", &self.sinks)] {
            tensor
                .iter()
                .try_for_each(|tensor| tensor.check(name, DType::FLOATS, &[Some(config.heads)], &bytes))?;
        }
        require_at_most("extras", self.extras.len(), MAX_EXTRAS)?;
        let types = [DType::FLOATS, DType::INDICES, &[DType::Bool]].concat();
        self.extras.iter().enumerate().try_for_each(|(i, extra)| {
            extra.check(&format!("extras[{i}]"), &types, &[None; 4][..extra.shape.len().min(4)], &bytes)
        })
    }
}

/// Refuses a mask or bias that has no element for some of a request's queries and key positions.
pub(crate) fn require_cover<B>(name: &str, tensor: &Tensor<B>, queries: usize, keys: usize) -> Result<()> {
    let covers = |axis: usize, len| tensor.shape[axis] == 1 || tensor.shape[axis] >= len;
    let holds = queries == 0 || keys == 0 || (covers(2, queries) && covers(3, keys));
    let accepted = format_args!("room for {queries} queries and {keys} key positions");
    Mistake::Shape.unless(holds, name, format_args!("shape {:?}", tensor.shape), accepted)
}
