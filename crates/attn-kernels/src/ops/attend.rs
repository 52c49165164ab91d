//! The attention kernel, and those that may come before and after it: the survey of its tiles, and the merge of its splits.

use crate::abi::{Args, Item};
use crate::algorithm::{merge_share, survey_unit};
use crate::chip::{self, Arch, Block};
use crate::layout::Smem;
use crate::pipeline::{cooperative, queue, specialised};
use cubecl::prelude::*;

/// A persistent block that runs work items until none is left.
#[cube]
pub fn attend(args: &mut Args, #[comptime] block: Block) {
    chip::allow_all_registers(block.arch);
    chip::declare_attention(block);
    let mut smem = chip::shared_memory(block);
    chip::hold_matrices(&mut smem, block);
    queue::post_first(args, &mut smem, block);
    if block.arch.producers > 0 {
        specialised::run(args, &mut smem, block);
    } else {
        cooperative::run(args, &mut smem, block);
    }
}

#[cube]
pub fn survey_all(args: &mut Args, #[comptime] block: Block) {
    chip::allow_all_registers(block.arch);
    let count = args.slices.items[0].extract(0usize);
    for index in range_stepped(CUBE_POS_X, args.scalars.item_capacity, CUBE_COUNT_X) {
        survey_unit(&Item::listed(&args.slices.items, index), index < count, args, block);
    }
    chip::report_cut_loops(&args.slices.status, block.arch);
    if block.arch.has_pdl {
        chip::flush_writes();
    }
}

#[cube]
pub fn merge_all(args: &mut Args, #[comptime] arch: Arch) {
    chip::allow_all_registers(arch);
    if arch.has_pdl {
        chip::admit_next_kernel();
    }
    let mut smem = Smem::new(1u32, 4u32, comptime![(1, 1)], 0u32);
    for index in range_stepped(CUBE_POS_X, args.slices.items[0].extract(0usize), CUBE_COUNT_X) {
        let item = Item::listed(&args.slices.items, index);
        if item.whole + item.is_prefix == 0 {
            await_attention(arch);
            merge_share(&item, args, &mut smem, arch);
        }
    }
    // The next kernel waits only for this one.
    await_attention(arch);
    chip::report_cut_loops(&args.slices.status, arch);
}

#[cube]
fn await_attention(#[comptime] arch: Arch) {
    if arch.has_pdl {
        chip::await_previous_kernel();
    }
}
