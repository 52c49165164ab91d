//! From products to scores: the soft cap, the biases and the masks.
//!
//! Sums of products are written as `fma`, so that no compiler's choice changes a batch-invariant result.

use super::args::Args;
use super::custom::{self, Pair};
use super::mass::bounded;
use super::softmax::HIDDEN;
use super::tree;
use crate::arch;
use crate::arch::fragment::{lane_row, part};
use crate::blueprint::{Blueprint, Scoring, Side};
use crate::schedule::Item;
use crate::signature::report;
use attn_spec::{LOWEST_BIAS, Status};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The loads of relative bias that a lane has in flight together. More would spill.
const BIAS_BATCH: usize = 16;

/// One of a lane's rows in a tile.
#[derive(CubeType)]
struct Row {
    /// Which of the lane's it is.
    #[cube(comptime)]
    held: usize,
    query: u32,
    head: u32,
    /// The query's position and the place of the lane's first key, both counted from the request's first key.
    position: i32,
    first_key: u32,
}

#[cube]
impl Row {
    /// How far the row's `n`th key lies before the query.
    fn distance(&self, #[comptime] n: usize, lags: &Array<u32>, #[comptime] bp: Blueprint) -> i32 {
        self.position - (self.first_key + bp.fragment().column(n)) as i32 + lags[n] as i32
    }
}

/// Makes scores of a tile's products, but for the scale if they stay [`Scoring::Raw`].
#[cube]
pub fn apply(scores: &mut Array<f32>, item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) {
    let first_key = tile * bp.tiles.keys + part(bp) * bp.fragment().run as u32;
    if bp.scoring != Scoring::Raw {
        let scale = args.scaled(args.scalars.scale, item.kv_head, Side::QueryScale, bp);
        let scale = args.scaled(scale, item.kv_head, Side::KeyScale, bp);
        #[unroll]
        for i in 0..scores.len() {
            let scaled = fma(scores[i], scale, 0.0f32);
            scores[i] = if bp.scoring == Scoring::Capped { soft_cap(scaled, args, bp) } else { scaled };
        }
    }
    let lags = tree::key_lags(first_key, item, args, bp);
    #[unroll]
    for held in 0..bp.fragment().rows {
        let (query, head) = item.query_and_head(lane_row(held, bp), bp.group);
        let position = item.position + (query - tree::lag(query, item, args, bp)) as i32;
        let row = Row { held, query, head, position, first_key };
        add_biases(scores, &row, &lags, item, args, bp);
        apply_custom(scores, &row, &lags, item, args, bp);
        apply_masks(scores, &row, &lags, item, args, bp);
    }
    if !item.is_clear(tile) {
        hide_out_of_range(scores, item, first_key, args, bp);
    }
}

/// `cap * tanh(score / cap)`. The hardware's `tanh` has 11 bits, too few once multiplied by a cap of 50.
#[cube]
fn soft_cap(score: f32, args: &Args, #[comptime] bp: Blueprint) -> f32 {
    let x = bounded(score * args.scalars.per_cap, 20u32, bp.arch);
    let falling = arch::reciprocal(arch::exp2(x * (2.0 * LOG2_E), bp.arch) + 1.0, bp.arch);
    // Near zero that difference cancels, and the series is exact to f32 even where `x` has vanished.
    let square = x * x;
    let near = fma(score * square, fma(square, 2.0f32 / 15.0, -1.0f32 / 3.0), score);
    select(square < 0.01, near, fma(falling, -2.0f32, 1.0f32) * args.scalars.cap)
}

/// This goes by the bits, since a bias may be minus infinity.
#[cube]
fn hides(bias: f32) -> bool {
    let first = comptime![LOWEST_BIAS.to_bits() + 1];
    u32::reinterpret(bias) - first <= comptime![f32::NEG_INFINITY.to_bits() - first]
}

#[cube]
fn add_biases(
    scores: &mut Array<f32>,
    row: &Row,
    lags: &Array<u32>,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let (fragment, held) = comptime![(bp.fragment(), row.held)];
    if bp.has(Side::Slopes) {
        let slope = -args.side(Side::Slopes, bp).get(row.head, 0u32, 0u32, 0u32);
        #[unroll]
        for n in 0..lags.len() {
            let at = fragment.register(held, n);
            scores[at] = fma(slope, (row.distance(n, lags, bp) as f32).abs(), scores[at]);
        }
    }
    if bp.has(Side::RelativeBias) {
        if lane_row(held, bp) < item.rows {
            add_relative_bias(scores, row, lags, item, args, bp);
        }
    }
    if bp.has(Side::Bias) {
        let bias = args.side(Side::Bias, bp);
        let start = bias.row(item.request, row.head, row.query);
        #[unroll]
        for n in 0..lags.len() {
            let at = fragment.register(held, n);
            let added = bias.number(start, item.key_offset + row.first_key + fragment.column(n));
            let was_hidden = if bp.has(Side::RelativeBias) { scores[at] == HIDDEN } else { false.runtime() };
            scores[at] = select(hides(added) || was_hidden, HIDDEN, scores[at] + added);
        }
    }
}

#[cube]
fn add_relative_bias(
    scores: &mut Array<f32>,
    row: &Row,
    lags: &Array<u32>,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let (fragment, count) = (bp.fragment(), lags.len().comptime());
    let bias = args.side(Side::RelativeBias, bp);
    #[unroll]
    for batch in 0..count.div_ceil(BIAS_BATCH) {
        let end = count.min((batch + 1) * BIAS_BATCH);
        if row.position - (row.first_key + fragment.column(end - 1)) as i32 <= bias.layout.d.last as i32 {
            let start = bias.row(item.request, item.first_token + row.query, row.head);
            #[unroll]
            for n in batch * BIAS_BATCH..end {
                let (at, distance) =
                    (fragment.register(comptime![row.held], n), row.distance(n, lags, bp) as u32);
                let added = select(distance <= bias.layout.d.last, bias.number(start, distance), 0.0f32);
                scores[at] = select(hides(added), HIDDEN, scores[at] + added);
            }
        }
    }
}

#[cube]
fn apply_custom(
    scores: &mut Array<f32>,
    row: &Row,
    lags: &Array<u32>,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    if let Some(hook) = bp.custom {
        #[unroll]
        for n in 0..lags.len() {
            let pair = Pair {
                request: item.request,
                head: row.head,
                token: item.request * args.scalars.uniform_len + item.first_token + row.query,
                query: row.query,
                position: row.position + item.key_offset as i32,
                key: item.key_offset + row.first_key + bp.fragment().column(n) - lags[n],
            };
            let at = bp.fragment().register(comptime![row.held], n);
            scores[at] = custom::apply(scores[at], &pair, &args.extras, hook);
        }
    }
}

#[cube]
fn apply_masks(
    scores: &mut Array<f32>,
    row: &Row,
    lags: &Array<u32>,
    item: &Item,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let (fragment, held) = comptime![(bp.fragment(), row.held)];
    if bp.has(Side::Mask) {
        let mask = args.side(Side::Mask, bp);
        let start = mask.row(item.request, row.head, row.query);
        #[unroll]
        for n in 0..lags.len() {
            let shown = mask.bits(start, item.key_offset + row.first_key + fragment.column(n)) != 0;
            hide_unless(shown, scores, fragment.register(held, n));
        }
    }
    if bp.has(Side::Tree) {
        let first_draft = row.first_key as i32 - item.position;
        if tree::reaches(first_draft, args, bp) {
            #[unroll]
            for n in 0..lags.len() {
                let shown = tree::shows(row.query, first_draft + fragment.column(n) as i32, item, args, bp);
                hide_unless(shown, scores, fragment.register(held, n));
            }
        }
    }
    if bp.tree_window {
        let window = &args.scalars.tree_window;
        #[unroll]
        for n in 0..lags.len() {
            let distance = row.distance(n, lags, bp);
            hide_unless(
                distance <= window.left && distance >= -window.right,
                scores,
                fragment.register(held, n),
            );
        }
    }
}

#[cube]
fn hide_unless(visible: bool, scores: &mut Array<f32>, #[comptime] at: usize) {
    scores[at] = select(visible, scores[at], HIDDEN);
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
            let visible =
                if bp.windowed && !bp.tree_window { end > column && first <= column } else { end > column };
            hide_unless(visible, scores, fragment.register(row, n));
        }
    }
}

/// 1 if the item's request has outgrown a mask or bias, which this reports.
#[cube]
pub fn outgrows(item: &Item, args: &Args, #[comptime] side: Side, #[comptime] bp: Blueprint) -> u32 {
    let mut outgrown = false;
    if bp.has(side) {
        let layout = &args.side(side, bp).layout;
        let few_rows = layout.c.last > 0 && item.q_len - 1 > layout.c.last;
        let few_columns = layout.d.last > 0 && item.key_offset + item.kv_len - 1 > layout.d.last;
        outgrown = (few_rows || few_columns || args.scalars.covers_nothing == 1) && item.kv_len > 0;
        if outgrown && UNIT_POS_X == 0 {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
    }
    outgrown as u32
}
