//! Whose a row of an item is: the item's own request's, or in a shared prefix a member's.

use crate::abi::{Args, Item, Strides};
use crate::chip::Block;
use crate::layout::Smem;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Owner {
    pub request: u32,
    /// The request's first token, and that token's position.
    pub first_token: u32,
    pub position: i32,
    /// The row's query in the request, and its head.
    pub query: u32,
    pub head: u32,
}

/// Whether the item is a shared prefix.
#[cube]
pub fn is_prefix(item: &Item, #[comptime] block: Block) -> bool {
    if block.shares_prefixes { item.is_prefix == 1 } else { false.runtime() }
}

#[cube]
impl Owner {
    /// Rows past the item's stand for its last.
    pub fn of(item: &Item, row: u32, args: &Args, #[comptime] block: Block) -> Owner {
        let (query, head) = item.query_and_head(row, args.problem.group);
        let mut owner = Owner {
            request: item.request,
            first_token: item.first_token,
            position: item.position,
            query,
            head,
        };
        if block.shares_prefixes {
            if item.is_prefix == 1 {
                let member = args.slices.items[(item.counter + query / item.q_len) as usize];
                owner.request = member.extract(0usize);
                owner.first_token = member.extract(1usize);
                owner.position = member.extract(2usize) as i32;
                owner.query = query % item.q_len;
            }
        }
        owner
    }

    /// The row's offset in a tensor that is laid out like the queries.
    pub fn offset(&self, strides: &Strides) -> usize {
        strides.offset(self.request, self.first_token + self.query, self.head)
    }
}

/// A posted item, or if it is a shared prefix, the split that it is of its `n`th member.
#[cube]
pub fn split_of(posted: &Item, n: u32, args: &Args, smem: &Smem, #[comptime] block: Block) -> Item {
    let mut item = Item::read(smem.chunks.as_slice(), posted.at, posted.coverage);
    if is_prefix(posted, block) {
        let member = args.slices.items[(item.counter + n) as usize];
        let meeting = args.slices.items[member.extract(3usize) as usize];
        item.request = member.extract(0usize);
        item.first_token = member.extract(1usize);
        item.rows = item.q_len * comptime![args.problem.group];
        item.splits = meeting.extract(1usize);
        item.split = item.splits - 1 - item.split;
        item.partial_row = meeting.extract(0usize) + item.splits * item.kv_head * item.rows;
        item.counter = meeting.extract(2usize) + item.kv_head * meeting.extract(3usize);
    }
    item
}
