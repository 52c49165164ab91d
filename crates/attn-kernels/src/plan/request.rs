//! One request's lengths, read from the batch and checked.

use crate::abi::{Chunk, KeyKind, OffsetKind, Offsets, PlanScalars, PlanSlices, div_ceil, record, report};
use attn_spec::{MAX_LENGTH, Status};
use cubecl::prelude::*;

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
    pub spoilt: bool,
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
    /// The tiles whose every key every position sees.
    pub first_clear: u32,
    pub end_clear: u32,
}

/// A request's tokens.
#[derive(CubeType)]
pub struct Tokens {
    first: u32,
    len: u32,
    sound: bool,
    /// Whether its offsets fall, which leaves no telling whose any token is.
    pub fall: bool,
}

/// Where the tokens of a ragged `request` start, or past the batch, where all end.
#[cube]
fn first_token(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> u32 {
    let entry = scalars.query_indptr.entry(&slices.query_indptr, request.min(scalars.requests));
    select(request > scalars.requests, scalars.tokens, entry)
}

#[cube]
impl Tokens {
    /// The two requests past the batch own its padding, at the end and at the start. Where an offset is out of range,
    /// the request before it owns all up to the next that is not.
    pub fn read(request: u32, slices: &PlanSlices, scalars: &PlanScalars) -> Tokens {
        let mut start = 0u32;
        let mut end = scalars.tokens;
        let mut sound = true;
        if scalars.ragged != 0 {
            let is_leading = request > scalars.requests;
            let mut next = select(is_leading, 0u32, request + 1);
            start = select(is_leading, 0u32, first_token(request, slices, scalars));
            end = first_token(next, slices, scalars);
            sound = start <= end && end <= scalars.tokens;
            while end > scalars.tokens && start <= scalars.tokens {
                next += 1;
                end = first_token(next, slices, scalars);
            }
        }
        let starts = start <= scalars.tokens;
        Tokens {
            first: start,
            len: select(starts && start <= end, end - start, 0u32),
            sound,
            fall: starts && end < start,
        }
    }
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
    /// A request with a bad entry is spoilt, and has no keys. If any offsets `fall`, one such request has every token.
    pub fn read(request: u32, fall: bool, slices: &PlanSlices, scalars: &PlanScalars) -> Request {
        let tokens = Tokens::read(request, slices, scalars);
        let q_len = select(fall, select(request == scalars.requests, scalars.tokens, 0u32), tokens.len);
        let (first_entry, kv_len, sound_keys) = keys(request, slices, scalars);
        let (key_offset, sound_offset) =
            offset(&scalars.key_offsets, &slices.key_offsets, request, 0i32, scalars);
        let (given, sound_position) =
            offset(&scalars.causal_offsets, &slices.causal_offsets, request, -(MAX_LENGTH as i32), scalars);
        let spoilt = fall || !(tokens.sound && sound_keys && sound_offset && sound_position);
        if spoilt {
            report(&slices.status, Status::BAD_LENGTH);
        }
        let is_last = scalars.causal_offsets.kind == OffsetKind::NONE;
        let kv_len = select(spoilt, 0u32, kv_len);
        let mut found = Chunk::new(0u32);
        if scalars.records != 0 && request < scalars.requests {
            found = slices.items[record(scalars.records, request)];
        }
        Request {
            own_tile: found.extract(0usize),
            prefix_results: found.extract(1usize),
            number: select(request < scalars.requests, request, 0u32),
            first_token: select(fall, 0u32, tokens.first),
            rows: q_len * scalars.group,
            position: select(is_last, kv_len as i32 - q_len as i32, given - key_offset),
            key_offset: key_offset as u32,
            kv_len,
            first_entry: select(kv_len > 0, first_entry, 0u32),
            spoilt,
        }
    }

    pub fn row_tiles(&self, scalars: &PlanScalars) -> u32 {
        div_ceil(self.rows, scalars.tile_rows)
    }

    pub fn units(&self, scalars: &PlanScalars) -> u32 {
        self.row_tiles(scalars) * scalars.kv_heads
    }

    /// Whether each key is read once, which makes memory the limit.
    pub fn streams(&self, scalars: &PlanScalars) -> bool {
        self.rows <= scalars.tile_rows
    }

    /// (the first, how many) of the tiles after its shared prefixes that some of these positions may see.
    fn own_tiles(&self, first_position: i32, last_position: i32, scalars: &PlanScalars) -> (u32, u32) {
        let (first, count) =
            scalars.reach.any_tiles(first_position, last_position, self.kv_len, scalars.tile_keys);
        let own = first.max(self.own_tile);
        (own, (first + count).max(own) - own)
    }

    pub fn key_tiles(&self, first_row: u32, rows: u32, scalars: &PlanScalars) -> TileRange {
        let last_row = first_row + rows - 1;
        let first = self.position + (first_row / scalars.group) as i32;
        let last = self.position + (last_row / scalars.group) as i32;
        let (first_tile, count) = self.own_tiles(first, last, scalars);
        let (first_clear, end_clear) =
            scalars.window.clear_tiles(first, last, self.kv_len, scalars.tile_keys);
        TileRange { first: first_tile, count, first_clear, end_clear }
    }

    /// About the fewest key tiles that a row tile visits.
    pub fn shortest(&self, scalars: &PlanScalars) -> u32 {
        self.key_tiles(0u32, self.rows.clamp(1, scalars.tile_rows), scalars).count.min(self.longest(scalars))
    }

    /// No row tile visits more key tiles than this.
    pub fn longest(&self, scalars: &PlanScalars) -> u32 {
        let last = self.position + (self.rows / scalars.group) as i32 - 1;
        let all = self.own_tiles(self.position, last, scalars).1;
        let span = scalars.reach.left as u32 + scalars.reach.right as u32 + scalars.tile_rows / scalars.group;
        select(self.rows > 0, all.min(span / scalars.tile_keys + 2), 0u32)
    }
}
