use crate::error::{require, require_finite, require_positive};
use crate::{DType, MAX_LENGTH, Result};

const MAX_HEADS: usize = 1 << 16;
const MAX_HEAD_SIZE: usize = 576;
const MAX_VALUE_SIZE: usize = 512;

/// The base of the logarithm in the log-sum-exp output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LseBase {
    /// `ln(sum(exp(score)))`.
    #[default]
    E,
    /// `log2(sum(exp(score)))`.
    Two,
}

/// What stays the same for a model from step to step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The type of the queries: bf16, f16 or fp8.
    pub query_type: DType,
    /// The type of the keys and values: that of the queries, or fp8.
    pub cache_type: DType,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a query or key: a multiple of 8, up to 576.
    pub head_size: usize,
    /// Elements in a value: a multiple of 8, up to 512.
    pub value_size: usize,
    /// Whether a value is the first `value_size` elements of its key, as in MLA.
    pub values_in_keys: bool,
    /// Tokens in a page of a paged cache.
    pub page_size: usize,
    /// The factor on `dot(q, k)`.
    pub scale: f32,
    /// Whether a query is blind to keys after its position.
    pub causal: bool,
    /// How many keys before its position a query sees.
    pub window_left: Option<usize>,
    /// `cap` in `score = cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The base of the log-sum-exp output.
    pub lse_base: LseBase,
}

impl Config {
    /// Unmasked attention in `dtype`, scaled by `1 / sqrt(head_size)`, with pages of one token.
    pub fn new(dtype: DType, heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            query_type: dtype,
            cache_type: dtype,
            heads,
            kv_heads,
            head_size,
            value_size: head_size,
            values_in_keys: false,
            page_size: 1,
            scale: (head_size as f64).sqrt().recip() as f32,
            causal: false,
            window_left: None,
            soft_cap: None,
            lse_base: LseBase::E,
        }
    }

    /// Sets [`Self::cache_type`].
    pub fn with_cache_type(self, cache_type: DType) -> Self {
        Self { cache_type, ..self }
    }

    /// Sets [`Self::value_size`].
    pub fn with_value_size(self, value_size: usize) -> Self {
        Self { value_size, ..self }
    }

    /// Takes each value from the first `value_size` elements of its key, which is then read once.
    pub fn with_values_in_keys(self, value_size: usize) -> Self {
        Self { value_size, values_in_keys: true, ..self }
    }

    /// Sets [`Self::page_size`].
    pub fn with_page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }

    /// Sets [`Self::scale`].
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sets [`Self::causal`].
    pub fn with_causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets [`Self::window_left`]. A model's window of `n` keys, the query's own included, is `n - 1`.
    pub fn with_window_left(self, keys: usize) -> Self {
        Self { window_left: Some(keys), ..self }
    }

    /// Sets [`Self::soft_cap`].
    pub fn with_soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Sets [`Self::lse_base`].
    pub fn with_lse_base(self, lse_base: LseBase) -> Self {
        Self { lse_base, ..self }
    }

    /// Refuses what no back end accepts.
    pub fn check(&self) -> Result<()> {
        let Self { query_type, cache_type, heads, kv_heads, head_size, value_size, page_size, .. } = *self;
        for (name, dtype) in [("query_type", query_type), ("cache_type", cache_type)] {
            require(
                dtype.is_fp8() || DType::HALVES.contains(&dtype),
                name,
                dtype,
                "bf16, f16, e4m3 or e5m2",
            )?;
        }
        let compatible = query_type == cache_type || query_type.is_fp8() || cache_type.is_fp8();
        require(
            compatible,
            "cache_type",
            cache_type,
            format_args!("{query_type}, like the queries, or fp8"),
        )?;

        for (name, count, limit) in [
            ("kv_heads", kv_heads, MAX_HEADS),
            ("heads", heads, MAX_HEADS),
            ("page_size", page_size, MAX_LENGTH),
        ] {
            require((1..=limit).contains(&count), name, count, format_args!("1 to {limit}"))?;
        }
        require(
            heads.is_multiple_of(kv_heads),
            "heads",
            heads,
            format_args!("a multiple of the {kv_heads} KV heads"),
        )?;

        let value_limit = if self.values_in_keys { head_size.min(MAX_VALUE_SIZE) } else { MAX_VALUE_SIZE };
        for (name, size, limit) in
            [("head_size", head_size, MAX_HEAD_SIZE), ("value_size", value_size, value_limit)]
        {
            let holds = (8..=limit).contains(&size) && size.is_multiple_of(8);
            require(holds, name, size, format_args!("a multiple of 8, from 8 to {limit}"))?;
        }
        require_finite("scale", self.scale)?;
        self.soft_cap.map_or(Ok(()), |cap| require_positive("soft_cap", cap))
    }
}
