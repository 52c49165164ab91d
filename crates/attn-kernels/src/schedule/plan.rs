//! The planning kernel: it turns lengths that only the device knows into a list of work items.
//!
//! A request's keys are split in proportion to its share of the batch's work. Requests are taken
//! [`PLAN_THREADS`] at a time and listed longest item first, so that short items fill the last gaps.
//! Every block works out the same order and writes its own share of the items.

use super::item::{ITEM_CHUNKS, Item};
use super::range::{Window, div_ceil};
use super::request::{Offsets, Request};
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
        /// The status word.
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
        /// What a position sees.
        window: Window,
        /// KV heads.
        kv_heads: u32,
        /// Query heads to a KV head.
        group: u32,
        /// Rows in a tile.
        tile_rows: u32,
        /// Keys in a tile.
        tile_keys: u32,
        /// For batch invariance, the tiles in a segment; otherwise 0.
        segment_tiles: u32,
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

/// The key tiles that the batch visits, as a float because they can pass 2^32.
#[cube]
fn total_work(slices: &PlanSlices, scalars: &PlanScalars) -> f32 {
    let mut shares = Shared::<[f32]>::new_slice(PLAN_THREADS as usize);
    let mut share = 0.0f32;
    for index in range_stepped(UNIT_POS_X, scalars.requests, PLAN_THREADS) {
        let request = Request::read(index, slices, scalars);
        share += (request.row_tiles(scalars) * scalars.kv_heads) as f32 * request.longest(scalars) as f32;
    }
    shares[UNIT_POS_X as usize] = share;
    sync_cube();
    let mut total = 0.0f32;
    for thread in 0..scalars.requests.min(PLAN_THREADS) {
        total += shares[thread as usize];
    }
    total.max(1.0)
}

/// (the items that share a row tile's keys, the partial results that they leave for each row).
#[cube]
fn count_splits(request: &Request, work: f32, scalars: &PlanScalars) -> (u32, u32) {
    let longest = request.longest(scalars);
    let fair = longest as f32 * scalars.target_items as f32 / work;
    // This minimises `longest / splits + splits * merge_cost`.
    let worthwhile = (longest as f32 / scalars.merge_cost).sqrt();
    let mut splits = (fair.min(worthwhile) as u32).min(longest).clamp(1, scalars.max_splits);
    let mut partials = splits;
    if scalars.segment_tiles > 0 {
        // Every segment leaves a result, and a request may take the share of the room that it has of the work.
        partials = div_ceil(longest, scalars.segment_tiles) + 1;
        let room =
            0.99 * scalars.partial_capacity as f32 * request.row_tiles(scalars) as f32 * longest as f32
                / work;
        splits = select(request.rows as f32 * partials as f32 <= room, splits.min(partials - 1).max(1), 1u32);
    }
    (splits, select(splits > 1, partials, 0u32))
}

/// A request, and where its items and partial results start.
#[derive(CubeType)]
struct Placement {
    request: u32,
    first_item: u32,
    first_partial: u32,
}

/// Within a request, items run over sections of KV heads, then row tiles from the last (under a causal
/// mask, the longest), then the section's heads, then splits.
#[cube]
fn make_item(
    index: u32,
    placement: &Placement,
    work: f32,
    slices: &PlanSlices,
    scalars: &PlanScalars,
) -> Item {
    let request = Request::read(placement.request, slices, scalars);
    let (splits, partials) = count_splits(&request, work, scalars);
    let split = (index - placement.first_item) % splits;
    let unit = (index - placement.first_item) / splits;

    let row_tiles = request.row_tiles(scalars).max(1);
    let section_heads = (scalars.cached_keys / request.kv_len.max(1)).clamp(1, scalars.kv_heads);
    let first_head = (unit / (section_heads * row_tiles) * section_heads).min(scalars.kv_heads - 1);
    let heads = section_heads.min(scalars.kv_heads - first_head);
    let in_section = unit - first_head * row_tiles;
    let kv_head = first_head + in_section % heads;
    let row_tile = row_tiles - 1 - in_section / heads;

    let first_row = row_tile * scalars.tile_rows;
    let rows = (request.rows - first_row).min(scalars.tile_rows);
    let range = request.key_tiles(row_tile, scalars);
    // Splits divide whole segments, or else whole tiles.
    let segmented = scalars.segment_tiles > 0;
    let grain = scalars.segment_tiles.max(1);
    let (first_grain, end_tile) = (range.first / grain, range.first + range.count);
    let grains = (div_ceil(end_tile, grain) - first_grain).max(splits);
    let (from, to) = (grains * split / splits, grains * (split + 1) / splits);
    let first_tile = ((first_grain + from) * grain).clamp(range.first, end_tile);
    // An item with no keys visits one tile that its rows cannot see, which spares the pipelines a special case.
    let all_tiles = (((first_grain + to) * grain).min(end_tile) - first_tile).max(1);
    let tiles = select(segmented, all_tiles.min(grain - first_tile % grain), all_tiles);

    let partial_row = placement.first_partial + partials * (kv_head * request.rows + first_row);
    // Only query ranges that overlap, which have been reported, can outgrow the workspace.
    let fits =
        partial_row <= scalars.partial_capacity && partials * rows <= scalars.partial_capacity - partial_row;
    Item {
        split: select(segmented, from, split),
        splits: select(segmented, grains, splits),
        counter: index - split + 1,
        partial_row,
        request: select(placement.request < scalars.requests, placement.request, 0u32),
        kv_head,
        first_row,
        rows,
        first_token: request.first_token,
        position: request.position,
        kv_len: request.kv_len,
        first_entry: request.first_entry,
        first_tile,
        tiles,
        first_clear: range.first_clear,
        end_clear: range.end_clear,
        key_offset: request.key_offset,
        later_tiles: all_tiles - tiles,
        whole: (splits == 1 || !fits) as u32,
    }
}

/// One number for each request of a round.
#[cube]
fn column() -> Shared<[u32]> {
    Shared::<[u32]>::new_slice(PLAN_THREADS as usize)
}

#[cube]
pub fn plan(slices: &mut PlanSlices, scalars: &PlanScalars, #[comptime] arch: Arch) {
    arch::allow_all_registers(arch);
    let work = total_work(slices, scalars);
    let mut item_tiles = column();
    let mut item_counts = column();
    let mut partial_counts = column();
    // These three are in order of rank.
    let mut requests = column();
    let mut first_items = column();
    let mut first_partials = column();

    let me = UNIT_POS_X;
    let mut items = 0u32;
    let mut partials = 0u32;
    let all_requests = scalars.requests + 2 * scalars.ragged;
    for first in range_stepped(0u32, all_requests, PLAN_THREADS) {
        let count = (all_requests - first).min(PLAN_THREADS);
        let request = Request::read(first + me.min(count - 1), slices, scalars);
        let (splits, row_partials) = count_splits(&request, work, scalars);
        let my_tiles = div_ceil(request.longest(scalars), splits);
        let my_items = request.row_tiles(scalars) * scalars.kv_heads * splits;
        item_tiles[me as usize] = my_tiles;
        item_counts[me as usize] = my_items;
        partial_counts[me as usize] = request.rows * scalars.kv_heads * row_partials;
        sync_cube();

        let round_start = items;
        let mut rank = 0u32;
        let mut first_item = items;
        let mut first_partial = partials;
        for other in 0..count {
            let tiles = item_tiles[other as usize];
            let ahead = (tiles > my_tiles || (tiles == my_tiles && other < me)) as u32;
            rank += ahead;
            first_item = (first_item + ahead * item_counts[other as usize]).min(scalars.item_capacity);
            first_partial += ahead * partial_counts[other as usize];
            items = (items + item_counts[other as usize]).min(scalars.item_capacity);
            partials += partial_counts[other as usize];
        }
        if me < count {
            requests[rank as usize] = first + me;
            first_items[rank as usize] = first_item;
            first_partials[rank as usize] = first_partial;
        }
        sync_cube();

        for index in range_stepped(round_start + ABSOLUTE_POS_X, items, CUBE_COUNT_X * PLAN_THREADS) {
            let rank = last_not_above(&first_items, count, index) as usize;
            let placement = Placement {
                request: requests[rank],
                first_item: first_items[rank],
                first_partial: first_partials[rank],
            };
            let item = make_item(index, &placement, work, slices, scalars);
            item.write(&mut slices.items, (index as usize + 1) * ITEM_CHUNKS as usize);
            slices.counters[index as usize + 1] = 0;
        }
    }
    if ABSOLUTE_POS_X == 0 {
        slices.items[0] = Chunk::new(items);
        slices.counters[0] = 0;
    }
}

/// The last of `count` rising values that is at most `limit`.
#[cube]
fn last_not_above(values: &Shared<[u32]>, count: u32, limit: u32) -> u32 {
    let mut found = 0u32;
    #[unroll]
    for level in 1..=PLAN_THREADS.ilog2() {
        let next = (found + (PLAN_THREADS >> level)).min(count - 1);
        found = select(values[next as usize] <= limit, next, found);
    }
    found
}
