use crate::error::{require, require_finite, require_positive};
use crate::layout::{require_grouped_sizes, require_part_size};
use crate::tensor::require_type;
use crate::{CacheLayout, DType, MAX_LENGTH, Mistake, Result, Sparsity};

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
    /// The type of the keys, and unless they have their own, of the values: that of the queries or, unless that is f32, fp8 or NVFP4. fp8 queries also take
    /// bf16 and f16.
    pub cache_type: DType,
    /// The type of separate values, if it is not that of the keys: bf16, f16 or fp8.
    pub value_cache_type: Option<DType>,
    /// With values in the keys: the type of a second cache, which holds what follows each value.
    pub rope_cache_type: Option<DType>,
    /// Whether each fp8 cache of keys or values has a scale for each token and head.
    pub token_scales: bool,
    /// How the cache arranges a page's tokens.
    pub cache_layout: CacheLayout,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a query or key: up to 576. Both sizes are fastest as multiples of 8.
    pub head_size: usize,
    /// Elements in a value: up to 512.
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
    /// How many keys after its position a query sees. Causality hides them all, but for its spans.
    pub window_right: Option<usize>,
    /// The size of the chunks into which positions are cut, if a query sees only its own.
    pub chunk: Option<usize>,
    /// `cap` in `score = cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The base of the log-sum-exp output.
    pub lse_base: LseBase,
    /// Whether a query's result has the same bits however its request is batched, chunked and paged.
    pub batch_invariant: bool,
    /// Whether both products may be in fp8, for which the weights are rounded to e4m3. That is faster where a chip can do
    /// it, at about 15 times the error. It takes e4m3 queries and caches, with heads that are multiples of 16.
    pub fp8_products: bool,
    /// If queries visit only the keys in [`Operands::key_lists`](crate::Operands::key_lists): the shape of those.
    pub sparsity: Option<Sparsity>,
}

impl Config {
    /// Unmasked attention in `dtype`, scaled by `1 / sqrt(head_size)`, with pages of one token.
    pub fn new(dtype: DType, heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            query_type: dtype,
            cache_type: dtype,
            value_cache_type: None,
            rope_cache_type: None,
            token_scales: false,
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
            chunk: None,
            soft_cap: None,
            lse_base: LseBase::E,
            batch_invariant: false,
            fp8_products: false,
            sparsity: None,
        }
    }

    /// Sets [`Self::cache_type`].
    pub fn with_cache_type(self, cache_type: DType) -> Self {
        Self { cache_type, ..self }
    }

    /// Sets [`Self::value_cache_type`].
    pub fn with_value_cache_type(self, dtype: DType) -> Self {
        Self { value_cache_type: Some(dtype), ..self }
    }

    /// Keeps MLA's latents and RoPE keys in two tensors: see [`Self::rope_cache_type`].
    pub fn with_rope_cache_type(self, dtype: DType) -> Self {
        Self { rope_cache_type: Some(dtype), ..self }
    }

    /// Sets [`Self::token_scales`].
    pub fn with_token_scales(self, token_scales: bool) -> Self {
        Self { token_scales, ..self }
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

    /// Sets [`Self::chunk`].
    pub fn with_chunk(self, positions: usize) -> Self {
        Self { chunk: Some(positions), ..self }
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

    /// Gives each query token a list of so many keys, and has it visit only those.
    pub fn with_key_lists(self, entries: usize) -> Self {
        self.with_block_lists(entries, 1, 1)
    }

    /// The same for blocks: each so many `queries` share a list, whose entries stand for so many `keys` each.
    pub fn with_block_lists(self, entries: usize, queries: usize, keys: usize) -> Self {
        Self { sparsity: Some(Sparsity { entries, queries, keys }), ..self }
    }

    /// The (token, head) pairs of a KV head that share a list, if there are lists.
    #[doc(hidden)]
    pub fn list_rows(&self) -> Option<usize> {
        self.sparsity.map(|sparsity| sparsity.queries.saturating_mul(self.heads / self.kv_heads))
    }

    /// Whether keys and values are apart, and small enough for tensor cores to take in f32 and in fp8.
    #[doc(hidden)]
    pub fn has_narrow_heads(&self) -> bool {
        !self.values_in_keys && self.head_size.max(self.value_size) <= 256
    }

    /// The type of the keys, and of the second cache: the values, or the RoPE keys.
    #[doc(hidden)]
    pub fn cache_types(&self) -> [DType; 2] {
        [self.cache_type, self.rope_cache_type.unwrap_or(self.stored_value_type())]
    }

    /// The type that the values are stored in, or in the grouped layout stand for.
    #[doc(hidden)]
    pub fn stored_value_type(&self) -> DType {
        let is_grouped = self.cache_layout == CacheLayout::Grouped;
        self.value_cache_type.unwrap_or(if is_grouped { DType::BF16 } else { self.cache_type })
    }

    /// Whether a cache has fewer than 16 bits.
    #[doc(hidden)]
    pub fn has_narrow_cache(&self) -> bool {
        self.cache_types().iter().any(|dtype| dtype.bytes() == 1)
    }

    /// Whether the keys, and separate values, have a scale for each token.
    #[doc(hidden)]
    pub fn scaled_by_token(&self) -> [bool; 2] {
        [self.cache_type.is_fp8(), self.stored_value_type().is_fp8() && !self.values_in_keys]
            .map(|is_fp8| is_fp8 && self.token_scales)
    }

    /// Whether both sizes are multiples of 8.
    #[doc(hidden)]
    pub fn has_whole_eights(&self) -> bool {
        (self.head_size | self.value_size).is_multiple_of(8)
    }

    /// The most positions before its own that a query sees, if there is a limit.
    #[doc(hidden)]
    pub fn reach_left(&self) -> Option<usize> {
        self.window_left.into_iter().chain(self.chunk.map(|chunk| chunk.saturating_sub(1))).min()
    }

    /// Whether a window or a chunk hides keys by their positions.
    #[doc(hidden)]
    pub fn is_local(&self) -> bool {
        self.reach_left().or(self.window_right).is_some()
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
        let has_f32_queries = query_type == DType::F32;
        Mistake::Type.unless(
            has_f32_queries || cache_type != DType::F32,
            "cache_type",
            cache_type,
            "f32 only with f32 queries",
        )?;
        let compatible = query_type == cache_type || query_type.bytes() != 2 || cache_type.bytes() == 1;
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
            require((1..=limit).contains(&size), name, size, format_args!("1 to {limit}"))?;
        }
        self.check_second_cache()?;
        require(self.chunk != Some(0), "chunk", 0, "at least 1")?;
        let is_scalable = !self.token_scales || self.scaled_by_token().contains(&true);
        Mistake::Type.unless(is_scalable, "token_scales", format_args!("a cache of {cache_type}"), "fp8")?;
        if self.cache_layout == CacheLayout::Shuffled {
            let accepted = "plain, as the values are not in the keys";
            require(self.values_in_keys, "cache_layout", "shuffled", accepted)?;
            require_part_size("value_size", value_size)?;
            require_part_size("head_size - value_size", head_size - value_size)?;
        }
        if self.cache_layout == CacheLayout::Grouped {
            let is_mla = self.values_in_keys && !self.token_scales;
            require(
                is_mla,
                "cache_layout",
                "grouped",
                "another, unless values are in keys that have no token_scales",
            )?;
            require_grouped_sizes(
                ["value_size", "head_size - value_size"],
                [value_size, head_size - value_size],
            )?;
            let accepted = "bf16, f32 or fp8, as the grouped layout stands for bf16";
            Mistake::Type.unless(query_type != DType::F16, "query_type", query_type, accepted)?;
        }
        self.sparsity.map_or(Ok(()), Sparsity::check)?;
        self.cache_layout.check("cache_layout", cache_type, page_size)?;
        if self.fp8_products {
            let stored = self.cache_types().into_iter().find(|dtype| *dtype != DType::E4M3);
            let is_e4m3 = query_type == DType::E4M3 && stored.is_none();
            let given = format_args!("{query_type} queries and a cache of {}", stored.unwrap_or(cache_type));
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

    fn check_second_cache(&self) -> Result<()> {
        let Self { query_type, cache_type, head_size, value_size, values_in_keys, .. } = *self;
        let types: &[DType] = match cache_type {
            DType::F32 => &[DType::F32],
            _ => &[DType::BF16, DType::F16, DType::E4M3, DType::E5M2],
        };
        if let Some(dtype) = self.value_cache_type {
            require(!values_in_keys, "value_cache_type", dtype, "none, as the values are in the keys")?;
            require_type("value_cache_type", dtype, types)?;
        }
        let Some(dtype) = self.rope_cache_type else { return Ok(()) };
        let is_plain_mla = values_in_keys && self.cache_layout == CacheLayout::Plain;
        require(is_plain_mla, "rope_cache_type", dtype, "none, unless the values are in plain keys")?;
        require_type("rope_cache_type", dtype, types)?;
        // Both parts of a key go into one product.
        if let Some(other) = [query_type, cache_type].into_iter().find(|other| other.bytes() == 2) {
            let accepted = format_args!("{other}, like the rest of the product, or fp8");
            Mistake::Type.unless(dtype == other || dtype.is_fp8(), "rope_cache_type", dtype, accepted)?;
        }
        let accepted = format_args!("a multiple of 64 below {head_size}, as the RoPE keys are apart");
        require(value_size.is_multiple_of(64) && value_size < head_size, "value_size", value_size, accepted)
    }
}
