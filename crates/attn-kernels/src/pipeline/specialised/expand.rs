//! The expanders' loop.

use super::rings::Rings;
use crate::chip::{self, Block};
use crate::{kv::expand_tile, layout::Smem, pipeline::queue};
use cubecl::prelude::*;

#[cube]
pub fn run(rings: &Rings, expander: u32, smem: &mut Smem, #[comptime] block: Block) {
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        if block.queries.ty.expands_late() {
            if expander == 0 {
                expand_tile(&rings.q.acquire_pieces(turn), smem, block);
                rings.q.publish_expanded(turn);
            }
        }
        rings.q.acquire(turn);
        let item = queue::item(turn, smem, block);
        let (is_end, end) = (item.is_end(), step + chip::uniform(item.tiles));
        rings.q.release(turn);
        if is_end {
            break;
        }
        while step < end {
            if block.keys.ty.expands_late() {
                if expander == 0 {
                    expand_tile(&rings.k.acquire_pieces(step), smem, block);
                    rings.k.publish_expanded(step);
                }
            }
            if block.has_values() && block.values.ty.expands_late() {
                if expander == block.expanders() - 1 {
                    expand_tile(&rings.v.acquire_pieces(step), smem, block);
                    rings.v.publish_expanded(step);
                }
            }
            step += 1;
        }
        turn += 1;
    }
}
