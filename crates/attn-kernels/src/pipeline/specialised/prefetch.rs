//! Keeps memory busy while the kernel before ends, by asking the L2 cache for a block's first keys and values.
//!
//! That kernel may still change them, or the page table. L2 is coherent, so at worst a request is wasted.

use crate::abi::{Args, Item, Piece};
use crate::chip::{self, Block};
use crate::kv::{Cursor, peek_page, slot_of};
use cubecl::prelude::*;

/// Over all blocks, about what memory delivers between the last loads of one launch and the first of the next.
const BYTES: u32 = 64 << 10;

/// For the workers, which have nothing to do yet.
#[cube]
pub fn first_rows(item: &Item, args: &Args, #[comptime] block: Block) {
    let problem = comptime![args.problem];
    let key_bytes = problem.head_size * problem.cache.dtype.bytes() as u32;
    let value_bytes = block.has_values() as u32 * problem.value_size * problem.cache.dtype.bytes() as u32;
    if problem.cache.shuffled.is_none() {
        let keys = (item.tiles * block.tiles.keys).min(BYTES / (key_bytes + value_bytes));
        for n in range_stepped(UNIT_POS_X, keys, block.workers()) {
            let key = Cursor::at(item, 0u32, block).first_key() + n;
            let page = peek_page(item, key, args);
            if page < args.scalars.pages {
                let (slot, head) = (slot_of(key, args), item.kv_head);
                chip::prefetch::<Piece>(&args.slices.k, args.scalars.k.offset(page, slot, head), key_bytes);
                chip::prefetch::<Piece>(&args.slices.v, args.scalars.v.offset(page, slot, head), value_bytes);
            }
        }
    }
}
