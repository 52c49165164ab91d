//! Every thread both copies and computes.

mod copies;
mod in_step;
mod staggered;

use super::queue;
use crate::abi::Args;
use crate::algorithm::Attention;
use crate::chip::{self, Block};
use crate::kv::{copy_queries, hold_queries};
use crate::layout::{Smem, Tile};
use copies::Copies;
use cubecl::prelude::*;

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let mut turn = 0u32;
    let mut ticket = CUBE_POS_X - CUBE_COUNT_X;
    loop {
        sync_cube();
        let item = queue::uniform_item(turn, smem, block);
        if item.is_end() {
            break;
        }
        if !block.arch.has_independent_warps {
            smem.item_rows = item.rows;
        }
        let mut attention = Attention::new(args, block);
        let mut copies = Copies::start(&item, turn, args, smem, block);
        let q = Tile::staged(0u32, block.queries);
        if block.queries.ty.is_held {
            hold_queries(&item, &q, args, smem, block);
        } else {
            copy_queries(&item, &q, args, smem, block);
        }
        chip::start_item(smem, block);
        if block.staggers {
            staggered::walk(&mut attention, &mut copies, &q, &item, args, smem);
        } else {
            in_step::walk(&mut attention, &mut copies, &q, &item, args, smem);
        }
        ticket = queue::draw(turn, ticket, args, smem, block);
        queue::post_next(turn, ticket, args, smem, block);
        attention.finish(&queue::uniform_item(turn, smem, block), args, smem);
        turn += 1;
    }
    chip::report_cut_loops(&args.slices.status, block.arch);
}
