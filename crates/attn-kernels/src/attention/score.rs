//! From products to scores: the soft cap, the bias and the masks.

use super::args::Args;
use crate::arch::fragment::{lane_row, part};
use crate::arch::{self, Arch};
use crate::blueprint::{Blueprint, Scoring};
use crate::number::element;
use crate::schedule::Item;
use crate::signature::report;
use attn_spec::Status;
use cubecl::prelude::*;

/// The loads of bias that a lane has in flight together. More would spill.
const BIAS_BATCH: usize = 16;

#[cube]
pub fn apply(scores: &mut Array<f32>, item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) {
    let first_key = tile * bp.tiles.keys + part(bp) * bp.fragment().run as u32;
    if bp.scoring != Scoring::Raw {
        #[unroll]
        for i in 0..scores.len() {
            let scaled = scores[i] * args.scalars.scores_per_product;
            scores[i] = if bp.scoring == Scoring::Capped { tanh(scaled, bp.arch) } else { scaled };
        }
    }
    if bp.bias_type.is_some() {
        add_bias(scores, item, first_key, args, bp);
    }
    if bp.masked {
        hide_masked(scores, item, first_key, args, bp);
    }
    if !item.is_clear(tile) {
        hide_out_of_range(scores, item, first_key, args, bp);
    }
}

/// The hardware's approximation has 11 bits, too few once multiplied by a cap of 50.
#[cube]
fn tanh(x: f32, #[comptime] arch: Arch) -> f32 {
    let far = 1.0 - 2.0 / (arch::exp2(x * (2.0 * std::f32::consts::LOG2_E), arch) + 1.0);
    // Near zero that difference cancels, and the series is exact to f32.
    let square = x * x;
    let near = x + x * square * (square * (2.0f32 / 15.0) - 1.0f32 / 3.0);
    select(square < 0.01, near, far)
}

#[cube]
fn position_of(item: &Item, #[comptime] row: usize, #[comptime] bp: Blueprint) -> i32 {
    item.position + item.query_and_head(lane_row(row, bp), bp.group).0 as i32
}

#[cube]
fn hide_out_of_range(
    scores: &mut Array<f32>,
    item: &Item,
    first_key: u32,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    #[unroll]
    for row in 0..fragment.rows {
        let position = position_of(item, row, bp);
        let first = args.scalars.window.first_key(position) as i32 - first_key as i32;
        let end = args.scalars.window.end_key(position, item.kv_len) as i32 - first_key as i32;
        #[unroll]
        for n in 0..scores.len().comptime() / fragment.rows {
            let column = fragment.column(n) as i32;
            let visible = if bp.windowed { end > column && first <= column } else { end > column };
            let at = fragment.register(row, n);
            scores[at] = select(visible, scores[at], f32::NEG_INFINITY);
        }
    }
}

#[cube]
fn add_bias(scores: &mut Array<f32>, item: &Item, first_key: u32, args: &Args, #[comptime] bp: Blueprint) {
    let fragment = bp.fragment();
    let dtype = bp.bias_type.unwrap();
    let per_word = 4 / dtype.bytes() as u32;
    let count = scores.len().comptime() / fragment.rows;
    #[unroll]
    for row in 0..fragment.rows {
        let farthest = position_of(item, row, bp) - first_key as i32;
        #[unroll]
        for batch in 0..count.div_ceil(BIAS_BATCH) {
            let end = count.min((batch + 1) * BIAS_BATCH);
            let nearest = farthest - fragment.column(end - 1) as i32;
            if nearest < args.scalars.bias_extent as i32 && lane_row(row, bp) < item.rows {
                let start = args.scalars.bias.row(item, lane_row(row, bp), bp.group);
                let (first_word, skipped) = (start / per_word as usize, start as u32 % per_word);
                #[unroll]
                for n in batch * BIAS_BATCH..end {
                    let distance = (farthest - fragment.column(n) as i32) as u32;
                    let covered = distance < args.scalars.bias_extent;
                    let at = skipped + select(covered, distance, 0u32);
                    let bias = element(
                        args.slices.bias[first_word + (at / per_word) as usize],
                        at % per_word,
                        dtype,
                    );
                    scores[fragment.register(row, n)] +=
                        select(covered, bias * args.scalars.scores_per_one, 0.0f32);
                }
            }
        }
    }
}

#[cube]
fn hide_masked(scores: &mut Array<f32>, item: &Item, first_key: u32, args: &Args, #[comptime] bp: Blueprint) {
    let fragment = bp.fragment();
    #[unroll]
    for row in 0..fragment.rows {
        let (query, head) = item.query_and_head(lane_row(row, bp), bp.group);
        let start = args.scalars.mask.offset(item.request, query.min(args.scalars.mask_queries - 1), head);
        #[unroll]
        for n in 0..scores.len().comptime() / fragment.rows {
            let key = (first_key + fragment.column(n)).min(args.scalars.mask_keys - 1);
            let byte = start + key as usize * args.scalars.mask_key_stride as usize;
            let shown = (args.slices.mask[byte / 4] >> ((byte % 4) as u32 * 8)) & 0xff != 0;
            let at = fragment.register(row, n);
            scores[at] = select(shown, scores[at], f32::NEG_INFINITY);
        }
    }
}

/// Reports a request that has outgrown the mask, whose last row or column then stood in for the rest.
#[cube]
pub fn check_mask(item: &Item, args: &Args, #[comptime] bp: Blueprint) {
    if bp.masked {
        let last_query = item.query_and_head(item.rows, bp.group).0;
        let outgrown = last_query >= args.scalars.mask_queries || item.kv_len > args.scalars.mask_keys;
        if outgrown && item.tiles > 0 && UNIT_POS_X == 0 {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
    }
}
