//! The case that an attention kernel is compiled for, on whichever chip.

use super::coverage::STRETCH_TILES;
use super::format::Format;
use super::hook::Hook;
use super::rows::{Grain, RowsType};
use super::window::Window;
use attn_spec::{CacheLayout, Config, DType, MAX_EXTRAS};

/// How a paged cache is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Paging {
    /// Tokens in a page.
    pub page_size: u32,
    /// Whether page ids are i64.
    pub wide: bool,
    /// Whether there are any. Otherwise a request's pages are the cache's, in order.
    pub has_table: bool,
}

/// The blocks that lists of keys are about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lists {
    /// The queries that share a list.
    pub queries: u32,
    /// The keys that an entry stands for.
    pub keys: u32,
}

/// How products become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// Untouched: the softmax folds a positive scale into its exponent for free.
    Raw,
    /// Multiplied by the scale, as any other scale and anything that is added need.
    Scaled,
    /// The same, by way of `tanh`.
    Capped,
}

/// An optional tensor. Those that are given follow the kernel's other arguments as views, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Aux {
    /// `[kv_heads, requests]`.
    QueryScale,
    /// `[kv_heads, requests]`.
    KeyScale,
    /// `[kv_heads, requests]`.
    ValueScale,
    /// `[pages, page_size, kv_heads]`.
    KeyTokenScales,
    /// `[pages, page_size, kv_heads]`.
    ValueTokenScales,
    /// `[requests, lists, kv_heads, entries]`.
    KeyLists,
    /// `[requests, lists, kv_heads]`.
    KeyListLens,
    /// `[requests, count, 2, words]`.
    Spans,
    /// `[requests, heads, queries, keys]`.
    Mask,
    /// `[requests, tokens, 1, words]`.
    Tree,
    /// `[requests, heads, queries, keys]`.
    Bias,
    /// `[requests, tokens, heads, extent]`.
    RelativeBias,
    /// `[heads, 1, 1, distances]`.
    DistanceBias,
    /// `[heads, requests]`.
    Slopes,
    /// `[heads]`.
    Sinks,
}

impl Aux {
    /// How many there are.
    pub const COUNT: usize = Self::Sinks as usize + 1;
    /// Those that scale a score or add to it.
    const IN_SCORES: [Self; 6] =
        [Self::QueryScale, Self::KeyScale, Self::Bias, Self::RelativeBias, Self::DistanceBias, Self::Slopes];
}

/// What the attention kernel computes, as far as that is fixed when it is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// The type of the queries.
    pub query_type: DType,
    /// How keys are stored.
    pub cache: Format,
    /// How separate values are, or the part of each key that follows its value. Without either it is `cache`.
    pub second: Format,
    /// Whether that part is in a tensor, or a format, of its own.
    pub has_rope_cache: bool,
    /// The type of the output.
    pub out_type: DType,
    /// Query heads to a KV head.
    pub group: u32,
    /// Elements in a query or key, rounded up to whole eights.
    pub head_size: u32,
    /// How many of a query's last elements are in a tensor of their own.
    pub rope_size: u32,
    /// Elements in a value, likewise.
    pub value_size: u32,
    /// What rounding added to the two sizes.
    pub padding: [u32; 2],
    /// Whether values are read from the key tile.
    pub values_in_keys: bool,
    /// `None` if each request's keys lie in one page.
    pub paging: Option<Paging>,
    /// `None` if queries visit all keys.
    pub lists: Option<Lists>,
    /// Whether an item says where its keys start. Otherwise that is slot 0, and dense keys' page is their request's.
    pub is_offset: bool,
    /// Positions from one key to the next.
    pub key_stride: u32,
    /// The keys that one TMA copy moves, if the kernel takes tensor maps of K and V.
    pub tma_keys: Option<u32>,
    /// Whether there is a left window, or chunks.
    pub windowed: bool,
    /// The positions in a chunk. A division by any but a constant would hold up the threads that copy.
    pub chunk: Option<u32>,
    /// Whether the queries' or the keys' scale differs by request.
    pub scales_by_request: bool,
    /// Whether there is a window or a chunk, and it goes by the positions that a tree mask gives.
    pub tree_window: bool,
    /// How products become scores.
    pub scoring: Scoring,
    /// The type of each [`Aux`] that is given.
    pub aux: [Option<DType>; Aux::COUNT],
    /// The user's score function.
    pub custom: Option<Hook>,
    /// The types of its tensors, whose views come last.
    pub extras: [Option<DType>; MAX_EXTRAS],
    /// Whether segments lie at fixed places and fold one by one.
    pub batch_invariant: bool,
    /// Whether hidden tiles are skipped, as far as a survey has found them.
    pub skips_tiles: bool,
    /// Whether both products are in e4m3.
    pub fp8_products: bool,
    /// Whether they add up short runs of keys within a segment.
    pub has_bank: bool,
    /// Whether all of the workspace is bound as its items, to spare bindings.
    pub binds_workspace_whole: bool,
    /// Whether the log-sum-exp is written.
    pub lse: bool,
}

impl Problem {
    /// That of a checked config, with none of what the chip, the batch and the operands add.
    pub fn new(config: &Config) -> Self {
        let sizes = [config.head_size, config.value_size].map(|size| size as u32);
        let mut aux = [None; Aux::COUNT];
        [aux[Aux::KeyTokenScales as usize], aux[Aux::ValueTokenScales as usize]] =
            config.scaled_by_token().map(|is_scaled| is_scaled.then_some(DType::F32));
        let [mut cache, mut second] = config.cache_types().map(|dtype| match config.has_whole_eights() {
            true => Format::new(dtype),
            false => Format::new(dtype).in_eights(),
        });
        let is_grouped = config.cache_layout == CacheLayout::Grouped;
        if is_grouped {
            cache.has_group_scales = true;
            second.first_piece = config.cache_layout.row_len(cache.dtype, config.value_size) as u32 / 16;
        }
        Self {
            query_type: config.query_type,
            cache,
            second,
            has_rope_cache: config.rope_cache_type.is_some() || is_grouped,
            out_type: DType::BF16,
            group: (config.heads / config.kv_heads) as u32,
            head_size: sizes[0].next_multiple_of(8),
            rope_size: 0,
            value_size: sizes[1].next_multiple_of(8),
            padding: sizes.map(|size| size.next_multiple_of(8) - size),
            values_in_keys: config.values_in_keys,
            paging: None,
            lists: config
                .sparsity
                .map(|sparsity| Lists { queries: sparsity.queries as u32, keys: sparsity.keys as u32 }),
            is_offset: false,
            key_stride: 1,
            tma_keys: None,
            windowed: config.reach_left().is_some(),
            chunk: config.chunk.map(|size| size.min(Window::UNBOUNDED as usize) as u32),
            scales_by_request: false,
            tree_window: false,
            scoring: Scoring::Scaled,
            aux,
            custom: None,
            extras: Default::default(),
            batch_invariant: config.batch_invariant,
            skips_tiles: false,
            fp8_products: false,
            has_bank: false,
            binds_workspace_whole: false,
            lse: false,
        }
    }

    /// Whether it has this tensor.
    pub fn has(&self, aux: Aux) -> bool {
        self.aux[aux as usize].is_some()
    }

    /// Whether rows may start at any element, so that threads must piece them together. Their strides then count elements.
    pub fn is_loose(&self) -> bool {
        self.padding != [0, 0]
    }

    /// The numbers of a partial result that go together. All elements of one binding must be alike.
    pub fn partial_width(&self) -> usize {
        if self.binds_workspace_whole { 4 } else { 2 }
    }

    /// The type of the output.
    pub fn out(&self) -> RowsType {
        let grain = if self.is_loose() { Grain::Elements } else { Grain::Chunks };
        RowsType { dtype: self.out_type, grain, is_written: true }
    }

    /// The elements of a key that each of the two caches holds.
    pub fn stored_sizes(&self) -> [u32; 2] {
        match (self.has_rope_cache, self.values_in_keys) {
            (true, _) => [self.value_size, self.head_size - self.value_size],
            (_, true) => [self.head_size, 0],
            _ => [self.head_size, self.value_size],
        }
    }

    /// Whether each key, and each value, has a scale of its own.
    pub(crate) fn scaled_by_token(&self) -> [bool; 2] {
        [Aux::KeyTokenScales, if self.values_in_keys { Aux::KeyTokenScales } else { Aux::ValueTokenScales }]
            .map(|aux| self.has(aux))
    }

    /// Whether a bias that goes by distance may have hidden a key.
    pub(crate) fn has_distance_biases(&self) -> bool {
        self.has(Aux::RelativeBias) || self.has(Aux::DistanceBias)
    }

    /// Whether anything but the host's scale and the soft cap changes a score, which rules out [`Scoring::Raw`].
    pub fn changes_scores(&self) -> bool {
        self.custom.is_some() || Aux::IN_SCORES.into_iter().any(|aux| self.has(aux))
    }

    /// Whether anything depends on the positions that a tree mask gives.
    pub(crate) fn moves_drafts(&self) -> bool {
        let has_biases = self.has(Aux::Slopes) || self.has_distance_biases();
        self.has(Aux::Tree) && (self.tree_window || has_biases || self.custom.is_some())
    }

    /// Whether a survey could tell which tiles of `tile_keys` to skip. A batch-invariant segment must be one stretch.
    pub fn suits_survey(&self, tile_keys: u32) -> bool {
        let may_hide =
            self.has(Aux::Mask) || self.has(Aux::Bias) || self.custom.is_some_and(Hook::judges_tiles);
        may_hide
            && self.lists.is_none()
            && (self.segment_keys() / tile_keys <= STRETCH_TILES || !self.batch_invariant)
    }

    /// The tiles in a stretch, which is taken as a segment.
    pub fn stretch_tiles(&self, tile_keys: u32) -> u32 {
        (self.segment_keys() / tile_keys).min(STRETCH_TILES)
    }

    /// The cells that a thread of the attention kernel merges together. Wide rows give it many, and are seldom split often.
    pub fn merged_cells(&self) -> u32 {
        if self.value_size > 256 { 4 } else { 1 }
    }

    /// How queries are read: a piece of one fills a chunk of its tile.
    pub fn query_format(&self) -> Format {
        Format { piece_values: 16 / self.key_type().bytes() as u32, ..Format::new(self.query_type) }
    }

    /// The type in which queries and keys are multiplied. A 16-bit one holds every fp8 and NVFP4 value exactly.
    pub(crate) fn key_type(&self) -> DType {
        let serves = |dtype: &DType| dtype.bytes() > 1 || self.fp8_products;
        let rope = self.has_rope_cache.then_some(self.second.dtype);
        [self.query_type, self.cache.dtype].into_iter().chain(rope).find(serves).unwrap_or(DType::F16)
    }

    /// The same for probabilities and values. fp8 becomes f16 in a quarter of the instructions that bf16 takes.
    pub(crate) fn value_type(&self) -> DType {
        if self.values_in_keys || self.fp8_products || self.query_type == DType::F32 {
            self.key_type()
        } else if self.second.is_narrow() {
            DType::F16
        } else {
            self.second.dtype
        }
    }

    /// The type that values are stored in, or with scales for groups stand for.
    pub(crate) fn stored_value_type(&self) -> DType {
        if self.values_in_keys && !self.cache.has_group_scales { self.cache.dtype } else { self.second.dtype }
    }

    /// The most keys that are summed in one go. A key can cost a sum its last place, and all together should cost less
    /// than rounding the probabilities does. Batch-invariant segments are also the grain of splits, and so are short.
    pub fn segment_keys(&self) -> u32 {
        match self.value_type() {
            DType::BF16 if !self.batch_invariant => 32768,
            DType::E4M3 if self.has_bank => 32768,
            DType::F16 if !self.batch_invariant => 8192,
            _ => 2048,
        }
    }
}
