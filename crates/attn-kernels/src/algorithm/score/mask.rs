//! What hides keys by their place: a tensor, the windows, the chunks and the request's end.

use super::grid::Elements;
use super::position::{Keys, Row, hide_unless};
use crate::abi::{Args, Item};
use crate::chip::{self, Block};
use crate::kv::{Cursor, Owner, listed};
use crate::layout::{RegisterTile, lane, lane_row};
use cubecl::prelude::*;

#[cube]
pub fn tensor(scores: &mut RegisterTile, row: &Row, mask: &Elements) {
    #[unroll]
    for n in 0..scores.per_row {
        hide_unless(mask.is_true(n), scores, row.held, n);
    }
}

/// Whether [`window`] may hide any of a tile's keys from this warp.
#[cube]
pub fn may_hide(tile: &Cursor, item: &Item, args: &Args, #[comptime] block: Block) -> bool {
    if block.scatters {
        let (keys, lanes) = (block.tiles.keys, block.warps.fragment.lanes);
        let mut is_unclear = false;
        #[unroll]
        for n in 0..keys.div_ceil(lanes) {
            let key = listed(item, tile.first_key() + (lane(block.warps) + n * lanes) % keys, 1u32, args);
            is_unclear |= key - tile.first_clear >= tile.clear_tiles;
        }
        chip::may_hold_in_warp(is_unclear, block.arch)
    } else {
        tile.needs_mask()
    }
}

/// For all of a lane's rows.
#[cube]
pub fn window(scores: &mut RegisterTile, keys: &Keys, item: &Item, args: &Args, #[comptime] block: Block) {
    let (has_left, warps) = comptime![(args.problem.windowed && !args.problem.tree_window, block.warps)];
    // Only a left window hides anything of a shared prefix.
    let block = comptime![Block { shares_prefixes: block.shares_prefixes && has_left, ..block }];
    #[unroll]
    for held in 0..warps.fragment.rows {
        let owner = Owner::of(item, lane_row(held, warps), args, block);
        let position = owner.position + owner.query as i32;
        let first = args.first_key(item, position) as i32 - keys.first_key as i32;
        let end = args.end_key(item, owner.request, position) as i32 - keys.first_key as i32;
        #[unroll]
        for n in 0..scores.per_row {
            let column = keys.number(n) as i32;
            hide_unless(
                if has_left { end > column && first <= column } else { end > column },
                scores,
                held,
                n,
            );
        }
    }
}
