//! One request's lengths, read from the batch and checked.

use super::plan::{PlanScalars, PlanSlices};
use super::range::{TileRange, div_ceil};
use crate::signature::report;
use attn_spec::{MAX_LENGTH, Status};
use cubecl::prelude::*;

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

#[derive(CubeType)]
pub struct Request {
    pub first_token: u32,
    pub rows: u32,
    pub position: i32,
    pub kv_len: u32,
    pub first_entry: u32,
}

/// (first token, length, whether those are sound). The two requests past the batch own its padding.
#[cube]
fn queries(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> (u32, u32, bool) {
    let mut start = 0u32;
    let mut end = select(request < scalars.requests, scalars.tokens, 0u32);
    if scalars.ragged != 0 {
        let indptr = &scalars.query_indptr;
        if request < scalars.requests {
            start = indptr.entry(&slices.query_indptr, request);
            end = indptr.entry(&slices.query_indptr, request + 1);
        } else if request == scalars.requests {
            start = indptr.entry(&slices.query_indptr, request);
            end = scalars.tokens;
        } else {
            end = indptr.entry(&slices.query_indptr, 0u32);
        }
    }
    let sound = start <= end && end <= scalars.tokens;
    (start, select(sound, end - start, 0u32), sound)
}

/// (first table entry, length, whether those are sound).
#[cube]
fn keys(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> (u32, u32, bool) {
    let mut first_entry = 0u32;
    let mut len = 0u32;
    let mut sound = true;
    if request < scalars.requests {
        if scalars.key_kind == KeyKind::DENSE {
            len = scalars.key_limit;
        } else if scalars.key_kind == KeyKind::TABLE {
            let mut row = request;
            if scalars.has_key_extra != 0 {
                row = scalars.key_extra.entry(&slices.key_extra, request);
            }
            first_entry = row * scalars.table_stride;
            len = scalars.key_index.entry(&slices.key_index, request);
            sound = row < scalars.table_rows && len <= scalars.key_limit;
        } else {
            first_entry = scalars.key_index.entry(&slices.key_index, request);
            let end = scalars.key_index.entry(&slices.key_index, request + 1);
            sound = first_entry <= end && end <= scalars.key_limit;
            if first_entry < end {
                let mut last = scalars.page_size;
                if scalars.has_key_extra != 0 {
                    last = scalars.key_extra.entry(&slices.key_extra, request);
                }
                let full_pages = end - first_entry - 1;
                len = full_pages * scalars.page_size + last;
                let fits = full_pages <= MAX_LENGTH as u32 / scalars.page_size && len <= MAX_LENGTH as u32;
                sound = sound && fits && last >= 1 && last <= scalars.page_size;
            }
        }
    }
    (first_entry, select(sound, len, 0u32), sound)
}

#[cube]
impl Request {
    /// A request with a bad query range has no rows, and one with a bad key range no keys.
    pub fn read(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> Request {
        let (first_token, q_len, sound_queries) = queries(request, slices, scalars);
        let (first_entry, kv_len, sound_keys) = keys(request, slices, scalars);
        if !(sound_queries && sound_keys) {
            report(&slices.status, Status::BAD_LENGTH);
        }
        let position = select(scalars.has_offset != 0, scalars.causal_offset, kv_len as i32 - q_len as i32);
        Request { first_token, rows: q_len * scalars.group, position, kv_len, first_entry }
    }

    pub fn row_tiles(&self, scalars: &PlanScalars) -> u32 {
        div_ceil(self.rows, scalars.tile_rows)
    }

    pub fn key_tiles(&self, row_tile: u32, scalars: &PlanScalars) -> TileRange {
        let first_row = row_tile * scalars.tile_rows;
        let last_row = (first_row + scalars.tile_rows).min(self.rows) - 1;
        let first = self.position + (first_row / scalars.group) as i32;
        let last = self.position + (last_row / scalars.group) as i32;
        scalars.window.tiles(first, last, self.kv_len, scalars.tile_keys)
    }

    /// An estimate of the most key tiles that one row tile visits.
    pub fn longest(&self, scalars: &PlanScalars) -> u32 {
        let first = self.key_tiles(0u32, scalars).count;
        let last = self.key_tiles(self.row_tiles(scalars).max(1) - 1, scalars).count;
        select(self.rows > 0, first.max(last), 0u32)
    }
}
