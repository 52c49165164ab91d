//! Divides a request into units, which are row tiles of one KV head, and a unit's keys into splits.

use super::cost::splits_at;
use super::request::{Request, TileRange};
use super::work::Work;
use crate::abi::{Chunk, Item, PlanScalars, PlanSlices, div_ceil};
use cubecl::prelude::*;

/// (the items that share a row tile's keys, the partial results that they leave for each row).
#[cube]
pub fn count_splits(request: &Request, density: f32, work: &Work, scalars: &PlanScalars) -> (u32, u32) {
    let longest = request.longest(scalars);
    let mut splits = splits_at(density, longest as f32) as u32;
    let mut partials = splits + request.prefix_results;
    if scalars.batch_invariant != 0 {
        // Every segment leaves a result, and a request may take the share of the room that it has of the work.
        partials = div_ceil(longest, scalars.segment_tiles) + 1;
        let room =
            0.99 * scalars.partial_capacity as f32 * request.row_tiles(scalars) as f32 * longest as f32
                / work.all;
        splits = select(request.rows as f32 * partials as f32 <= room, splits.min(partials - 1).max(1), 1u32);
    }
    (splits, select(splits + request.prefix_results > 1, partials, 0u32))
}

#[derive(CubeType)]
pub struct Unit {
    pub kv_head: u32,
    pub first_row: u32,
    pub rows: u32,
    pub range: TileRange,
}

/// One of a unit's items.
#[derive(CubeType)]
pub struct Share {
    pub split: u32,
    pub splits: u32,
    /// The partial results that the splits leave for each row, and where those start.
    pub partials: u32,
    pub partial_row: u32,
    /// The number of the unit's first item.
    pub first_item: u32,
}

#[cube]
impl Unit {
    /// Units run over sections of KV heads, then row tiles from the last, then the section's heads.
    pub fn new(index: u32, request: &Request, slices: &PlanSlices, scalars: &PlanScalars) -> Unit {
        let row_tiles = request.row_tiles(scalars).max(1);
        let in_reach = request.lengths.kv_len.clamp(1, scalars.reach.left as u32 + 1);
        let section_heads = (scalars.cached_keys / in_reach).clamp(1, scalars.kv_heads);
        let first_head = (index / (section_heads * row_tiles) * section_heads).min(scalars.kv_heads - 1);
        let heads = section_heads.min(scalars.kv_heads - first_head);
        let in_section = index - first_head * row_tiles;
        let (first_row, rows) = request.row_tile(in_section / heads, scalars);
        let range = request.key_tiles(first_row, rows, slices, scalars);
        Unit { kv_head: first_head + in_section % heads, first_row, rows, range }
    }

    pub fn item(&self, share: &Share, request: &Request, scalars: &PlanScalars) -> Item {
        let (range, split, splits) = (&self.range, share.split, share.splits);
        // Batch-invariant segments lie at fixed places, and splits divide them whole. Others start with their split.
        let segmented = scalars.batch_invariant != 0;
        let grain = select(segmented, scalars.segment_tiles, 1u32);
        let (first_grain, end_tile) = (range.first / grain, range.first + range.count);
        let grains = (div_ceil(end_tile, grain) - first_grain).max(splits);
        let (from, to) = (grains * split / splits, grains * (split + 1) / splits);
        let first_tile = ((first_grain + from) * grain).clamp(range.first, end_tile);
        // An item with no keys visits one tile that its rows cannot see, which spares the pipelines a special case.
        let all_tiles = (((first_grain + to) * grain).min(end_tile) - first_tile).max(1);
        let tiles = all_tiles.min(scalars.segment_tiles - first_tile % grain);

        // Only lengths that change while they are read can outgrow the workspace.
        let fits = share.partial_row <= scalars.partial_capacity
            && share.partials * self.rows <= scalars.partial_capacity - share.partial_row;
        Item {
            split: select(segmented, from, split),
            splits: select(segmented, grains, splits + request.prefix_results),
            counter: share.first_item + 1,
            partial_row: share.partial_row,
            request: request.lengths.number,
            kv_head: self.kv_head,
            first_row: self.first_row,
            rows: self.rows,
            first_token: request.lengths.first_token,
            position: request.lengths.position,
            kv_len: request.lengths.kv_len,
            first_entry: request.lengths.first_entry,
            first_tile,
            tiles,
            first_clear: range.first_clear,
            clear_tiles: range.end_clear.max(range.first_clear) - range.first_clear,
            key_offset: request.lengths.key_offset,
            q_len: request.lengths.q_len,
            later_tiles: all_tiles - tiles,
            whole: (splits + request.prefix_results == 1 || !fits) as u32,
            resumes: 0u32,
            spoilt: request.lengths.spoilt as u32,
            is_prefix: 0u32,
            has_prefix: request.prefix_results.min(1),
            first_slot: request.lengths.first_slot,
            coverage: Chunk::new(0u32),
            at: 0usize,
            streams: request.streams(scalars) as u32,
        }
    }
}
