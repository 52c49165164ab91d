//! Asks the L2 cache for keys and values before they can be copied.

use crate::abi::{Args, Item, Piece, Problem, SecondWords};
use crate::chip::{self, Block};
use crate::kv::{Cursor, Pages, peek_page, slot_of};
use crate::layout::ThreadMap;
use cubecl::prelude::*;

/// Over all blocks, about what memory delivers between the last loads of one launch and the first of the next.
const BYTES: u32 = 64 << 10;

/// Those of a key and of its second part, as they are stored.
fn row_bytes(problem: &Problem) -> [u32; 2] {
    let [key, second] = problem.stored_sizes();
    [problem.cache.bytes(key), problem.second.bytes(second)]
}

fn has_plain_rows(problem: &Problem) -> bool {
    problem.cache.shuffled.is_none() && !problem.is_loose()
}

#[cube]
fn row(item: &Item, key: u32, page: u32, args: &Args) {
    let (problem, bytes) = comptime![(args.problem, row_bytes(&args.problem))];
    if page < args.scalars.pages {
        let (slot, head) = (slot_of(item, key, args), item.kv_head);
        chip::prefetch::<Piece>(&args.slices.k, args.scalars.k.offset(page, slot, head), comptime![bytes[0]]);
        let second = args.scalars.second.offset(page, slot, head) + problem.second.first_piece as usize;
        chip::prefetch::<Vector<u32, SecondWords>>(&args.slices.second, second, comptime![bytes[1]]);
    }
}

/// Keeps memory busy while the kernel before ends. That may still change the keys or the page table, but L2 is coherent, so at
/// worst a request is wasted. It is for the workers, which have nothing to do yet.
#[cube]
pub fn first_rows(item: &Item, args: &Args, #[comptime] block: Block) {
    if comptime![has_plain_rows(&args.problem) && args.problem.lists.is_none()] {
        let keys = (item.tiles * block.tiles.keys)
            .min(comptime![BYTES / row_bytes(&args.problem).iter().sum::<u32>()]);
        for n in range_stepped(UNIT_POS_X, keys, block.workers()) {
            let key = Cursor::at(item, 0u32, args, block).first_key() + n;
            row(item, key, peek_page(item, key, args), args);
        }
    }
}

/// For a tile of listed keys that must wait for its stage. Wide rows leave room for too few stages to hide memory's latency.
#[cube]
pub fn listed_rows(item: &Item, pages: &Pages, args: &Args, #[comptime] block: Block) {
    if comptime![has_plain_rows(&args.problem)] {
        let pass = UNIT_POS_X % pages.lookups.sharers;
        #[unroll]
        for i in 0..pages.lookups.count {
            let key = pages.key(0u32, i);
            if key < item.kv_len
                && pass + i * pages.lookups.sharers < comptime![ThreadMap::copying(block.keys.ty).passes()]
            {
                row(item, key, pages.ids[i as usize], args);
            }
        }
    }
}
