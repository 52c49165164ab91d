//! One step of attention, and the work and memory that it stands for.

use attn_spec::{Config, DType};
use std::ops::Range;

/// The parts of a row of an MLA cache.
pub(super) const LATENT: usize = 512;
pub(super) const ROPE: usize = 64;

/// What a step adds to its scores, or hides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// A relative bias of this extent.
    RelativeBias(usize),
    /// A sink for each head.
    Sinks,
    /// ALiBi's usual slopes.
    Alibi,
    /// A bf16 bias for each head, query and key, which the requests share.
    Bias,
    /// A boolean mask that keeps each query to its own document of this many tokens.
    Documents(usize),
}

/// One call of attention.
#[derive(Clone, Debug)]
pub struct Step {
    /// The model.
    pub config: Config,
    /// Each request's (queries, keys).
    pub lens: Vec<(usize, usize)>,
    /// Whether keys lie in shuffled pages.
    pub paged: bool,
    /// Otherwise, whether they are packed.
    pub packed: bool,
    /// How many of each request's first pages are the same for all.
    pub shared_pages: usize,
    /// Any tensor beside the queries, keys and values.
    pub extra: Option<Extra>,
}

impl Step {
    pub(crate) fn paged(config: Config, lens: Vec<(usize, usize)>) -> Self {
        Self { config, lens, paged: true, packed: false, shared_pages: 0, extra: None }
    }

    /// Whole prompts, on contiguous keys.
    pub(super) fn dense(config: Config, requests: usize, len: usize) -> Self {
        Self { paged: false, ..Self::paged(config.with_page_size(1), vec![(len, len); requests]) }
    }

    pub(super) fn with(self, extra: Extra) -> Self {
        Self { extra: Some(extra), ..self }
    }

    pub(super) fn queries(&self) -> usize {
        self.lens.iter().map(|len| len.0).sum()
    }

    /// The keys that `position` sees.
    fn visible(&self, position: usize, kv_len: usize) -> Range<usize> {
        let in_chunk = self.config.chunk.map_or(position, |chunk| position % chunk);
        let first = position - self.config.window_left.unwrap_or(position).min(in_chunk);
        let end = if self.config.causal { position + 1 } else { kv_len };
        match self.extra {
            Some(Extra::Documents(len)) => {
                first.max(position / len * len)..end.min((position / len + 1) * len)
            }
            _ => first..end,
        }
    }

    pub(super) fn flops(&self) -> usize {
        let listed = self.config.sparsity.map_or(usize::MAX, |sparsity| sparsity.most_keys());
        let seen = |&(q, kv): &(usize, usize)| {
            (kv - q..kv).map(move |position| self.visible(position, kv).len().min(listed))
        };
        let pairs: usize = self.lens.iter().flat_map(seen).sum();
        2 * pairs * self.config.heads * (self.config.head_size + self.config.value_size)
    }

    /// The bytes of the keys and values that some query sees.
    pub(super) fn bytes(&self) -> usize {
        let listed = |q: usize| {
            self.config.sparsity.map_or(usize::MAX, |lists| q.div_ceil(lists.queries) * lists.most_keys())
        };
        let keys: usize =
            self.lens.iter().map(|(q, kv)| listed(*q).min(kv - self.visible(kv - q, *kv).start)).sum();
        (keys - (self.lens.len() - 1) * self.shared_pages * self.config.page_size) * key_bytes(&self.config)
    }

    /// The pages of each request that some query sees, but for shared ones.
    pub(super) fn own_pages(&self) -> impl Iterator<Item = Range<usize>> {
        let size = if self.paged { self.config.page_size } else { 1 };
        let first = move |q, kv| (self.visible(kv - q, kv).start / size).max(self.shared_pages);
        self.lens.iter().map(move |&(q, kv)| first(q, kv)..kv.div_ceil(size))
    }

    /// What its cache, its queries and its results take on the host.
    pub(super) fn host_bytes(&self) -> usize {
        let config = &self.config;
        let pages = self.shared_pages + self.own_pages().map(|pages| pages.len()).sum::<usize>();
        let slots = pages * if self.paged { config.page_size } else { 1 };
        // An output exists before the call, after it, and once checked.
        let query_bytes =
            config.heads * (config.head_size + 3 * config.value_size) * config.query_type.bytes();
        slots.saturating_mul(key_bytes(config)).saturating_add(self.queries() * query_bytes)
    }
}

/// What a cache holds for one token.
pub(super) fn key_bytes(config: &Config) -> usize {
    let width = config.head_size + if config.values_in_keys { 0 } else { config.value_size };
    let scales = config.scaled_by_token().into_iter().filter(|is_scaled| *is_scaled).count();
    config.kv_heads
        * (config.cache_layout.row_len(config.cache_type, width) * config.cache_type.bytes() + 4 * scales)
}

/// Causal bf16 attention, in pages of 16.
pub(super) fn heads(heads: usize, kv_heads: usize, size: usize) -> Config {
    Config::new(DType::BF16, heads, kv_heads, size).with_causal(true).with_page_size(16)
}

pub(super) fn mla(count: usize) -> Config {
    heads(count, 1, LATENT + ROPE).with_values_in_keys(LATENT).with_page_size(64)
}
