//! Paged caches. Every call sees one as `[pages, page_size, kv_heads, row]`.

use crate::error::{require, require_at_most};
use crate::{
    CacheLayout, Config, DType, GROUP_VALUES, GROUPED_LATENT, MAX_LENGTH, Mistake, Operands, Result, Tensor,
};

/// The order of a page's axes in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageOrder {
    /// NHD: tokens, then heads.
    TokenMajor,
    /// HND: heads, then tokens. The shuffled layout needs this.
    HeadMajor,
}

/// One layer's keys and values. Each field is as in [`Operands`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cache<B> {
    /// The keys.
    pub k: Tensor<B>,
    /// The values, unless they are in the keys.
    pub v: Option<Tensor<B>>,
    /// The end of each key, if MLA's RoPE keys are apart.
    pub k_rope: Option<Tensor<B>>,
    /// The scale of each fp8 key, if it has its own.
    pub k_token_scales: Option<Tensor<B>>,
    /// The same for separate values.
    pub v_token_scales: Option<Tensor<B>>,
    /// How `k` arranges a page's tokens.
    pub layout: CacheLayout,
}

impl<B> Cache<B> {
    /// Separate keys and values.
    pub fn new(k: Tensor<B>, v: Tensor<B>) -> Self {
        Self { v: Some(v), ..Self::latent(k) }
    }

    /// An MLA cache, whose values are in its keys.
    pub fn latent(k: Tensor<B>) -> Self {
        Self {
            k,
            v: None,
            k_rope: None,
            k_token_scales: None,
            v_token_scales: None,
            layout: CacheLayout::Plain,
        }
    }

    /// The views of an indexer's cache as DeepGEMM and vLLM have it. `pool` is `[pages, page_size, 1, size + 4]` in e4m3, yet each
    /// of its pages holds all its keys, and then an f32 scale for each.
    pub fn with_scales_in_pages(pool: Tensor<B>) -> Result<Self>
    where
        B: Clone,
    {
        pool.check("pool", &[DType::E4M3], &[None, None, Some(1), None], |_| usize::MAX)?;
        let (Tensor { shape, strides, offset, .. }, size) = (&pool, pool.shape[3].saturating_sub(4));
        let holds = (shape[1] < 2 || strides[1] == shape[3])
            && strides[3] == 1
            && (size | strides[0] | offset) % 4 == 0;
        let given = format_args!("shape {shape:?} and strides {strides:?} from {offset}");
        Mistake::Layout.unless(holds, "pool", given, "contiguous pages of whole words")?;
        let scales = Tensor::new(pool.buffer.clone(), DType::F32, &shape[..3])
            .with_strides([strides[0] / 4, 1, 1])
            .with_offset(offset.saturating_add(shape[1].saturating_mul(size)) / 4);
        let strides = [strides[0], size, size, 1];
        Ok(Self::latent(pool.within_rows(DType::E4M3, 0, size).with_strides(strides))
            .with_k_token_scales(scales))
    }

    /// A checked cache of the grouped layout as plain views. The scales have one more axis, for the groups.
    #[doc(hidden)]
    pub fn ungrouped(self) -> Self
    where
        B: Clone,
    {
        if self.layout != CacheLayout::Grouped {
            return self;
        }
        let (part, groups) = (
            |dtype, first, len| self.k.clone().within_rows(dtype, first, len),
            GROUPED_LATENT / GROUP_VALUES,
        );
        let rope = GROUPED_LATENT + 4 * groups;
        Self::latent(part(DType::E4M3, 0, GROUPED_LATENT))
            .with_k_token_scales(part(DType::F32, GROUPED_LATENT, groups))
            .with_k_rope(part(DType::BF16, rope, (self.k.shape[3] - rope) / 2))
    }

    /// Sets [`Self::k_rope`].
    pub fn with_k_rope(self, k_rope: Tensor<B>) -> Self {
        Self { k_rope: Some(k_rope), ..self }
    }

    /// Sets [`Self::k_token_scales`].
    pub fn with_k_token_scales(self, scales: Tensor<B>) -> Self {
        Self { k_token_scales: Some(scales), ..self }
    }

    /// Sets [`Self::v_token_scales`].
    pub fn with_v_token_scales(self, scales: Tensor<B>) -> Self {
        Self { v_token_scales: Some(scales), ..self }
    }

    /// Sets [`Self::layout`].
    pub fn with_layout(self, layout: CacheLayout) -> Self {
        Self { layout, ..self }
    }

    /// The same cache in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Cache<C> {
        self.map_tensors(|tensor| tensor.map(&buffer))
    }

    /// The same, where views change too.
    #[doc(hidden)]
    pub fn map_tensors<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Cache<C> {
        let k = moved(&self.k);
        let [v, k_rope, k_token_scales, v_token_scales] =
            [&self.v, &self.k_rope, &self.k_token_scales, &self.v_token_scales]
                .map(|tensor| tensor.as_ref().map(&moved));
        Cache { k, v, k_rope, k_token_scales, v_token_scales, layout: self.layout }
    }

    /// The same cache, borrowing its buffers.
    pub fn borrowed(&self) -> Cache<&B> {
        self.map(|buffer| buffer)
    }

    /// The operands of attention over this cache.
    pub fn operands<'a>(&'a self, q: Tensor<&'a B>, out: Tensor<&'a B>) -> Operands<&'a B> {
        let Cache { k, v, k_rope, k_token_scales, v_token_scales, .. } = self.borrowed();
        Operands { v, k_rope, k_token_scales, v_token_scales, ..Operands::latent(q, k, out) }
    }

    /// The copies that take page `from[i]` over page `to[i]`: one for each tensor, scales included.
    pub fn page_copies<'a>(&'a self, from: Tensor<&'a B>, to: Tensor<&'a B>) -> Vec<PageCopy<&'a B>> {
        let Cache { k, v, k_rope, k_token_scales, v_token_scales, .. } = self.borrowed();
        let scales = [k_token_scales, v_token_scales].map(|scales| {
            scales.map(|scales| {
                let last = scales.shape.len();
                scales.with_axis(last)
            })
        });
        let all = [Some(k), v, k_rope].into_iter().chain(scales).flatten();
        all.map(|pages| PageCopy::new(pages.clone(), pages, from.clone(), to.clone())).collect()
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
        let Config { page_size, kv_heads, head_size, value_size, rope_cache_type, .. } = *config;
        require_at_most("pages * page_size", pages.saturating_mul(page_size), i32::MAX as usize)?;
        let possible = order == PageOrder::HeadMajor || config.cache_layout != CacheLayout::Shuffled;
        require(possible, "order", "token-major", "head-major, as the layout is shuffled")?;
        let mut tensor = |dtype: DType, size: Option<usize>| -> Result<_> {
            let row = config.cache_layout.row_len(dtype, size.unwrap_or(1));
            let (page, rank) = (page_size * kv_heads * row, 3 + usize::from(size.is_some()));
            // Among other heads' scales, each of a head's would cost a GPU a read of 32 bytes.
            let (token, head) = if order == PageOrder::HeadMajor || size.is_none() {
                (row, page_size * row)
            } else {
                (kv_heads * row, row)
            };
            let buffer = allocate((pages * page * dtype.bytes()).next_multiple_of(4))?;
            Ok(Tensor::new(buffer, dtype, &[pages, page_size, kv_heads, row][..rank])
                .with_strides(&[page, token, head, 1][..rank]))
        };
        let k =
            tensor(config.cache_type, Some(if rope_cache_type.is_some() { value_size } else { head_size }))?;
        let v = (!config.values_in_keys)
            .then(|| tensor(config.stored_value_type(), Some(value_size)))
            .transpose()?;
        let k_rope = rope_cache_type.map(|dtype| tensor(dtype, Some(head_size - value_size))).transpose()?;
        let [k_scales, v_scales] =
            config.scaled_by_token().map(|is_scaled| is_scaled.then(|| tensor(DType::F32, None)).transpose());
        Ok(Self {
            k,
            v,
            k_rope,
            k_token_scales: k_scales?,
            v_token_scales: v_scales?,
            layout: config.cache_layout,
        })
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
