//! Writes of new tokens into a cache. Slot `n` is token `n % page_size` of page `n / page_size`.

use crate::error::{require, require_at_most, require_positive};
use crate::layout::require_part_size;
use crate::{CacheLayout, DType, MAX_LENGTH, Mistake, Place, Result, Scale, Tensor, require_apart};

const MAX_SIZE: usize = 1 << 12;

/// A write of new keys and values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Append<B> {
    /// `[tokens, kv_heads, head_size]`, bf16, f16 or f32.
    pub k: Tensor<B>,
    /// `[tokens, kv_heads, value_size]`, of the same type.
    pub v: Tensor<B>,
    /// `[tokens]`, i32 or i64. A token with a negative slot is skipped; no other slot may repeat.
    pub slots: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, head_size]`, bf16, f16 or fp8; or f32, if `k` is.
    pub k_cache: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, value_size]`, of the same type.
    pub v_cache: Tensor<B>,
    /// The factor that dequantises `k_cache`: keys are multiplied by its reciprocal.
    pub k_scale: Scale<B>,
    /// The same for values.
    pub v_scale: Scale<B>,
}

/// A write of new tokens into an MLA cache, where a row is a token's latent and then its rope part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MlaWrite<B> {
    /// `[tokens, kv_heads, size]`, bf16, f16 or f32; the size is a power of two from 32.
    pub latent: Tensor<B>,
    /// `[tokens, kv_heads, size]`, like `latent`.
    pub rope: Tensor<B>,
    /// `[tokens]`, i32 or i64. A token with a negative slot is skipped; no other slot may repeat.
    pub slots: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, row]`, bf16, f16, fp8 or NVFP4; or f32, if `latent` is.
    /// See [`DType::row_len`].
    pub cache: Tensor<B>,
    /// How the cache arranges a page's tokens.
    pub cache_layout: CacheLayout,
    /// The factor that dequantises the cache: inputs are multiplied by its reciprocal.
    pub scale: Scale<B>,
}

/// Checks the two parts of the new tokens and their slots, and gives the number of heads.
fn check_tokens<B>(
    parts: [(&str, &Tensor<B>); 2],
    slots: &Tensor<B>,
    bytes: impl Fn(&B) -> usize,
) -> Result<usize> {
    let [(first_name, first), (second_name, second)] = parts;
    first.check(first_name, DType::FLOATS, &[None; 3], &bytes)?;
    let (tokens, heads) = (first.shape[0], first.shape[1]);
    require_at_most("tokens * kv_heads", tokens.max(1).saturating_mul(heads.max(1)), MAX_LENGTH)?;
    second.check(second_name, &[first.dtype], &[Some(tokens), Some(heads), None], &bytes)?;
    slots.check("slots", DType::INDICES, &[Some(tokens)], &bytes)?;
    Ok(heads)
}

fn check_cache<B>(name: &str, cache: &Tensor<B>, input_type: DType) -> Result<()> {
    let widens = cache.dtype.bytes() > input_type.bytes();
    Mistake::Type.unless(
        !widens,
        name,
        "type f32",
        format_args!("none wider than the new tokens' {input_type}"),
    )?;
    let page_size = cache.shape[1];
    require(
        (1..=MAX_LENGTH).contains(&page_size),
        "page_size",
        page_size,
        format_args!("1 to {MAX_LENGTH}"),
    )?;
    cache.require_disjoint(name)
}

impl<B> Append<B> {
    /// An unscaled write.
    pub fn new(k: Tensor<B>, v: Tensor<B>, slots: Tensor<B>, k_cache: Tensor<B>, v_cache: Tensor<B>) -> Self {
        Self { k, v, slots, k_cache, v_cache, k_scale: 1.0.into(), v_scale: 1.0.into() }
    }

    /// Sets the two dequantisation factors.
    pub fn with_scales(self, k_scale: impl Into<Scale<B>>, v_scale: impl Into<Scale<B>>) -> Self {
        Self { k_scale: k_scale.into(), v_scale: v_scale.into(), ..self }
    }

    /// The same write in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Append<C> {
        let [k, v, slots, k_cache, v_cache] =
            [&self.k, &self.v, &self.slots, &self.k_cache, &self.v_cache].map(|tensor| tensor.map(&buffer));
        Append::new(k, v, slots, k_cache, v_cache)
            .with_scales(self.k_scale.map(&buffer), self.v_scale.map(&buffer))
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { k, v, k_cache, v_cache, .. } = self;
        let heads = check_tokens([("k", k), ("v", v)], &self.slots, &bytes)?;
        for (name, size) in [("head_size", k.shape[2]), ("value_size", v.shape[2])] {
            let holds = (8..=MAX_SIZE).contains(&size) && size.is_multiple_of(8);
            require(holds, name, size, format_args!("a multiple of 8, from 8 to {MAX_SIZE}"))?;
        }
        k_cache.check("k_cache", DType::QUERIES, &[None, None, Some(heads), Some(k.shape[2])], &bytes)?;
        let shape = [k_cache.shape[0], k_cache.shape[1], heads, v.shape[2]].map(Some);
        v_cache.check("v_cache", &[k_cache.dtype], &shape, &bytes)?;
        check_cache("k_cache", k_cache, k.dtype)?;
        check_cache("v_cache", v_cache, k.dtype)?;
        self.k_scale.check("k_scale", heads, require_positive, &bytes)?;
        self.v_scale.check("v_scale", heads, require_positive, &bytes)
    }

    /// Refuses caches that overlap each other or an input, unless no token is written.
    #[doc(hidden)]
    pub fn require_apart(&self, place: impl Fn(&B) -> Option<Place>) -> Result<()> {
        let caches = [("k_cache", &self.k_cache), ("v_cache", &self.v_cache)];
        let scales =
            [&self.k_scale, &self.v_scale].into_iter().filter_map(|scale| Some(("a scale", scale.device()?)));
        let inputs = [("k", &self.k), ("v", &self.v), ("slots", &self.slots)].into_iter().chain(scales);
        if self.k.is_empty() { Ok(()) } else { require_apart(&caches, inputs, place) }
    }
}

impl<B> MlaWrite<B> {
    /// An unscaled write in the plain layout.
    pub fn new(latent: Tensor<B>, rope: Tensor<B>, slots: Tensor<B>, cache: Tensor<B>) -> Self {
        Self { latent, rope, slots, cache, cache_layout: CacheLayout::Plain, scale: 1.0.into() }
    }

    /// Sets [`Self::cache_layout`].
    pub fn with_cache_layout(self, cache_layout: CacheLayout) -> Self {
        Self { cache_layout, ..self }
    }

    /// Sets [`Self::scale`].
    pub fn with_scale(self, scale: impl Into<Scale<B>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// The same write in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> MlaWrite<C> {
        let [latent, rope, slots, cache] =
            [&self.latent, &self.rope, &self.slots, &self.cache].map(|tensor| tensor.map(&buffer));
        MlaWrite {
            latent,
            rope,
            slots,
            cache,
            cache_layout: self.cache_layout,
            scale: self.scale.map(&buffer),
        }
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { latent, rope, cache, .. } = self;
        let heads = check_tokens([("latent", latent), ("rope", rope)], &self.slots, &bytes)?;
        require_part_size("latent size", latent.shape[2])?;
        require_part_size("rope size", rope.shape[2])?;
        let row = cache.dtype.row_len(latent.shape[2] + rope.shape[2]);
        cache.check("cache", DType::CACHES, &[None, None, Some(heads), Some(row)], &bytes)?;
        self.cache_layout.check("cache_layout", cache.dtype, cache.shape[1])?;
        self.cache_layout.check_strides("cache", cache)?;
        check_cache("cache", cache, latent.dtype)?;
        self.scale.check("scale", heads, require_positive, &bytes)
    }

    /// Refuses a cache that overlaps an input, unless no token is written.
    #[doc(hidden)]
    pub fn require_apart(&self, place: impl Fn(&B) -> Option<Place>) -> Result<()> {
        let scale = self.scale.device().map(|scale| ("scale", scale));
        let inputs =
            [("latent", &self.latent), ("rope", &self.rope), ("slots", &self.slots)].into_iter().chain(scale);
        if self.latent.is_empty() { Ok(()) } else { require_apart(&[("cache", &self.cache)], inputs, place) }
    }
}
