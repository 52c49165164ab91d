//! Paged caches. Every call sees one as `[pages, page_size, kv_heads, row]`.

use crate::error::{require, require_at_most};
use crate::{Config, DType, MAX_LENGTH, Result, Tensor};
use serde::{Deserialize, Serialize};

const MAX_PART_SIZE: usize = 1 << 12;
const MAX_SHUFFLED_PAGE: usize = 1 << 16;

/// How a cache arranges a page's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheLayout {
    /// Each token's row lies where the strides say.
    #[default]
    Plain,
    /// For MLA: one head's rows of a page are contiguous, and interleaved in pieces of 16 bytes.
    Shuffled,
}

impl CacheLayout {
    pub(crate) fn check(self, name: &str, dtype: DType, page_size: usize) -> Result<()> {
        if self == Self::Plain {
            return require(dtype != DType::Nvfp4, name, "plain", "shuffled, the only layout of NVFP4");
        }
        require(dtype != DType::F32, name, "shuffled", "plain, the only layout of f32")?;
        let unit = if dtype == DType::Nvfp4 { 128 } else { 16 };
        let holds = (1..=MAX_SHUFFLED_PAGE).contains(&page_size) && page_size.is_multiple_of(unit);
        require(
            holds,
            "page_size",
            page_size,
            format_args!("a multiple of {unit}, up to {MAX_SHUFFLED_PAGE}"),
        )
    }

    /// For a cache whose shape has been checked.
    pub(crate) fn check_strides<B>(self, name: &str, cache: &Tensor<B>) -> Result<()> {
        let Tensor { shape, strides, .. } = cache;
        let holds = self == Self::Plain || (strides[1], strides[3]) == (shape[3], 1);
        let accepted = format_args!("[_, {}, _, 1] in the shuffled layout", shape[3]);
        require(holds, name, format_args!("strides {strides:?}"), accepted)
    }
}

/// The latent or rope part of an MLA token.
pub(crate) fn require_part_size(name: &str, size: usize) -> Result<()> {
    let holds = size.is_power_of_two() && (32..=MAX_PART_SIZE).contains(&size);
    require(holds, name, size, format_args!("a power of two from 32 to {MAX_PART_SIZE}"))
}

/// The order of a page's axes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageOrder {
    /// NHD: tokens, then heads.
    TokenMajor,
    /// HND: heads, then tokens. The shuffled layout needs this.
    HeadMajor,
}

/// One layer's keys and values.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cache<B> {
    /// The keys.
    pub k: Tensor<B>,
    /// The values, unless they are in the keys.
    pub v: Option<Tensor<B>>,
}

impl<B> Cache<B> {
    /// A cache of `pages` with no padding, in the buffers that `allocate` gives for a number of bytes.
    #[doc(hidden)]
    pub fn allocate(
        config: &Config,
        pages: usize,
        order: PageOrder,
        mut allocate: impl FnMut(usize) -> Result<B>,
    ) -> Result<Self> {
        config.check()?;
        let Config { cache_type, page_size, kv_heads, .. } = *config;
        require_at_most("pages * page_size", pages.saturating_mul(page_size), i32::MAX as usize)?;
        let possible = order == PageOrder::HeadMajor || config.cache_layout == CacheLayout::Plain;
        require(possible, "order", "token-major", "head-major, as the layout is shuffled")?;
        let mut tensor = |size| {
            let row = cache_type.row_len(size);
            let page = page_size * kv_heads * row;
            let (token, head) =
                if order == PageOrder::HeadMajor { (row, page_size * row) } else { (kv_heads * row, row) };
            let buffer = allocate(pages * page * cache_type.bytes())?;
            Ok(Tensor::new(buffer, cache_type, [pages, page_size, kv_heads, row])
                .with_strides([page, token, head, 1]))
        };
        let k = tensor(config.head_size)?;
        Ok(Self { k, v: (!config.values_in_keys).then(|| tensor(config.value_size)).transpose()? })
    }
}

/// A copy of whole pages, within one cache or between two of the same type and layout.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PageCopy<B> {
    /// `[pages, page_size, kv_heads, row]`.
    pub source: Tensor<B>,
    /// Written: like `source`, with any number of pages.
    pub target: Tensor<B>,
    /// `[copies]`, i32 or i64: pages of `source`. A copy with a negative page on either side is skipped.
    pub from: Tensor<B>,
    /// `[copies]`: pages of `target`. None may repeat, or be one that the call also reads.
    pub to: Tensor<B>,
}

impl<B> PageCopy<B> {
    /// Copies page `from[i]` of `source` over page `to[i]` of `target`.
    pub fn new(source: Tensor<B>, target: Tensor<B>, from: Tensor<B>, to: Tensor<B>) -> Self {
        Self { source, target, from, to }
    }

    /// The same copy in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> PageCopy<C> {
        let [source, target, from, to] =
            [&self.source, &self.target, &self.from, &self.to].map(|tensor| tensor.map(&buffer));
        PageCopy { source, target, from, to }
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let Self { source, target, from, to } = self;
        source.check("source", DType::CACHES, &[None; 4], &bytes)?;
        let page = |axis: usize| Some(source.shape[axis]);
        target.check("target", &[source.dtype], &[None, page(1), page(2), page(3)], &bytes)?;
        target.require_disjoint("target")?;
        if source.dtype == DType::Nvfp4 {
            CacheLayout::Shuffled.check_strides("source", source)?;
            CacheLayout::Shuffled.check_strides("target", target)?;
        }
        from.check("from", DType::INDICES, &[None], &bytes)?;
        require_at_most("copies", from.len(), MAX_LENGTH)?;
        to.check("to", DType::INDICES, &[Some(from.len())], &bytes)
    }
}
