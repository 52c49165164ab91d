use crate::error::{require, require_at_most, require_positive};
use crate::{DType, Error, MAX_LENGTH, Result, Tensor};
use serde::{Deserialize, Serialize};

const MAX_PART_SIZE: usize = 1 << 12;
const MAX_BLOCK_SIZE: usize = 1 << 16;

/// How an MLA cache encodes its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheFormat {
    /// bfloat16.
    BF16,
    /// fp8 e4m3, saturating.
    E4M3,
    /// Four-bit e2m1 codes with an e4m3 scale for every 16; shuffled layout only.
    Nvfp4,
}

impl CacheFormat {
    /// The element type of the cache tensor.
    pub const fn dtype(self) -> DType {
        match self {
            Self::BF16 => DType::BF16,
            Self::E4M3 => DType::E4M3,
            Self::Nvfp4 => DType::U8,
        }
    }

    /// The cache tensor's last axis, for tokens of `size` values.
    pub const fn row_len(self, size: usize) -> usize {
        match self {
            Self::BF16 | Self::E4M3 => size,
            Self::Nvfp4 => size / 16 * 9,
        }
    }
}

/// How an MLA cache arranges its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheLayout {
    /// `[slots, kv_heads, row]`: a token's latent, then its rope part.
    Plain,
    /// `[blocks, kv_heads, block_size, row]`, with a block's tokens interleaved in pieces of 16 bytes.
    Shuffled,
}

/// A write of new tokens into an MLA cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MlaWrite<B> {
    /// `[tokens, kv_heads, size]`, bf16 or f16; the size is a power of two from 32.
    pub latent: Tensor<B>,
    /// `[tokens, kv_heads, size]`, like `latent`.
    pub rope: Tensor<B>,
    /// `[tokens]`, i32 or i64. A token with a negative slot is skipped; no other slot may repeat.
    pub slots: Tensor<B>,
    /// Written; its shape is given by [`CacheLayout`] and [`CacheFormat::row_len`].
    pub cache: Tensor<B>,
    /// The encoding.
    pub format: CacheFormat,
    /// The arrangement.
    pub layout: CacheLayout,
    /// The factor that dequantises the cache: inputs are multiplied by its reciprocal.
    pub scale: f32,
}

impl<B> MlaWrite<B> {
    /// An unscaled write in the plain layout.
    pub fn new(
        latent: Tensor<B>,
        rope: Tensor<B>,
        slots: Tensor<B>,
        cache: Tensor<B>,
        format: CacheFormat,
    ) -> Self {
        Self { latent, rope, slots, cache, format, layout: CacheLayout::Plain, scale: 1.0 }
    }

    /// Sets [`Self::layout`].
    pub fn with_layout(self, layout: CacheLayout) -> Self {
        Self { layout, ..self }
    }

    /// Sets [`Self::scale`].
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same write in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> MlaWrite<C> {
        let [latent, rope, slots, cache] =
            [&self.latent, &self.rope, &self.slots, &self.cache].map(|tensor| tensor.map(&buffer));
        MlaWrite { latent, rope, slots, cache, format: self.format, layout: self.layout, scale: self.scale }
    }

    /// The tokens in a block of the cache: 1 in the plain layout.
    pub fn block_size(&self) -> usize {
        match self.layout {
            CacheLayout::Plain => 1,
            CacheLayout::Shuffled => self.cache.shape.get(2).copied().unwrap_or(0),
        }
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { latent, rope, slots, cache, .. } = self;
        latent.require_type("latent", DType::HALVES)?;
        latent.require_shape("latent", &[None; 3])?;
        let (tokens, heads) = (Some(latent.shape[0]), Some(latent.shape[1]));
        require_at_most("tokens * kv_heads", latent.shape[0].saturating_mul(latent.shape[1]), MAX_LENGTH)?;
        rope.require_type("rope", &[latent.dtype])?;
        rope.require_shape("rope", &[tokens, heads, None])?;
        for (name, size) in [("latent size", latent.shape[2]), ("rope size", rope.shape[2])] {
            let holds = size.is_power_of_two() && (32..=MAX_PART_SIZE).contains(&size);
            require(holds, name, size, format_args!("a power of two from 32 to {MAX_PART_SIZE}"))?;
        }
        slots.require_type("slots", DType::INDICES)?;
        slots.require_shape("slots", &[tokens])?;

        cache.require_type("cache", &[self.format.dtype()])?;
        let row = Some(self.format.row_len(latent.shape[2] + rope.shape[2]));
        match (self.layout, self.format) {
            (CacheLayout::Plain, CacheFormat::Nvfp4) => {
                return Err(Error::invalid("layout", "plain", "shuffled, the only layout of NVFP4"));
            }
            (CacheLayout::Plain, _) => cache.require_shape("cache", &[None, heads, row])?,
            (CacheLayout::Shuffled, format) => {
                cache.require_shape("cache", &[None, heads, None, row])?;
                let (size, unit) = (self.block_size(), if format == CacheFormat::Nvfp4 { 128 } else { 16 });
                let holds = (1..=MAX_BLOCK_SIZE).contains(&size) && size.is_multiple_of(unit);
                require(
                    holds,
                    "block size",
                    size,
                    format_args!("a multiple of {unit}, up to {MAX_BLOCK_SIZE}"),
                )?;
            }
        }
        for (name, tensor) in [("latent", latent), ("rope", rope), ("slots", slots), ("cache", cache)] {
            tensor.require_inside(name, bytes(&tensor.buffer))?;
        }
        cache.require_disjoint("cache")?;
        let slab = Tensor::new((), cache.dtype, &cache.shape[2..]).strides;
        let given = format_args!("strides {:?}", cache.strides);
        require(cache.strides[2..] == slab, "cache", given, format_args!("strides that end in {slab:?}"))?;
        require_positive("scale", self.scale)
    }
}
