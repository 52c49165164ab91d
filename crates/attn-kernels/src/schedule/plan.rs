//! The planning kernel: it turns lengths that only the device knows into a list of work items.
//!
//! A request's keys are split in proportion to its share of the batch's work. Requests are taken
//! [`PLAN_THREADS`] at a time. Every block works out the same order, and writes its own share of the items.

use super::divide::{Share, Unit, worthwhile_splits};
use super::item::ITEM_CHUNKS;
use super::order::{Classes, Order, Placement};
use super::range::Window;
use super::request::{Offsets, Request};
use super::work::Work;
use crate::arch::{self, Arch};
use crate::signature::{Chunk, IndexList, buffers, reborrow, scalars};
use cubecl::prelude::*;

/// The threads in a block of the planning kernel.
pub const PLAN_THREADS: u32 = 256;

buffers! {
    /// The buffers of the planning kernel.
    pub struct PlanBuffers for PlanSlices {
        /// Where ragged requests' queries start.
        query_indptr: u32,
        /// See [`KeyKind`](crate::KeyKind).
        key_index: u32,
        /// See [`KeyKind`](crate::KeyKind).
        key_extra: u32,
        /// The position of each request's first query.
        causal_offsets: u32,
        /// The position of each request's first key.
        key_offsets: u32,
        /// Written: the number of items, in the room of one, then the items.
        items: Chunk,
        /// Zeroed: the queue's counter, then one for each item.
        counters: u32,
        /// The status words.
        status: Atomic<u32>,
    }
}

reborrow!(PlanSlicesExpand);

scalars! {
    /// The scalars of the planning kernel. Flags are 0 or 1.
    pub struct PlanScalars {
        /// Requests in the batch.
        requests: u32,
        /// Whether `query_indptr` is given.
        ragged: u32,
        /// The query tokens of the batch if it is ragged, otherwise of each request.
        tokens: u32,
        /// The layout of `query_indptr`.
        query_indptr: IndexList,
        /// A [`KeyKind`](crate::KeyKind).
        key_kind: u32,
        /// The largest sound entry of `key_index`.
        key_limit: u32,
        /// The layout of `key_index`.
        key_index: IndexList,
        /// Whether `key_extra` is given.
        has_key_extra: u32,
        /// The layout of `key_extra`.
        key_extra: IndexList,
        /// Rows in the page table.
        table_rows: u32,
        /// Entries from one row of the page table to the next.
        table_stride: u32,
        /// Tokens in a page.
        page_size: u32,
        /// How `causal_offsets` is given.
        causal_offsets: Offsets,
        /// How `key_offsets` is given.
        key_offsets: Offsets,
        /// What a query sees by its place.
        window: Window,
        /// What it may see, once a tree mask has moved it and its keys.
        reach: Window,
        /// KV heads.
        kv_heads: u32,
        /// Query heads to a KV head.
        group: u32,
        /// Rows in a tile.
        tile_rows: u32,
        /// Keys in a tile.
        tile_keys: u32,
        /// The tiles in a segment.
        segment_tiles: u32,
        /// Whether segments lie at fixed places.
        batch_invariant: u32,
        /// The blocks that run together.
        blocks: u32,
        /// The most rows that an item of this batch can have.
        item_rows: u32,
        /// The number of equal items that the batch's work is measured against. Splits add no more than this.
        target_items: u32,
        /// The most splits of one request.
        max_splits: u32,
        /// The time that merging one split takes, in key tiles.
        merge_cost: f32,
        /// The keys, summed over heads, that blocks running together should share so as to stay in cache.
        cached_keys: u32,
        /// The items that the workspace holds.
        item_capacity: u32,
        /// The rows of partial results that the workspace holds.
        partial_capacity: u32,
    }
}

/// Where nothing else is split, the units of a last wave that is at most half full share out the idle blocks.
#[derive(CubeType)]
struct Tail {
    /// The place of its first item, or the end of the list.
    first: u32,
    splits: u32,
}

#[cube]
impl Tail {
    fn new(
        order: &Order,
        classes: &Classes,
        count: u32,
        work: &Work,
        slices: &PlanSlices,
        scalars: &PlanScalars,
    ) -> Tail {
        let (end, left_over) = (order.at(count), classes.end % scalars.blocks);
        let first = classes.end - left_over;
        let is_last = end.request == scalars.requests + 2 * scalars.ragged && first >= classes.first;
        let is_whole = end.first_partial == 0 && scalars.batch_invariant == 0;
        let room = scalars
            .blocks
            .min(scalars.item_capacity - first)
            .min(scalars.partial_capacity / scalars.item_rows);
        let mut splits = 1u32;
        if is_last && is_whole && left_over > 0 && 2 * left_over <= room {
            let last = order.owner(classes.item_at(classes.end - 1), count);
            let shortest =
                Request::read(last.request, work.fall, slices, scalars).key_tiles(0u32, 1u32, scalars);
            splits = worthwhile_splits((room / left_over) as f32, shortest.count, scalars);
        }
        Tail { first: select(splits > 1, first, classes.end), splits }
    }

    /// Where the item at `place` would be if the tail were not split.
    fn unsplit(&self, place: u32) -> u32 {
        place.min(self.first) + (place.max(self.first) - self.first) / self.splits
    }

    /// `share`, unless `place` is in the tail.
    fn share(&self, place: u32, share: &Share, scalars: &PlanScalars) -> Share {
        let (inside, split) = (place >= self.first, (place - self.first) % self.splits);
        Share {
            split: select(inside, split, share.split),
            splits: select(inside, self.splits, share.splits),
            partials: select(inside, self.splits, share.partials),
            partial_row: select(inside, (place - self.first - split) * scalars.item_rows, share.partial_row),
            first_item: select(inside, place - split, share.first_item),
        }
    }
}

/// A request's items run over its units, then their splits.
#[cube]
fn locate(
    item: u32,
    placement: &Placement,
    request: &Request,
    order: &Order,
    scalars: &PlanScalars,
) -> (Unit, Share) {
    let (splits, partials) = order.splits_of(placement.request);
    let split = (item - placement.first_item) % splits;
    let unit = Unit::new((item - placement.first_item) / splits, request, scalars);
    let partial_row = placement.first_partial + partials * (unit.kv_head * request.rows + unit.first_row);
    (unit, Share { split, splits, partials, partial_row, first_item: item - split })
}

#[cube]
pub fn plan(slices: &mut PlanSlices, scalars: &PlanScalars, #[comptime] arch: Arch) {
    arch::allow_all_registers(arch);
    let work = Work::new(slices, scalars);
    let mut order = Order::new();
    let mut items = 0u32;
    let mut partials = 0u32;
    let all_requests = scalars.requests + 2 * scalars.ragged;
    for first in range_stepped(0u32, all_requests, PLAN_THREADS) {
        let count = (all_requests - first).min(PLAN_THREADS);
        let request = Request::read(first + UNIT_POS_X.min(count - 1), work.fall, slices, scalars);
        let start = Placement { request: first, first_item: items, first_partial: partials };
        order.arrange(&request, &start, count, &work, scalars);

        let classes = order.classes(count);
        let tail = Tail::new(&order, &classes, count, &work, slices, scalars);
        items = tail.first + (classes.end - tail.first) * tail.splits;
        partials = order.at(count).first_partial;
        for place in range_stepped(classes.first + ABSOLUTE_POS_X, items, CUBE_COUNT_X * PLAN_THREADS) {
            let number = classes.item_at(tail.unsplit(place));
            let placement = order.owner(number, count);
            let request = Request::read(placement.request, work.fall, slices, scalars);
            let (unit, share) = locate(number, &placement, &request, &order, scalars);
            let item = unit.item(&tail.share(place, &share, scalars), &request, scalars);
            item.write(&mut slices.items, (place as usize + 1) * ITEM_CHUNKS as usize);
            slices.counters[place as usize + 1] = 0;
        }
    }
    if ABSOLUTE_POS_X == 0 {
        slices.items[0] = Chunk::new(items);
        slices.counters[0] = 0;
    }
    arch::report_cut_loops(&slices.status, arch);
    arch::flush_writes(arch);
}
