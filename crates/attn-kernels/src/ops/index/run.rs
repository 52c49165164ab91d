//! Consecutive tokens of one request, and where their keys lie.

use super::blueprint::IndexArgs;
use crate::abi::{NOWHERE, chunk, div_ceil, index_at, report};
use crate::chip::{self, Block};
use crate::layout::Smem;
use crate::plan::{Lengths, request_of};
use attn_spec::Status;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Run {
    pub first: u32,
    pub tokens: u32,
    /// That of the first token.
    position: i32,
    /// The keys that the last token sees.
    pub keys: u32,
    first_entry: u32,
    first_slot: u32,
    /// 1 if its request has a bad length, which makes its scores NaN.
    pub spoilt: u32,
}

#[cube]
impl Run {
    /// The one that starts at `token`, up to `end`, for all threads together. A token of the padding is one with no keys.
    pub fn find(token: u32, end: u32, args: &IndexArgs, smem: &mut Smem, #[comptime] block: Block) -> Run {
        let (lists, batch, at) = (&args.slices.batch, &args.scalars.batch, block.mailbox as usize);
        sync_cube();
        if UNIT_POS_X == 0 {
            let request = request_of(token, lists, batch);
            let lengths = Lengths::read(request, false, lists, batch);
            let query = token - select(batch.ragged == 0, request * batch.tokens, lengths.first_token);
            let is_used = query < lengths.q_len && request < batch.requests;
            let (tokens, position) = (
                select(is_used, (lengths.q_len - query).min(end - token), 1u32),
                lengths.position + query as i32,
            );
            let keys = select(is_used, keys_before(position + tokens as i32, args).min(lengths.kv_len), 0u32);
            let is_spoilt = lengths.spoilt || keys > args.scalars.columns;
            if is_spoilt {
                report(&args.slices.status, Status::BAD_LENGTH);
            }
            smem.chunks[at] =
                chunk(tokens, position as u32, select(is_spoilt, 0u32, keys), (is_spoilt && is_used) as u32);
            smem.chunks[at + 1] = chunk(lengths.first_entry, lengths.first_slot, 0u32, 0u32);
        }
        sync_cube();
        let (own, place) =
            (chip::read_together(smem, at, block.arch), chip::read_together(smem, at + 1, block.arch));
        Run {
            first: token,
            tokens: own.extract(0usize),
            position: own.extract(1usize) as i32,
            keys: own.extract(2usize),
            spoilt: own.extract(3usize),
            first_entry: place.extract(0usize),
            first_slot: place.extract(1usize),
        }
    }

    /// The keys that its `n`th token sees: none, if there is no such token.
    pub fn seen(&self, n: u32, args: &IndexArgs) -> u32 {
        select(n < self.tokens, keys_before(self.position + n as i32 + 1, args).min(self.keys), 0u32)
    }

    /// Unchecked. Any key may be asked for.
    pub fn page_of(&self, key: u32, args: &IndexArgs) -> u32 {
        if let Some(size) = comptime![args.bp.page_size] {
            let (entry, wide) = (
                self.first_entry + self.depth(key.min(self.keys - 1), args) / size,
                comptime![args.bp.has_wide_ids],
            );
            index_at(&args.slices.table, entry as usize * (1 + wide as usize), wide)
        } else {
            self.first_entry
        }
    }

    pub fn slot_of(&self, key: u32, args: &IndexArgs) -> u32 {
        if let Some(size) = comptime![args.bp.page_size] {
            self.depth(key, args) % size
        } else {
            self.depth(key, args)
        }
    }

    fn depth(&self, key: u32, args: &IndexArgs) -> u32 {
        if comptime![args.bp.is_offset] { self.first_slot + key } else { key }
    }

    /// `page`, or [`NOWHERE`] if it is bad or `key` must not be read.
    pub fn checked(&self, page: u32, key: u32, args: &IndexArgs) -> u32 {
        select(key < self.keys && page < args.scalars.pages, page, NOWHERE)
    }
}

#[cube]
fn keys_before(place: i32, args: &IndexArgs) -> u32 {
    div_ceil(place.max(0) as u32, args.scalars.batch.key_stride)
}
