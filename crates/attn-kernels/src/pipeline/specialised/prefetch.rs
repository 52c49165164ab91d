//! Keeps memory busy while the kernel before ends, by asking the L2 cache for a block's first keys and values.
//!
//! That kernel may still change them, or the page table. L2 is coherent, so at worst a request is wasted.

use crate::abi::{Args, Item, Piece, SecondWords};
use crate::chip::{self, Block};
use crate::kv::{Cursor, peek_page, slot_of};
use cubecl::prelude::*;

/// Over all blocks, about what memory delivers between the last loads of one launch and the first of the next.
const BYTES: u32 = 64 << 10;

/// For the workers, which have nothing to do yet.
#[cube]
pub fn first_rows(item: &Item, args: &Args, #[comptime] block: Block) {
    let problem = comptime![args.problem];
    let sizes = comptime![problem.stored_sizes()];
    let (key_bytes, second_bytes) =
        comptime![(problem.cache.bytes(sizes[0]), problem.second.bytes(sizes[1]))];
    if problem.cache.shuffled.is_none()
        && !problem.cache.has_group_scales
        && !problem.is_loose()
        && problem.lists.is_none()
    {
        let keys = (item.tiles * block.tiles.keys).min(BYTES / (key_bytes + second_bytes));
        for n in range_stepped(UNIT_POS_X, keys, block.workers()) {
            let key = Cursor::at(item, 0u32, args, block).first_key() + n;
            let page = peek_page(item, key, args);
            if page < args.scalars.pages {
                let (slot, head) = (slot_of(item, key, args), item.kv_head);
                chip::prefetch::<Piece>(&args.slices.k, args.scalars.k.offset(page, slot, head), key_bytes);
                chip::prefetch::<Vector<u32, SecondWords>>(
                    &args.slices.second,
                    args.scalars.second.offset(page, slot, head),
                    second_bytes,
                );
            }
        }
    }
}
