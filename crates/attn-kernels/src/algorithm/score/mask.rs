//! What hides keys by their place: the windows and the request's end.

use super::position::{Keys, hide_unless};
use crate::abi::{Args, Item};
use crate::layout::{RegisterTile, Warps, lane_row};
use cubecl::prelude::*;

/// For all of a lane's rows.
#[cube]
pub fn window(scores: &mut RegisterTile, keys: &Keys, item: &Item, args: &Args, #[comptime] warps: Warps) {
    let has_left = comptime![args.problem.windowed && !args.problem.tree_window];
    #[unroll]
    for held in 0..warps.fragment.rows {
        let position =
            item.position + item.query_and_head(lane_row(held, warps), args.problem.group).0 as i32;
        let first = args.scalars.window.first_key(position) as i32 - keys.first as i32;
        let end = args.scalars.window.end_key(position, item.kv_len) as i32 - keys.first as i32;
        #[unroll]
        for n in 0..scores.per_row {
            let column = warps.fragment.column(n) as i32;
            hide_unless(
                if has_left { end > column && first <= column } else { end > column },
                scores,
                held,
                n,
            );
        }
    }
}
