//! One warpgroup copies, running ahead across work items, while others compute. With a narrow cache a third
//! kind stands between them.

mod expand;
mod in_order;
mod overlapped;
mod prefetch;
mod produce;
mod rings;

use super::queue;
use crate::abi::Args;
use crate::chip::{self, Block, Role, WARPGROUP};
use crate::layout::Smem;
use cubecl::prelude::*;
use rings::Rings;

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let rings = Rings::new(args, smem, block);
    let (warpgroup, consumers) = (chip::warpgroup_index(), block.workers() / WARPGROUP);
    // So far only the plan has been read. Admitting the next kernel after the wait keeps at most one ahead.
    if warpgroup < consumers {
        prefetch::first_rows(&queue::item(0u32, smem, block), args, block);
    }
    chip::await_previous_kernel();
    chip::admit_next_kernel();
    if warpgroup < consumers {
        chip::assume_role(Role::Consumer, block);
        chip::start_turns(block);
        if block.tiles.overlapped {
            overlapped::run(&rings, args, smem, block);
        } else {
            in_order::run(&rings, args, smem, block);
        }
    } else if warpgroup == block.threads() / WARPGROUP - 1 {
        chip::assume_role(Role::Producer, block);
        produce::run(&rings, args, smem, block);
    } else if block.expanders() > 0 {
        chip::assume_role(Role::Expander, block);
        expand::run(&rings, warpgroup - consumers, smem, block);
    }
}
