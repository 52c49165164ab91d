//! Keeps memory busy while the kernel before ends, by asking the L2 cache for a block's first keys and values.
//!
//! That kernel may still change them, or the page table. L2 is coherent, so at worst a request is wasted.

use crate::arch::hopper;
use crate::attention::args::Args;
use crate::attention::source::{are_readable, slot_of};
use crate::blueprint::Blueprint;
use crate::cache::PieceWords;
use crate::schedule::Item;
use crate::signature::NOWHERE;
use cubecl::prelude::*;

/// Over all blocks, about what memory delivers between the last loads of one launch and the first of the next.
const BYTES: u32 = 64 << 10;

/// For the workers, which have nothing to do yet.
#[cube]
pub fn first_rows(item: &Item, args: &Args, #[comptime] bp: Blueprint) {
    let key_bytes = bp.head_size * bp.cache.dtype.bytes() as u32;
    let value_bytes = !bp.values_in_keys as u32 * bp.value_size * bp.cache.dtype.bytes() as u32;
    if bp.cache.shuffled.is_none() {
        let keys = (item.tiles * bp.tiles.keys).min(BYTES / (key_bytes + value_bytes));
        for n in range_stepped(UNIT_POS_X, keys, bp.workers()) {
            let key = item.first_tile * bp.tiles.keys + n;
            let page = page_of(item, key, args, bp);
            if page < args.scalars.pages {
                let (slot, head) = (slot_of(key, bp), item.kv_head);
                hopper::prefetch::<PieceWords>(
                    &args.slices.k,
                    args.scalars.k.offset(page, slot, head),
                    key_bytes,
                );
                hopper::prefetch::<PieceWords>(
                    &args.slices.v,
                    args.scalars.v.offset(page, slot, head),
                    value_bytes,
                );
            }
        }
    }
}

#[cube]
fn page_of(item: &Item, key: u32, args: &Args, #[comptime] bp: Blueprint) -> u32 {
    let mut page = NOWHERE.runtime();
    if are_readable(item, key, 1u32, args, bp) {
        page = if let Some(paging) = bp.paging {
            let entry = (item.first_entry + key / paging.page_size) as usize;
            hopper::peek(&args.slices.table, entry * (1 + paging.wide as usize))
        } else {
            item.request
        };
    }
    page
}
