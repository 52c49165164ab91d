//! Where a new token goes.

use super::blueprint::WriteArgs;
use crate::abi::report;
use crate::plan::{Lengths, request_of};
use attn_spec::Status;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Token {
    pub number: u32,
    /// 0, unless a batch tells.
    pub request: u32,
    /// Whether it has a place in the cache.
    pub is_stored: bool,
    pub page: u32,
    pub slot: u32,
    /// Its row of RoPE's table, unchecked.
    pub position: u32,
}

#[cube]
impl Token {
    /// One with a bad length, page or slot is not stored.
    pub fn find(number: u32, args: &WriteArgs) -> Token {
        let mut token =
            Token { number, request: 0u32, is_stored: false, page: 0u32, slot: 0u32, position: 0u32 };
        if let Some(page_size) = comptime![args.bp.listed_page_size] {
            token.look_up(args, page_size);
        } else {
            token.derive(args);
        }
        if comptime![args.bp.rope.is_some_and(|rope| rope.has_positions)] {
            token.position = args.scalars.positions.entry(&args.slices.positions, number);
        }
        token
    }

    fn look_up(&mut self, args: &WriteArgs, #[comptime] page_size: u32) {
        let slot = args.scalars.slots.entry(&args.slices.slots, self.number);
        self.is_stored = slot < args.scalars.capacity;
        self.page = slot / page_size;
        self.slot = slot % page_size;
    }

    fn derive(&mut self, args: &WriteArgs) {
        let (lists, batch) = (args.lists.index(0usize), args.batch.index(0usize));
        let request = request_of(self.number, lists, batch);
        let lengths = Lengths::read(request, false, lists, batch);
        if lengths.spoilt {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
        let query = self.number - select(batch.ragged == 0, request * batch.tokens, lengths.first_token);
        if query < lengths.q_len && request < batch.requests {
            let place = (lengths.position + query as i32) as u32;
            let key = place / batch.key_stride;
            self.request = request;
            self.position = place + lengths.key_offset;
            self.page = lengths.first_entry;
            self.slot = lengths.first_slot + key;
            if key * batch.key_stride == place && key < lengths.kv_len && place >> 31 == 0 {
                if args.scalars.is_paged != 0 {
                    self.page =
                        args.scalars.slots.entry(&args.slices.slots, self.page + self.slot / batch.page_size);
                    self.slot %= batch.page_size;
                }
                self.is_stored = self.page < args.scalars.capacity;
                if !self.is_stored {
                    report(&args.slices.status, Status::BAD_PAGE);
                }
            }
        }
    }

    /// For one that is not stored. It comes last, so that nothing waits for the slot before it loads.
    pub fn report_bad_slot(&self, args: &WriteArgs) {
        if comptime![args.bp.listed_page_size.is_some()] {
            if !args.scalars.slots.is_negative(&args.slices.slots, self.number) {
                report(&args.slices.status, Status::BAD_SLOT);
            }
        }
    }
}
