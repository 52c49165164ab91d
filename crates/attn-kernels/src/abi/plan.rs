//! The argument list of the planning kernel.

use super::batch::{BatchScalars, BatchSlices};
use super::declare::{Builder, Words, buffers, reborrow, scalars};
use super::vector::Chunk;
use super::view::ViewLayout;
use super::window::Window;
use cubecl::prelude::*;

/// The threads in a block of the planning kernel.
pub const PLAN_THREADS: u32 = 256;
/// The most items that share a row tile's keys.
pub const MAX_SPLITS: u32 = 128;

buffers! {
    /// The buffers of the planning kernel.
    pub struct PlanBuffers for PlanSlices after batch: BatchSlices {
        spans: u32,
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
        batch: BatchScalars,
        has_spans: u32,
        spans: ViewLayout,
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
        /// The rows that share a list of keys, or 0 if there are none; and the tiles that a whole list fills.
        list_rows: u32,
        list_tiles: u32,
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

impl PlanScalars {
    /// Unless `is_general`, what a plain batch lacks is constant. That halves the kernel.
    pub(crate) fn declare_for(builder: &mut Builder, is_general: bool) -> PlanScalarsExpand {
        let mut all = Self::declare(builder);
        if !is_general {
            let PlanScalarsExpand { batch, has_spans, window, reach, list_rows, .. } = &mut all;
            for absent in [
                &mut batch.has_query_lens,
                &mut batch.has_first_slots,
                has_spans,
                list_rows,
                &mut window.chunk,
                &mut reach.chunk,
            ] {
                *absent = 0u32.into();
            }
            for stride in [&mut batch.key_stride, &mut window.stride, &mut reach.stride] {
                *stride = 1u32.into();
            }
        }
        all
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
