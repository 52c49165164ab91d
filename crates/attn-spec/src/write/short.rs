//! The two commonest writes, in short.

use super::Write;
use crate::{Cache, CacheLayout, Error, Result, Scale, Tensor};

/// A write of new keys and values. A [`Write`] can do more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Append<B> {
    /// `[tokens, kv_heads, head_size]`, bf16, f16, f32 or fp8.
    pub k: Tensor<B>,
    /// `[tokens, kv_heads, value_size]`, likewise.
    pub v: Tensor<B>,
    /// `[tokens]`: see [`Slots::Listed`](super::Slots::Listed).
    pub slots: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, head_size]`, bf16, f16 or fp8; or f32, if `k` is.
    pub k_cache: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, value_size]`, likewise.
    pub v_cache: Tensor<B>,
    /// The factor that dequantises `k_cache`: keys are multiplied by its reciprocal.
    pub k_scale: Scale<B>,
    /// The same for values.
    pub v_scale: Scale<B>,
    /// Written: `[pages, page_size, kv_heads]`, f32: a further scale for each row of an fp8 `k_cache`.
    pub k_token_scales: Option<Tensor<B>>,
    /// The same for values.
    pub v_token_scales: Option<Tensor<B>>,
}

/// A write of new tokens into an MLA cache, where a row is a token's latent and then its rope part. A [`Write`] can do more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MlaWrite<B> {
    /// `[tokens, kv_heads, size]`, bf16, f16, f32 or fp8. In the shuffled layout the size is a power of two from 32.
    pub latent: Tensor<B>,
    /// `[tokens, kv_heads, size]`, like `latent`.
    pub rope: Tensor<B>,
    /// `[tokens]`: see [`Slots::Listed`](super::Slots::Listed).
    pub slots: Tensor<B>,
    /// Written: `[pages, page_size, kv_heads, row]`, bf16, f16, fp8 or NVFP4; or f32, if `latent` is.
    /// See [`DType::row_len`](crate::DType::row_len).
    pub cache: Tensor<B>,
    /// How the cache arranges a page's tokens.
    pub cache_layout: CacheLayout,
    /// The factor that dequantises the cache: inputs are multiplied by its reciprocal.
    pub scale: Scale<B>,
}

impl<B> Cache<B> {
    /// The write of new keys and values at their `slots`. An MLA cache takes a [`Write`] or an [`MlaWrite`] instead.
    pub fn append<'a>(
        &'a self,
        k: Tensor<&'a B>,
        v: Tensor<&'a B>,
        slots: Tensor<&'a B>,
    ) -> Result<Append<&'a B>> {
        let is_mla = || {
            Error::invalid("cache", "an MLA cache", "one with separate values, or a call of write_mla_cache")
        };
        let Cache { k: k_cache, v: v_cache, k_token_scales, v_token_scales, .. } = self.borrowed();
        Ok(Append {
            k_token_scales,
            v_token_scales,
            ..Append::new(k, v, slots, k_cache, v_cache.ok_or_else(is_mla)?)
        })
    }
}

impl<B> Append<B> {
    /// An unscaled write.
    pub fn new(k: Tensor<B>, v: Tensor<B>, slots: Tensor<B>, k_cache: Tensor<B>, v_cache: Tensor<B>) -> Self {
        let (k_scale, v_scale) = (1.0.into(), 1.0.into());
        Self { k, v, slots, k_cache, v_cache, k_scale, v_scale, k_token_scales: None, v_token_scales: None }
    }

    /// Sets the two dequantisation factors.
    pub fn with_scales(self, k_scale: impl Into<Scale<B>>, v_scale: impl Into<Scale<B>>) -> Self {
        Self { k_scale: k_scale.into(), v_scale: v_scale.into(), ..self }
    }

    /// Also writes a scale for each token and head of both caches.
    pub fn with_token_scales(self, k_scales: Tensor<B>, v_scales: Tensor<B>) -> Self {
        Self { k_token_scales: Some(k_scales), v_token_scales: Some(v_scales), ..self }
    }

    /// The same write in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Append<C> {
        let [k, v, slots, k_cache, v_cache] =
            [&self.k, &self.v, &self.slots, &self.k_cache, &self.v_cache].map(|tensor| tensor.map(&buffer));
        let [k_token_scales, v_token_scales] = [&self.k_token_scales, &self.v_token_scales]
            .map(|scales| scales.as_ref().map(|scales| scales.map(&buffer)));
        let [k_scale, v_scale] = [&self.k_scale, &self.v_scale].map(|scale| scale.map(&buffer));
        Append { k, v, slots, k_cache, v_cache, k_scale, v_scale, k_token_scales, v_token_scales }
    }
}

impl<B> From<Append<B>> for Write<B> {
    fn from(write: Append<B>) -> Self {
        let Append { k, v, slots, k_cache, v_cache, k_scale, v_scale, k_token_scales, v_token_scales } =
            write;
        let cache = Cache { k_token_scales, v_token_scales, ..Cache::new(k_cache, v_cache) };
        Self { k_scale, v_scale, ..Self::new(k, v, slots, cache) }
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
}

impl<B> From<MlaWrite<B>> for Write<B> {
    fn from(MlaWrite { latent, rope, slots, cache, cache_layout, scale }: MlaWrite<B>) -> Self {
        Self {
            k_scale: scale,
            ..Self::new(latent, rope, slots, Cache::latent(cache).with_layout(cache_layout))
        }
    }
}
