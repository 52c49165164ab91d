//! Everything about the attention kernel that is fixed when it is compiled.

use crate::arch::{Arch, Fragment};
use crate::schedule::MAILBOX_CHUNKS;
use crate::{Format, Hook};
use attn_spec::{DType, MAX_EXTRAS};
use serde::{Deserialize, Serialize};

/// 16-bit elements in a panel: tiles lie in shared memory as panels of 128 bytes a row.
pub const PANEL: u32 = 64;

/// How a block divides its work. Warps form a grid of `rows / warp_rows` by `column_warps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiles {
    /// (token, head) pairs in a work item.
    pub rows: u32,
    /// The rows that one warp holds.
    pub warp_rows: u32,
    /// The warps that divide the value columns of the same rows.
    pub column_warps: u32,
    /// Keys in a tile.
    pub keys: u32,
    /// Key tiles in shared memory, and as many value tiles.
    pub stages: u32,
    /// Query tiles in shared memory.
    pub query_stages: u32,
    /// Whether a tile's scores are computed alongside the previous tile's values, which takes more registers.
    /// Hopper only.
    pub overlapped: bool,
}

impl std::fmt::Display for Tiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped } = self;
        write!(
            f,
            "{rows} rows x {keys} keys, {} x {column_warps} warps, {stages} + {query_stages} stages{}",
            rows / (*warp_rows).max(1),
            if *overlapped { ", overlapped" } else { "" }
        )
    }
}

/// How a paged cache is addressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Paging {
    /// Tokens in a page.
    pub page_size: u32,
    /// Whether page ids are i64.
    pub wide: bool,
}

/// How products become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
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
pub enum Side {
    /// `[kv_heads]`.
    QueryScale,
    /// `[kv_heads]`.
    KeyScale,
    /// `[kv_heads]`.
    ValueScale,
    /// `[requests, heads, queries, keys]`.
    Mask,
    /// `[requests, tokens, 1, words]`.
    Tree,
    /// `[requests, heads, queries, keys]`.
    Bias,
    /// `[requests, tokens, heads, extent]`.
    RelativeBias,
    /// `[heads]`.
    Slopes,
    /// `[heads]`.
    Sinks,
}

impl Side {
    /// How many there are.
    pub const COUNT: usize = Self::Sinks as usize + 1;
}

/// The compile-time parameters of the attention kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Blueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The division of work.
    pub tiles: Tiles,
    /// The type of the queries.
    pub query_type: DType,
    /// How keys and values are stored.
    pub cache: Format,
    /// The type of the output.
    pub out_type: DType,
    /// Query heads to a KV head.
    pub group: u32,
    /// Elements in a query or key.
    pub head_size: u32,
    /// How many of a query's last elements are in a tensor of their own.
    pub rope_size: u32,
    /// Elements in a value.
    pub value_size: u32,
    /// Whether values are read from the key tile.
    pub values_in_keys: bool,
    /// `None` for dense keys.
    pub paging: Option<Paging>,
    /// The keys that one bulk copy moves, if the kernel takes tensor maps of K and V.
    pub bulk_keys: Option<u32>,
    /// Whether there is a left window.
    pub windowed: bool,
    /// Whether there is a window, and it goes by the positions that a tree mask gives.
    pub tree_window: bool,
    /// How products become scores.
    pub scoring: Scoring,
    /// The type of each [`Side`] that is given.
    pub sides: [Option<DType>; Side::COUNT],
    /// The user's score function.
    #[serde(skip)]
    pub custom: Option<Hook>,
    /// The types of its tensors, whose views come last.
    pub extras: [Option<DType>; MAX_EXTRAS],
    /// Whether segments lie at fixed places and fold one by one.
    pub batch_invariant: bool,
    /// Whether the log-sum-exp is written.
    pub lse: bool,
}

/// The stages of one operand in shared memory. Places and sizes count chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stages {
    pub arch: Arch,
    pub first: u32,
    pub count: u32,
    pub rows: u32,
    pub panels: u32,
    /// The chunks of a row that hold data; the rest are zero.
    pub filled: u32,
    /// The operand in global memory.
    pub stored: Format,
    /// Its type in shared memory: its own, or a 16-bit one, which holds every fp8 and NVFP4 value exactly.
    pub dtype: DType,
    /// See [`Blueprint::expands_late`].
    pub expands_late: bool,
    /// Whether fp8 rows land as the copy engine leaves them: 128 bytes in the first of the two panels that they fill.
    pub lands_packed: bool,
}

impl Stages {
    pub fn panel_size(self) -> u32 {
        self.rows * 8
    }

    pub fn size(self) -> u32 {
        self.panels * self.panel_size()
    }

    /// The panels that one box of the copy engine ends up filling.
    pub fn box_panels(self) -> u32 {
        self.stored.piece_chunks()
    }

    fn end(self) -> u32 {
        self.first + self.count * self.size()
    }
}

impl Blueprint {
    /// The threads in a block.
    pub fn threads(self) -> u32 {
        self.workers() + self.arch.producers() * (1 + self.expanders())
    }

    /// The shared memory that a block uses, in bytes.
    pub fn shared_bytes(self) -> u32 {
        16 * self.shared_chunks() + 4 * self.shared_words()
    }

    /// The blocks that a multiprocessor with `shared_memory` is sure to hold.
    pub fn resident_blocks(self, shared_memory: u32) -> u32 {
        // NVIDIA reserves 1 KiB a block.
        (shared_memory / (self.shared_bytes() + 1024))
            .min(self.arch.resident_threads() / self.threads())
            .max(1)
    }

    /// The bytes in which a block keeps its rows' state from one segment to the next.
    pub fn carry_bytes(self) -> usize {
        16 * (self.workers() * self.carry_chunks()) as usize
    }

    /// The most keys that are summed in one go. A key can cost a sum its last place, and all together should cost less
    /// than rounding the weights does. Batch-invariant segments are also the grain of splits, and so are short.
    pub(crate) fn segment_keys(self) -> u32 {
        match self.values().dtype {
            DType::BF16 if !self.batch_invariant => 32768,
            DType::F16 if !self.batch_invariant => 8192,
            _ => 2048,
        }
    }

    /// The key tiles in a segment.
    pub fn segment_tiles(self) -> u32 {
        self.segment_keys() / self.tiles.keys
    }

    /// Whether anything depends on the positions that a tree mask gives.
    pub(crate) fn moves_drafts(self) -> bool {
        let has_biases = self.has(Side::Slopes) || self.has(Side::RelativeBias);
        self.has(Side::Tree) && (self.tree_window || has_biases || self.custom.is_some())
    }

    /// Whether the copy engine can move this kind of cache. With fp8, a producer that both gathers and starts bulk
    /// copies needs registers that only a block with one consumer can spare.
    pub fn has_bulk_copies(self) -> bool {
        let dtype = self.cache.dtype;
        let fits = dtype.bytes() == 2 || (dtype.is_fp8() && self.has_spare_registers());
        self.arch == Arch::Hopper && self.cache == Format::new(dtype) && fits
    }

    /// A lane's sums twice, then one for each of its rows.
    pub(crate) fn carry_chunks(self) -> u32 {
        (self.fragment().registers(self.warp_columns()) / 2 + self.fragment().rows) as u32
    }

    pub(crate) fn has(self, side: Side) -> bool {
        self.sides[side as usize].is_some()
    }

    /// The place of a side among those that are given.
    pub(crate) fn view_of(self, side: Side) -> usize {
        self.sides[..side as usize].iter().flatten().count()
    }

    /// Whether a narrow cache's pieces are copied as they are, and expanded in place once they have landed.
    pub(crate) fn expands_late(self) -> bool {
        self.cache.is_narrow() && self.arch.copies_anywhere()
    }

    /// Whether the warpgroups that do not compute have registers to spare, as there is only one that does.
    pub(crate) fn has_spare_registers(self) -> bool {
        self.workers() == self.arch.producers()
    }

    /// The warpgroups that expand: where there is room, one for the keys and one for the values.
    pub(crate) fn expanders(self) -> u32 {
        u32::from(self.expands_late()) << u32::from(self.has_spare_registers() && !self.values_in_keys)
    }

    /// Whether one warpgroup computes the weights for another that has the same rows.
    pub(crate) fn shares_weights(self) -> bool {
        self.arch.producers() > 0 && !self.tiles.overlapped && self.tiles.column_warps == 2
    }

    /// Whether threads may have to copy keys. Past their end, dense keys lie outside the tensor, where the copy
    /// engine reads zeros.
    pub(crate) fn gathers(self) -> bool {
        self.bulk_keys.is_none() || self.paging.is_some() || self.windowed
    }

    pub(crate) fn fragment(self) -> Fragment {
        self.arch.fragment(self.tiles)
    }

    pub(crate) fn row_warps(self) -> u32 {
        self.tiles.rows / self.tiles.warp_rows
    }

    /// The threads that compute: the first of a block.
    pub(crate) fn workers(self) -> u32 {
        self.row_warps() * self.tiles.column_warps * self.fragment().lanes
    }

    /// The threads that copy tiles: the last of a block.
    pub(crate) fn loaders(self) -> u32 {
        if self.arch.producers() > 0 { self.arch.producers() } else { self.workers() }
    }

    /// The value columns that one warp accumulates, padding included.
    pub(crate) fn warp_columns(self) -> u32 {
        self.value_size.div_ceil(self.tiles.column_warps).next_multiple_of(self.arch.column_step())
    }

    /// The chunks that `elements` of any operand fill in shared memory.
    pub(crate) fn chunks(self, elements: u32) -> u32 {
        elements / self.chunk_elements()
    }

    /// The elements in a chunk of shared memory, and in a piece of a query.
    pub fn chunk_elements(self) -> u32 {
        if self.query_type == DType::F32 { 4 } else { 8 }
    }

    fn value_panels(self) -> u32 {
        self.chunks(self.warp_columns() * self.tiles.column_warps).div_ceil(8)
    }

    pub(crate) fn queries(self) -> Stages {
        Stages {
            arch: self.arch,
            first: 0,
            count: self.tiles.query_stages,
            rows: self.tiles.rows,
            panels: self.chunks(self.head_size).div_ceil(8),
            filled: self.chunks(self.head_size),
            stored: Format { piece_values: self.chunk_elements(), ..Format::new(self.query_type) },
            dtype: [self.query_type, self.cache.dtype]
                .into_iter()
                .find(|dtype| dtype.bytes() > 1)
                .unwrap_or(DType::F16),
            expands_late: false,
            lands_packed: false,
        }
    }

    pub(crate) fn keys(self) -> Stages {
        let queries = self.queries();
        Stages {
            first: queries.end(),
            count: self.tiles.stages,
            rows: self.tiles.keys,
            panels: queries.panels.max(if self.values_in_keys { self.value_panels() } else { 0 }),
            stored: self.cache,
            expands_late: self.expands_late(),
            lands_packed: self.expands_late() && self.bulk_keys.is_some(),
            ..queries
        }
    }

    pub(crate) fn values(self) -> Stages {
        let keys = self.keys();
        // fp8 becomes f16 in a quarter of the instructions that bf16 takes, and the weights can follow.
        let dtype = if self.cache.is_narrow() { DType::F16 } else { keys.dtype };
        let own = Stages {
            first: keys.end(),
            panels: self.value_panels(),
            filled: self.chunks(self.value_size),
            dtype,
            ..keys
        };
        if self.values_in_keys { keys } else { own }
    }

    /// Where shared weights pass from one warpgroup to the other.
    pub(crate) fn relay(self) -> u32 {
        self.values().end()
    }

    pub(crate) fn mailbox(self) -> u32 {
        // Each lane's weights, and one chunk for its softmax.
        let relayed = (self.fragment().registers(self.tiles.keys) as u32 / 8 + 1) * self.workers() / 2;
        self.relay() + if self.shares_weights() { relayed } else { 0 }
    }

    /// Where the chunks that belong to the `arch` start.
    pub(crate) fn arch_chunks(self) -> u32 {
        self.mailbox() + MAILBOX_CHUNKS
    }

    pub(crate) fn shared_chunks(self) -> u32 {
        self.arch_chunks() + self.arch.scratch_chunks(self)
    }

    /// One word for the merge, then the `arch`'s.
    pub(crate) fn shared_words(self) -> u32 {
        (1 + self.arch.scratch_words(self)).next_multiple_of(4)
    }
}
