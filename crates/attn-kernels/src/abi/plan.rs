//! The argument list of the planning kernel.

use super::declare::{buffers, reborrow, scalars};
use super::index::IndexList;
use super::vector::Chunk;
use super::window::Window;
use cubecl::prelude::*;

/// The threads in a block of the planning kernel.
pub const PLAN_THREADS: u32 = 256;
/// The most items that share a row tile's keys.
pub const MAX_SPLITS: u32 = 128;

buffers! {
    /// The buffers of the planning kernel.
    pub struct PlanBuffers for PlanSlices {
        /// Where ragged requests' queries start.
        query_indptr: u32,
        /// See [`KeyKind`].
        key_index: u32,
        /// See [`KeyKind`].
        key_extra: u32,
        /// The position of each request's first query.
        causal_offsets: u32,
        /// The position of each request's first key.
        key_offsets: u32,
        /// Written: the number of items, in the room of one, then the items.
        items: Chunk,
        /// Zeroed: the queue's counter, then one for each item.
        counters: u32,
        status: Atomic<u32>,
    }
}

reborrow!(PlanSlicesExpand);

scalars! {
    /// The scalars of the planning kernel. Flags are 0 or 1.
    pub struct PlanScalars {
        requests: u32,
        /// Whether `query_indptr` is given.
        ragged: u32,
        /// The query tokens of the batch if it is ragged, otherwise of each request.
        tokens: u32,
        query_indptr: IndexList,
        /// A [`KeyKind`].
        key_kind: u32,
        /// The largest sound entry of `key_index`.
        key_limit: u32,
        key_index: IndexList,
        has_key_extra: u32,
        key_extra: IndexList,
        table_rows: u32,
        /// Entries from one row of the page table to the next.
        table_stride: u32,
        page_size: u32,
        causal_offsets: Offsets,
        key_offsets: Offsets,
        /// What a query sees by its place.
        window: Window,
        /// What it may see, once a tree mask has moved it and its keys.
        reach: Window,
        kv_heads: u32,
        /// Query heads to a KV head.
        group: u32,
        tile_rows: u32,
        tile_keys: u32,
        segment_tiles: u32,
        /// Whether segments lie at fixed places.
        batch_invariant: u32,
        /// The blocks that run together.
        blocks: u32,
        /// The most rows that an item of this batch can have.
        item_rows: u32,
        /// The most items that may be splits.
        split_capacity: u32,
        costs: Costs,
        /// The keys, summed over heads, that blocks running together should share so as to stay in cache.
        cached_keys: u32,
        /// The chunk after the items, if prefixes have been searched for, or else 0.
        records: u32,
        /// The items that the workspace holds.
        item_capacity: u32,
        /// The rows of partial results that the workspace holds.
        partial_capacity: u32,
    }
}

scalars! {
    /// Times, in units of what a block takes for a key tile when memory keeps up with it.
    pub struct Costs {
        /// A key tile and a split's result, when all blocks stream theirs from memory.
        streamed_tile: f32,
        streamed_split: f32,
        /// Starting and finishing an item.
        item: f32,
        /// What a split takes beyond that.
        split: f32,
        /// What each split adds to the merge.
        merge: f32,
        /// What a second launch's merge of many splits adds, if no idle half of the device lets it start early.
        late_merge: f32,
    }
}

/// The values of [`PlanScalars::key_kind`].
#[derive(Debug)]
pub struct KeyKind;

impl KeyKind {
    /// Every request has `key_limit` keys.
    pub const DENSE: u32 = 0;
    /// `key_index` holds lengths, and `key_extra` the table's rows.
    pub const TABLE: u32 = 1;
    /// `key_index` holds offsets, and `key_extra` the lengths of last pages.
    pub const CSR: u32 = 2;
}

/// The values of [`Offsets::kind`].
#[derive(Debug)]
pub struct OffsetKind;

impl OffsetKind {
    /// Not given.
    pub const NONE: u32 = 0;
    /// The same for every request.
    pub const HOST: u32 = 1;
    /// In a list.
    pub const DEVICE: u32 = 2;
}

scalars! {
    /// A position for each request.
    pub struct Offsets {
        /// An [`OffsetKind`].
        kind: u32,
        /// The position that the host gave, or 0.
        host: i32,
        list: IndexList,
    }
}
