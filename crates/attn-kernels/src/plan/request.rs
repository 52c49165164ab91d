//! One request, and the key tiles that its rows visit.

use super::lengths::Lengths;
use crate::abi::{Chunk, PlanScalars, PlanSlices, div_ceil, horizon, record, report, tiles_of};
use attn_spec::Status;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Request {
    pub lengths: Lengths,
    pub rows: u32,
    /// That of its last query.
    horizon: i32,
    /// The first tile after its shared prefixes, and the partial results that those leave for each row.
    pub own_tile: u32,
    pub prefix_results: u32,
}

/// The key tiles of a run of positions.
#[derive(CubeType)]
pub struct TileRange {
    /// The tiles that hold a key that some position sees.
    pub first: u32,
    pub count: u32,
    /// The tiles whose every key every position sees; or where keys are listed, those keys.
    pub first_clear: u32,
    pub end_clear: u32,
}

#[cube]
fn horizon_of(position: i32, lengths: &Lengths, slices: &PlanSlices, scalars: &PlanScalars) -> i32 {
    let mut end = i32::MAX.runtime();
    if scalars.has_spans != 0 {
        end = horizon(&slices.spans, &scalars.spans, lengths.number, position, lengths.key_offset);
    }
    end
}

#[cube]
impl Request {
    /// See [`Lengths::read`].
    pub fn read(request: u32, fall: bool, slices: &PlanSlices, scalars: &PlanScalars) -> Request {
        let lengths = Lengths::read(request, fall, &slices.batch, &scalars.batch);
        if lengths.spoilt {
            report(&slices.status, Status::BAD_LENGTH);
        }
        let mut found = Chunk::new(0u32);
        if scalars.records != 0 && request < scalars.batch.requests {
            found = slices.items[record(scalars.records, request)];
        }
        let rows = lengths.q_len * scalars.group;
        let horizon = horizon_of(lengths.position + lengths.q_len as i32 - 1, &lengths, slices, scalars);
        Request {
            lengths,
            rows,
            horizon,
            own_tile: found.extract(0usize),
            prefix_results: found.extract(1usize),
        }
    }

    pub fn row_tiles(&self, scalars: &PlanScalars) -> u32 {
        let list_rows = select(scalars.list_rows == 0, scalars.tile_rows, scalars.list_rows);
        self.rows / list_rows * div_ceil(list_rows, scalars.tile_rows)
            + div_ceil(self.rows % list_rows, scalars.tile_rows)
    }

    /// (the first row, how many) of its row tile that has so many `later` ones. None has rows of two lists. Under a causal mask
    /// the first rows have the fewest keys, so theirs is the tile that may not be full.
    pub fn row_tile(&self, later: u32, scalars: &PlanScalars) -> (u32, u32) {
        let mut start = 0u32;
        let mut end = self.rows - later * scalars.tile_rows;
        if scalars.list_rows != 0 {
            let (tile, per_list) =
                (self.row_tiles(scalars) - 1 - later, div_ceil(scalars.list_rows, scalars.tile_rows));
            start = tile / per_list * scalars.list_rows;
            let rows = (self.rows - start).min(scalars.list_rows);
            end =
                start + rows - (div_ceil(rows, scalars.tile_rows) - 1 - tile % per_list) * scalars.tile_rows;
        }
        let rows = (end - start).min(scalars.tile_rows);
        (end - rows, rows)
    }

    pub fn units(&self, scalars: &PlanScalars) -> u32 {
        self.row_tiles(scalars) * scalars.kv_heads
    }

    /// Whether each key is read once, which makes memory the limit.
    pub fn streams(&self, scalars: &PlanScalars) -> bool {
        self.rows <= scalars.tile_rows && (scalars.list_rows == 0 || self.rows <= scalars.list_rows)
    }

    /// The position of a row.
    fn position(&self, row: u32, scalars: &PlanScalars) -> i32 {
        self.lengths.position + (row / scalars.group) as i32
    }

    /// (the first, how many) of the tiles after its shared prefixes that some of these positions may see.
    fn own_tiles(
        &self,
        first_position: i32,
        last_position: i32,
        horizon: i32,
        scalars: &PlanScalars,
    ) -> (u32, u32) {
        let (key_offset, kv_len) = (self.lengths.key_offset, self.lengths.kv_len);
        let first_key = scalars.reach.first_key(first_position, key_offset);
        let end_key = scalars.reach.end_key(last_position, key_offset, horizon, kv_len);
        let (first, count) = tiles_of(first_key, end_key, scalars.tile_keys);
        let own = first.max(self.own_tile);
        let (is_listed, listed) = (scalars.list_rows != 0, select(kv_len > 0, scalars.list_tiles, 0u32));
        (select(is_listed, 0u32, own), select(is_listed, listed, (first + count).max(own) - own))
    }

    pub fn key_tiles(
        &self,
        first_row: u32,
        rows: u32,
        slices: &PlanSlices,
        scalars: &PlanScalars,
    ) -> TileRange {
        let (first, last) = (self.position(first_row, scalars), self.position(first_row + rows - 1, scalars));
        let (lengths, window) = (&self.lengths, &scalars.window);
        let (first_tile, count) =
            self.own_tiles(first, last, horizon_of(last, lengths, slices, scalars), scalars);
        let end_key = window.end_key(
            first,
            lengths.key_offset,
            horizon_of(first, lengths, slices, scalars),
            lengths.kv_len,
        );
        let grain = select(scalars.list_rows != 0, 1u32, scalars.tile_keys);
        let first_clear = div_ceil(window.first_key(last, lengths.key_offset), grain);
        TileRange { first: first_tile, count, first_clear, end_clear: end_key / grain }
    }

    /// About the fewest key tiles that a row tile visits.
    pub fn shortest(&self, scalars: &PlanScalars) -> u32 {
        let last = self.position(self.rows.clamp(1, scalars.tile_rows) - 1, scalars);
        let horizon = select(scalars.has_spans != 0, last + 1, self.horizon);
        self.own_tiles(self.lengths.position, last, horizon, scalars).1.min(self.longest(scalars))
    }

    /// No row tile visits more key tiles than this.
    pub fn longest(&self, scalars: &PlanScalars) -> u32 {
        let last = self.lengths.position + self.lengths.q_len as i32 - 1;
        let all = self.own_tiles(self.lengths.position, last, self.horizon, scalars).1;
        let span = scalars.reach.left as u32 + scalars.reach.right as u32 + scalars.tile_rows / scalars.group;
        select(
            self.rows > 0,
            select(scalars.list_rows != 0, all, all.min(span / scalars.tile_keys + 2)),
            0u32,
        )
    }
}
