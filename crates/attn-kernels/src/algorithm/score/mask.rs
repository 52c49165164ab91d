//! What hides keys by their place: a tensor, the windows and the request's end.

use super::position::{Keys, Row, hide_unless};
use crate::abi::{Args, Aux, Item, report};
use crate::layout::{RegisterTile, Warps, lane_row};
use attn_spec::Status;
use cubecl::prelude::*;

#[cube]
pub fn tensor(scores: &mut RegisterTile, row: &Row, keys: &Keys, item: &Item, args: &Args) {
    let mask = args.aux(Aux::Mask);
    let start = mask.row(item.request, row.head, row.query);
    #[unroll]
    for n in 0..scores.per_row {
        hide_unless(mask.bits(start, keys.place(n, item)) != 0, scores, row.held, n);
    }
}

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

/// 1 if the item's request has outgrown its mask or bias, which this reports.
#[cube]
pub fn is_outgrown(item: &Item, args: &Args) -> u32 {
    outgrows(item, args, Aux::Mask) | outgrows(item, args, Aux::Bias)
}

#[cube]
fn outgrows(item: &Item, args: &Args, #[comptime] tensor: Aux) -> u32 {
    let mut outgrown = false;
    if comptime![args.problem.has(tensor)] {
        let layout = &args.aux(tensor).layout;
        let few_rows = layout.c.last > 0 && item.q_len - 1 > layout.c.last;
        let few_columns = layout.d.last > 0 && item.key_offset + item.kv_len - 1 > layout.d.last;
        outgrown = (few_rows || few_columns || args.scalars.covers_nothing == 1) && item.kv_len > 0;
        if outgrown && UNIT_POS_X == 0 {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
    }
    outgrown as u32
}
