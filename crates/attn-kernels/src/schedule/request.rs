//! One request's lengths, read from the batch and checked.

use super::plan::{PlanScalars, PlanSlices};
use super::range::{TileRange, div_ceil};
use crate::signature::{IndexList, report, scalars};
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
        /// The layout of the list.
        list: IndexList,
    }
}

/// (a request's position, whether that lies between `least` and the limit).
#[cube]
fn offset(offsets: &Offsets, words: &[u32], request: u32, least: i32, scalars: &PlanScalars) -> (i32, bool) {
    let mut offset = offsets.host;
    if offsets.kind == OffsetKind::DEVICE && request < scalars.requests {
        offset = offsets.list.signed_entry(words, request);
    }
    let sound = offset >= least && offset <= MAX_LENGTH as i32;
    (select(sound, offset, 0i32), sound)
}

#[derive(CubeType)]
pub struct Request {
    /// Its place in the batch, or 0 for padding.
    pub number: u32,
    pub first_token: u32,
    pub rows: u32,
    /// Of the first query, counted from the first key.
    pub position: i32,
    pub key_offset: u32,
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
    /// A request with a bad query range has no rows, and one with a bad key range or position no keys.
    pub fn read(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> Request {
        let (first_token, q_len, sound_queries) = queries(request, slices, scalars);
        let (first_entry, kv_len, sound_keys) = keys(request, slices, scalars);
        let (key_offset, sound_offset) =
            offset(&scalars.key_offsets, &slices.key_offsets, request, 0i32, scalars);
        let (given, sound_position) =
            offset(&scalars.causal_offsets, &slices.causal_offsets, request, -(MAX_LENGTH as i32), scalars);
        if !(sound_queries && sound_keys && sound_offset && sound_position) {
            report(&slices.status, Status::BAD_LENGTH);
        }
        let is_last = scalars.causal_offsets.kind == OffsetKind::NONE;
        let kv_len = select(sound_offset && sound_position, kv_len, 0u32);
        Request {
            number: select(request < scalars.requests, request, 0u32),
            first_token,
            rows: q_len * scalars.group,
            position: select(is_last, kv_len as i32 - q_len as i32, given - key_offset),
            key_offset: key_offset as u32,
            kv_len,
            first_entry: select(kv_len > 0, first_entry, 0u32),
        }
    }

    pub fn row_tiles(&self, scalars: &PlanScalars) -> u32 {
        div_ceil(self.rows, scalars.tile_rows)
    }

    /// Whether each key is read once, which makes memory the limit.
    pub fn streams(&self, scalars: &PlanScalars) -> bool {
        self.rows <= scalars.tile_rows
    }

    pub fn key_tiles(&self, first_row: u32, rows: u32, scalars: &PlanScalars) -> TileRange {
        let last_row = first_row + rows - 1;
        let first = self.position + (first_row / scalars.group) as i32;
        let last = self.position + (last_row / scalars.group) as i32;
        scalars.window.tiles(first, last, self.kv_len, scalars.tile_keys)
    }

    /// No row tile visits more key tiles than this.
    pub fn longest(&self, scalars: &PlanScalars) -> u32 {
        let last = self.position + (self.rows / scalars.group) as i32 - 1;
        let all = scalars.window.tiles(self.position, last, self.kv_len, scalars.tile_keys).count;
        let span =
            scalars.window.left as u32 + scalars.window.right as u32 + scalars.tile_rows / scalars.group;
        select(self.rows > 0, all.min(span / scalars.tile_keys + 2), 0u32)
    }
}
