//! The attention kernel, and the one that merges its splits where it cannot.

use crate::abi::{Args, ITEM_CHUNKS, Item};
use crate::algorithm::merge_splits;
use crate::chip::{self, Block};
use crate::layout::Smem;
use crate::pipeline::{cooperative, queue, specialised};
use cubecl::prelude::*;

/// A persistent block that runs work items until none is left.
#[cube]
pub fn attend(args: &mut Args, #[comptime] block: Block) {
    chip::allow_all_registers(block.arch);
    chip::declare_attention(block);
    let mut smem = Smem::new(block.chunks, block.words);
    queue::post_first(args, &mut smem, block);
    if block.arch.producers > 0 {
        specialised::run(args, &mut smem, block);
    } else {
        cooperative::run(args, &mut smem, block);
    }
}

#[cube]
pub fn merge_all(args: &mut Args, #[comptime] block: Block) {
    for index in range_stepped(CUBE_POS_X, args.slices.items[0].extract(0usize), CUBE_COUNT_X) {
        let item = Item::read(&args.slices.items, (index as usize + 1) * ITEM_CHUNKS as usize);
        if item.whole == 0 && item.split == 0 {
            merge_splits(&item, args, block);
        }
    }
    chip::report_cut_loops(&args.slices.status, block.arch);
}
