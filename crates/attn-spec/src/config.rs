use crate::error::{require, require_finite, require_positive};
use crate::layout::require_part_size;
use crate::tensor::require_type;
use crate::{CacheLayout, DType, MAX_LENGTH, Mistake, Result};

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

impl LseBase {
    /// The factor that takes a base-2 logarithm to this base.
    #[doc(hidden)]
    pub const fn per_log2(self) -> f32 {
        match self {
            Self::E => std::f32::consts::LN_2,
            Self::Two => 1.0,
        }
    }
}

/// What stays the same for a model from step to step.
///
/// ```
/// use attn_spec::{Config, DType};
///
/// // 32 query heads share 8 KV heads of 128, in an fp8 cache.
/// let llama = Config::new(DType::BF16, 32, 8, 128).with_cache_type(DType::E4M3).with_page_size(16).with_causal(true);
/// // MLA: a key is a latent of 512, which is also its value, and a rope part of 64.
/// let deepseek = Config::new(DType::BF16, 128, 1, 576).with_values_in_keys(512).with_scale(192f32.powf(-0.5));
/// assert!(llama.check().is_ok() && deepseek.check().is_ok());
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The type of the queries: bf16, f16, f32 or fp8.
    pub query_type: DType,
    /// The type of the keys and values: that of the queries or, unless that is f32, fp8 or NVFP4. fp8 queries also take
    /// bf16 and f16.
    pub cache_type: DType,
    /// How the cache arranges a page's tokens.
    pub cache_layout: CacheLayout,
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
    /// How many keys after its position a query sees. Causality hides them all.
    pub window_right: Option<usize>,
    /// `cap` in `score = cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The base of the log-sum-exp output.
    pub lse_base: LseBase,
    /// Whether a query's result has the same bits however its request is batched, chunked and paged.
    pub batch_invariant: bool,
    /// Whether both products may be in fp8, for which the weights are rounded to e4m3. That is faster where a chip can do
    /// it, at about 15 times the error. It takes e4m3 queries and caches, with heads that are multiples of 16.
    pub fp8_products: bool,
}

impl Config {
    /// Unmasked attention in `dtype`, scaled by `1 / sqrt(head_size)`, with pages of one token.
    pub fn new(dtype: DType, heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            query_type: dtype,
            cache_type: dtype,
            cache_layout: CacheLayout::Plain,
            heads,
            kv_heads,
            head_size,
            value_size: head_size,
            values_in_keys: false,
            page_size: 1,
            scale: (head_size as f64).sqrt().recip() as f32,
            causal: false,
            window_left: None,
            window_right: None,
            soft_cap: None,
            lse_base: LseBase::E,
            batch_invariant: false,
            fp8_products: false,
        }
    }

    /// Sets [`Self::cache_type`].
    pub fn with_cache_type(self, cache_type: DType) -> Self {
        Self { cache_type, ..self }
    }

    /// Sets [`Self::cache_layout`].
    pub fn with_cache_layout(self, cache_layout: CacheLayout) -> Self {
        Self { cache_layout, ..self }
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

    /// Sets [`Self::window_right`].
    pub fn with_window_right(self, keys: usize) -> Self {
        Self { window_right: Some(keys), ..self }
    }

    /// Sets [`Self::soft_cap`].
    pub fn with_soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Sets [`Self::lse_base`].
    pub fn with_lse_base(self, lse_base: LseBase) -> Self {
        Self { lse_base, ..self }
    }

    /// Sets [`Self::batch_invariant`].
    pub fn with_batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// Sets [`Self::fp8_products`].
    pub fn with_fp8_products(self, fp8_products: bool) -> Self {
        Self { fp8_products, ..self }
    }

    /// Whether keys and values are apart, and small enough for tensor cores to take in f32 and in fp8.
    #[doc(hidden)]
    pub fn has_narrow_heads(&self) -> bool {
        !self.values_in_keys && self.head_size.max(self.value_size) <= 256
    }

    /// Whether a plan for `other` serves this config too: they differ at most in [`Self::scale`], [`Self::soft_cap`]
    /// and [`Self::lse_base`].
    pub fn plans_like(&self, other: &Self) -> bool {
        let Self { scale, soft_cap, lse_base, .. } = *self;
        *self == Self { scale, soft_cap, lse_base, ..*other }
    }

    /// Refuses what no back end accepts.
    pub fn check(&self) -> Result<()> {
        let Self { query_type, cache_type, heads, kv_heads, head_size, value_size, page_size, .. } = *self;
        require_type("query_type", query_type, DType::QUERIES)?;
        require_type("cache_type", cache_type, DType::CACHES)?;
        let f32_alike = (query_type == DType::F32) == (cache_type == DType::F32);
        Mistake::Type.unless(
            f32_alike,
            "cache_type",
            cache_type,
            "f32 with f32 queries, and only with them",
        )?;
        let compatible = query_type == cache_type || query_type.is_fp8() || cache_type.bytes() == 1;
        let accepted = format_args!("{query_type}, like the queries, or fp8 or NVFP4");
        Mistake::Type.unless(compatible, "cache_type", cache_type, accepted)?;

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
        if self.cache_layout == CacheLayout::Shuffled {
            let accepted = "plain, as the values are not in the keys";
            require(self.values_in_keys, "cache_layout", "shuffled", accepted)?;
            require_part_size("value_size", value_size)?;
            require_part_size("head_size - value_size", head_size - value_size)?;
        }
        self.cache_layout.check("cache_layout", cache_type, page_size)?;
        if self.fp8_products {
            let is_e4m3 = [query_type, cache_type] == [DType::E4M3; 2];
            let given = format_args!("{query_type} queries and a cache of {cache_type}");
            Mistake::Type.unless(is_e4m3, "fp8_products", given, "e4m3 in both")?;
            let is_whole = head_size.is_multiple_of(16) && value_size.is_multiple_of(16);
            require(
                is_whole,
                "fp8_products",
                format_args!("heads of {head_size}/{value_size}"),
                "multiples of 16",
            )?;
        }
        require_finite("scale", self.scale)?;
        self.soft_cap.map_or(Ok(()), |cap| require_positive("soft_cap", cap))
    }
}
