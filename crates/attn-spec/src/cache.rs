//! Paged caches. Every call sees one as `[pages, page_size, kv_heads, row]`.

use crate::error::{require, require_at_most};
use crate::{Append, CacheLayout, Config, DType, Error, MAX_LENGTH, Operands, Result, Tensor};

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
    /// The write of new keys and values at their `slots`. An MLA cache takes an [`MlaWrite`](crate::MlaWrite) instead.
    pub fn append<'a>(
        &'a self,
        k: Tensor<&'a B>,
        v: Tensor<&'a B>,
        slots: Tensor<&'a B>,
    ) -> Result<Append<&'a B>> {
        let is_mla = || {
            Error::invalid("cache", "an MLA cache", "one with separate values, or a call of write_mla_cache")
        };
        Ok(Append::new(k, v, slots, self.k.borrowed(), self.v.as_ref().ok_or_else(is_mla)?.borrowed()))
    }

    /// The operands of attention over this cache.
    pub fn operands<'a>(&'a self, q: Tensor<&'a B>, out: Tensor<&'a B>) -> Operands<&'a B> {
        Operands { v: self.v.as_ref().map(Tensor::borrowed), ..Operands::latent(q, self.k.borrowed(), out) }
    }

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
