//! From products to scores: the soft cap, the biases and the masks.
//!
//! Sums of products are written as `fma`, so that no compiler's choice changes a batch-invariant result.

use super::args::Args;
use super::custom::{self, Pair};
use crate::arch::fragment::{lane_row, part};
use crate::arch::{self, Arch};
use crate::blueprint::{Blueprint, Scoring, Side};
use crate::schedule::Item;
use crate::signature::report;
use attn_spec::Status;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The loads of relative bias that a lane has in flight together. More would spill.
const BIAS_BATCH: usize = 16;

/// Gives the positive factor that makes the scores base-2 exponents.
#[cube]
pub fn apply(scores: &mut Array<f32>, item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) -> f32 {
    let first_key = tile * bp.tiles.keys + part(bp) * bp.fragment().run as u32;
    if bp.scoring != Scoring::Raw {
        let scale = args.scaled(args.scalars.scale, item.kv_head, Side::QueryScale, bp);
        let scale = args.scaled(scale, item.kv_head, Side::KeyScale, bp);
        #[unroll]
        for i in 0..scores.len() {
            let scaled = scores[i] * scale;
            scores[i] =
                if bp.scoring == Scoring::Capped { tanh(scaled, bp.arch) * args.scalars.cap } else { scaled };
        }
    }
    #[unroll]
    for row in 0..bp.fragment().rows {
        let (query, head) = item.query_and_head(lane_row(row, bp), bp.group);
        let first = Pair {
            request: item.request,
            head,
            token: item.request * args.scalars.uniform_len + item.first_token + query,
            query,
            position: item.position + (item.key_offset + query) as i32,
            key: item.key_offset + first_key,
        };
        apply_options(scores, row, &first, item, args, bp);
    }
    if !item.is_clear(tile) {
        hide_out_of_range(scores, item, first_key, args, bp);
    }
    if bp.scoring == Scoring::Raw { args.scalars.scale } else { 1.0f32.runtime() }
}

/// The hardware's approximation has 11 bits, too few once multiplied by a cap of 50.
#[cube]
fn tanh(x: f32, #[comptime] arch: Arch) -> f32 {
    let far = 1.0 - 2.0 / (arch::exp2(x * (2.0 * LOG2_E), arch) + 1.0);
    // Near zero that difference cancels, and the series is exact to f32.
    let square = x * x;
    let near = fma(x * square, fma(square, 2.0f32 / 15.0, -1.0f32 / 3.0), x);
    select(square < 0.01, near, far)
}

/// For one of a lane's rows, whose first score belongs to `first`.
#[cube]
fn apply_options(
    scores: &mut Array<f32>,
    #[comptime] row: usize,
    first: &Pair,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    let count = scores.len().comptime() / fragment.rows;
    if bp.has(Side::RelativeBias) {
        if lane_row(row, bp) < item.rows {
            add_relative_bias(scores, row, first, item, args, bp);
        }
    }
    if bp.has(Side::Slopes) {
        let slope = args.side(Side::Slopes, bp).get(first.head, 0u32, 0u32, 0u32) * -LOG2_E;
        #[unroll]
        for n in 0..count {
            let distance = (first.position - (first.key + fragment.column(n)) as i32) as f32;
            scores[fragment.register(row, n)] = fma(slope, distance.abs(), scores[fragment.register(row, n)]);
        }
    }
    if bp.has(Side::Bias) {
        let bias = args.side(Side::Bias, bp);
        let start = bias.row(first.request, first.head, first.query);
        #[unroll]
        for n in 0..count {
            let at = fragment.register(row, n);
            scores[at] = fma(bias.number(start, first.key + fragment.column(n)), LOG2_E, scores[at]);
        }
    }
    if let Some(hook) = bp.custom {
        #[unroll]
        for n in 0..count {
            let pair = Pair {
                request: first.request,
                head: first.head,
                token: first.token,
                query: first.query,
                position: first.position,
                key: first.key + fragment.column(n),
            };
            let at = fragment.register(row, n);
            scores[at] = custom::apply(scores[at], &pair, &args.extras, hook, bp.arch);
        }
    }
    if bp.has(Side::Mask) {
        let mask = args.side(Side::Mask, bp);
        let start = mask.row(first.request, first.head, first.query);
        #[unroll]
        for n in 0..count {
            hide_unless(
                mask.bits(start, first.key + fragment.column(n)) != 0,
                scores,
                fragment.register(row, n),
                bp,
            );
        }
    }
    if bp.has(Side::Tree) {
        hide_other_branches(scores, row, first, item, args, bp);
    }
}

#[cube]
fn hide_unless(visible: bool, scores: &mut Array<f32>, #[comptime] at: usize, #[comptime] bp: Blueprint) {
    scores[at] = select(visible, scores[at], arch::minus_infinity(bp.arch));
}

#[cube]
fn add_relative_bias(
    scores: &mut Array<f32>,
    #[comptime] row: usize,
    first: &Pair,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    let count = scores.len().comptime() / fragment.rows;
    let bias = args.side(Side::RelativeBias, bp);
    let farthest = first.position - first.key as i32;
    #[unroll]
    for batch in 0..count.div_ceil(BIAS_BATCH) {
        let end = count.min((batch + 1) * BIAS_BATCH);
        if farthest - fragment.column(end - 1) as i32 <= bias.layout.d.last as i32 {
            let start = bias.row(item.request, item.first_token + first.query, first.head);
            #[unroll]
            for n in batch * BIAS_BATCH..end {
                let distance = (farthest - fragment.column(n) as i32) as u32;
                let added = select(distance <= bias.layout.d.last, bias.number(start, distance), 0.0f32);
                scores[fragment.register(row, n)] = fma(added, LOG2_E, scores[fragment.register(row, n)]);
            }
        }
    }
}

#[cube]
fn hide_other_branches(
    scores: &mut Array<f32>,
    #[comptime] row: usize,
    first: &Pair,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    let tree = args.side(Side::Tree, bp);
    let first_draft = first.key as i32 - (first.position - first.query as i32);
    if first_draft > -(bp.tiles.keys as i32) && first_draft >> 5 <= tree.layout.d.last as i32 {
        let start = tree.row(item.request, item.first_token + first.query, 0u32);
        #[unroll]
        for n in 0..scores.len().comptime() / fragment.rows {
            let draft = first_draft + fragment.column(n) as i32;
            let word = (draft >> 5) as u32;
            let shown = (tree.bits(start, word) >> (draft as u32 % 32)) & 1 == 1;
            hide_unless(shown || word > tree.layout.d.last, scores, fragment.register(row, n), bp);
        }
    }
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
        let position = item.position + item.query_and_head(lane_row(row, bp), bp.group).0 as i32;
        let first = args.scalars.window.first_key(position) as i32 - first_key as i32;
        let end = args.scalars.window.end_key(position, item.kv_len) as i32 - first_key as i32;
        #[unroll]
        for n in 0..scores.len().comptime() / fragment.rows {
            let column = fragment.column(n) as i32;
            let visible = if bp.windowed { end > column && first <= column } else { end > column };
            hide_unless(visible, scores, fragment.register(row, n), bp);
        }
    }
}

/// Reports a request that has outgrown a mask or bias, whose last row or column then stood in for the rest.
#[cube]
pub fn check_cover(item: &Item, args: &Args, #[comptime] side: Side, #[comptime] bp: Blueprint) {
    if bp.has(side) {
        let layout = &args.side(side, bp).layout;
        let few_rows = layout.c.last > 0 && item.query_and_head(item.rows, bp.group).0 > layout.c.last;
        let few_columns = layout.d.last > 0 && item.key_offset + item.kv_len - 1 > layout.d.last;
        if (few_rows || few_columns) && item.kv_len > 0 && UNIT_POS_X == 0 {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
    }
}
