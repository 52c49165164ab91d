//! One request's lengths, read from the batch and checked.

use crate::abi::{BatchScalars, BatchSlices, KeyKind, OffsetKind, Offsets, report};
use attn_spec::{MAX_FIRST_SLOT, MAX_LENGTH, Status};
use cubecl::prelude::*;

/// (a request's position, whether that lies between `least` and the limit).
#[cube]
fn offset(offsets: &Offsets, words: &[u32], request: u32, least: i32, scalars: &BatchScalars) -> (i32, bool) {
    let mut offset = offsets.host;
    if offsets.kind == OffsetKind::DEVICE && request < scalars.requests {
        offset = offsets.list.signed_entry(words, request);
    }
    let sound = offset >= least && offset <= MAX_LENGTH as i32;
    (select(sound, offset, 0i32), sound)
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
fn first_token(request: u32, slices: &BatchSlices, scalars: &BatchScalars) -> u32 {
    let entry = scalars.query_indptr.entry(&slices.query_indptr, request.min(scalars.requests));
    select(request > scalars.requests, scalars.tokens, entry)
}

#[cube]
impl Tokens {
    /// The two requests past the batch own its padding, at the end and at the start. Where an offset is out of range,
    /// the request before it owns all up to the next that is not.
    pub fn read(request: u32, slices: &BatchSlices, scalars: &BatchScalars) -> Tokens {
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

/// (first table entry or only page, first slot, length, whether those are sound).
#[cube]
fn keys(request: u32, slices: &BatchSlices, scalars: &BatchScalars) -> (u32, u32, u32, bool) {
    let mut first_entry = 0u32;
    let mut first_slot = 0u32;
    let mut len = 0u32;
    let mut sound = true;
    if request < scalars.requests {
        if scalars.key_kind == KeyKind::DENSE {
            first_entry = request;
            len = scalars.key_limit;
        } else if scalars.key_kind == KeyKind::PACKED {
            first_slot = scalars.key_index.entry(&slices.key_index, request);
            let end = scalars.key_index.entry(&slices.key_index, request + 1);
            len = end - first_slot;
            if scalars.has_key_extra != 0 {
                len = scalars.key_extra.entry(&slices.key_extra, request);
            }
            sound = first_slot <= end && end <= scalars.key_limit && len <= end - first_slot;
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
        if scalars.has_first_slots != 0 {
            let padding = scalars.first_slots.entry(&slices.first_slots, request);
            sound = sound && padding <= len.min(MAX_FIRST_SLOT as u32);
            first_slot += padding;
            len -= padding;
        }
    }
    (first_entry, first_slot, len, sound && len <= scalars.most_keys)
}

#[derive(CubeType)]
pub struct Lengths {
    /// The request's place in the batch, or 0 for the padding at either end.
    pub number: u32,
    pub first_token: u32,
    pub q_len: u32,
    /// Of the first query, counted from the first key.
    pub position: i32,
    pub key_offset: u32,
    pub kv_len: u32,
    pub first_entry: u32,
    pub first_slot: u32,
    pub spoilt: bool,
}

#[cube]
impl Lengths {
    /// Any of [all requests](BatchScalars::all_requests). One with a bad entry is spoilt, and has no keys. If any offsets
    /// `fall`, one such request has every token.
    pub fn read(request: u32, fall: bool, slices: &BatchSlices, scalars: &BatchScalars) -> Lengths {
        let first_unused = scalars.requests + 2 * scalars.ragged;
        let is_unused = request >= first_unused;
        let owner = select(is_unused, request - first_unused, request);
        let tokens = Tokens::read(owner, slices, scalars);
        let mut used = tokens.len;
        if scalars.has_query_lens != 0 && owner < scalars.requests && tokens.sound {
            used = scalars.query_lens.entry(&slices.query_lens, owner);
        }
        let sound_tokens = tokens.sound && used <= tokens.len;
        let used = used.min(tokens.len);
        let own = select(is_unused, tokens.len - used, used);
        let q_len = select(fall, select(request == scalars.requests, scalars.tokens, 0u32), own);

        let (first_entry, first_slot, kv_len, sound_keys) = keys(request, slices, scalars);
        let (key_offset, sound_offset) =
            offset(&scalars.key_offsets, &slices.key_offsets, request, 0i32, scalars);
        let (given, sound_position) =
            offset(&scalars.causal_offsets, &slices.causal_offsets, request, -(MAX_LENGTH as i32), scalars);
        let spoilt = fall || !(sound_tokens && sound_keys && sound_offset && sound_position);
        let kv_len = select(spoilt, 0u32, kv_len);
        let end = (kv_len as i32 - 1) * scalars.key_stride as i32 + 1;
        Lengths {
            number: select(owner < scalars.requests, owner, 0u32),
            first_token: select(fall, 0u32, tokens.first + select(is_unused, used, 0u32)),
            q_len,
            position: select(
                scalars.causal_offsets.kind == OffsetKind::NONE,
                end - q_len as i32,
                given - key_offset,
            ),
            key_offset: key_offset as u32,
            kv_len,
            first_entry: select(kv_len > 0, first_entry, 0u32),
            first_slot: select(kv_len > 0, first_slot, 0u32),
            spoilt,
        }
    }
}

/// The last request that starts no later than a token, or else the first.
#[cube]
pub fn request_of(token: u32, lists: &BatchSlices, batch: &BatchScalars) -> u32 {
    let mut request = 0u32;
    if batch.ragged == 0 {
        request = token / batch.tokens;
    } else {
        let mut count = batch.requests;
        while count > 1 {
            let middle = request + count / 2;
            request = select(batch.query_indptr.entry(&lists.query_indptr, middle) <= token, middle, request);
            count -= count / 2;
        }
    }
    request
}

/// For one block of so many `threads`. The search for a token's request may never meet the one whose offsets fall.
#[cube]
pub fn report_falling_offsets(
    lists: &BatchSlices,
    batch: &BatchScalars,
    status: &[Atomic<u32>],
    #[comptime] threads: u32,
) {
    let mut request = UNIT_POS_X;
    while request < batch.requests && batch.ragged != 0 {
        let start = batch.query_indptr.entry(&lists.query_indptr, request);
        if start > batch.query_indptr.entry(&lists.query_indptr, request + 1) {
            report(status, Status::BAD_LENGTH);
        }
        request += threads;
    }
}
