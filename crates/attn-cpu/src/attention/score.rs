//! From products to scores: the scale, the soft cap, the biases and the masks.
//!
//! A tile has a row for each key, so that vectors run across the queries.

use super::Problem;
use super::matrix::Matrix;
use super::request::{Request, Rows, UNBOUNDED};
use super::tree;
use crate::number::{decode_one, float_of_head, soft_cap};
use crate::slice::{along, byte_at, token_byte_at};
use attn_spec::{LOWEST_BIAS, Operands};
use std::hint::select_unpredictable;
use std::ops::Range;

/// Makes scores of the products with `keys`, which are the tile's first rows.
#[inline(always)]
pub fn apply(scores: &mut Matrix, scale: f32, keys: Range<usize>, rows: Rows, problem: &Problem) {
    let (stride, all) = (scores.stride, scores.numbers_mut());
    let mut all = &mut all[..keys.len() * stride];
    match problem.config.soft_cap {
        Some(cap) => all.iter_mut().for_each(|score| *score = soft_cap(*score * scale, cap)),
        None => all.iter_mut().for_each(|score| *score *= scale),
    }
    for run in rows.runs(keys) {
        let own;
        (own, all) = all.split_at_mut(run.len() * stride);
        apply_by_place(own, stride, run, rows, problem);
    }
}

/// The biases and the masks, for neighbouring `keys`.
#[inline(always)]
fn apply_by_place(all: &mut [f32], stride: usize, keys: Range<usize>, rows: Rows, problem: &Problem) {
    let Operands { relative_bias, distance_bias, alibi_slopes, bias, mask, tree_mask, .. } =
        &problem.operands;
    let has_options = [relative_bias, distance_bias, alibi_slopes, bias, mask, tree_mask]
        .iter()
        .any(|option| option.is_some());
    let [first, last] = rows.outer_windows();
    if !has_options && keys.start >= last.start && keys.end <= first.end {
        return;
    }
    for row in 0..rows.len {
        let (query, head) = rows.query_and_head(row);
        let window = &rows.request.windows[query];
        let [start, end] = [window.start, window.end].map(|key| key.clamp(keys.start, keys.end));
        let mut own = Scores { all: &mut all[row..], stride, first_key: keys.start };
        own.hide(keys.start..start, |_| true);
        own.hide(end..keys.end, |_| true);
        if has_options && start < end {
            apply_options(own, start..end, rows.request, [query, head], problem);
        }
    }
}

/// One query and head's scores in a tile.
struct Scores<'a> {
    all: &'a mut [f32],
    stride: usize,
    first_key: usize,
}

impl Scores<'_> {
    #[inline(always)]
    fn change(&mut self, keys: Range<usize>, change: impl Fn(usize, f32) -> f32) {
        for key in keys {
            let score = &mut self.all[(key - self.first_key) * self.stride];
            *score = change(key, *score);
        }
    }

    #[inline(always)]
    fn add(&mut self, keys: Range<usize>, bias: impl Fn(usize) -> f32) {
        self.change(keys, |key, score| {
            let bias = bias(key);
            select_unpredictable(
                bias < LOWEST_BIAS || score == f32::NEG_INFINITY,
                f32::NEG_INFINITY,
                score + bias,
            )
        });
    }

    #[inline(always)]
    fn hide(&mut self, keys: Range<usize>, is_hidden: impl Fn(usize) -> bool) {
        self.change(keys, |key, score| select_unpredictable(is_hidden(key), f32::NEG_INFINITY, score));
    }
}

fn apply_options(
    mut scores: Scores,
    keys: Range<usize>,
    request: &Request,
    [query, head]: [usize; 2],
    Problem { config, operands, .. }: &Problem,
) {
    let lengths = &request.lengths;
    let (token, position) =
        (lengths.tokens.start + query, request.position_of(lengths.position + query as i64));
    let distance = |key: usize| position - request.position_of(lengths.place_of(key));
    let between = |start: i64, end: i64| {
        let [start, end] = [start, end].map(|place| lengths.keys_before(place).clamp(keys.start, keys.end));
        start..end
    };
    let by_key = |tensor| {
        let at = along(tensor, byte_at(tensor, &[lengths.number, head, query, lengths.key_offset]));
        move |key| at(lengths.place_of(key) as usize)
    };

    if let Some(slopes) = &operands.alibi_slopes {
        let slope = float_of_head(slopes, lengths.number, head);
        scores.change(keys.clone(), |key, score| score - slope * distance(key).abs() as f32);
    }
    if let Some(table) = operands.relative_bias.as_ref().filter(|table| !table.is_empty()) {
        let at = along(table, token_byte_at(table, 2, token, [head, 0]));
        let extent = table.shape[table.shape.len() - 1].min(UNBOUNDED) as i64;
        scores.add(between(position + 1 - extent, i64::MAX), |key| match distance(key) {
            near if (0..extent).contains(&near) => decode_one(table.dtype, at(near as usize)),
            _ => 0.0,
        });
    }
    if let Some(table) = &operands.distance_bias {
        let (at, extent) = (along(table, byte_at(table, &[head])), table.shape[1] as i64 / 2);
        scores.add(keys.clone(), |key| {
            decode_one(table.dtype, at((extent - distance(key).clamp(-extent, extent)) as usize))
        });
    }
    if let Some(bias) = &operands.bias {
        let at = by_key(bias);
        scores.add(keys.clone(), |key| decode_one(bias.dtype, at(key)));
    }
    if let Some(mask) = &operands.mask {
        let at = by_key(mask);
        scores.hide(keys.clone(), |key| at(key)[0] == 0);
    }
    if let Some(tree) = operands.tree_mask.as_ref().filter(|tree| !tree.is_empty()) {
        let (hides, drafts) = (tree::hides(tree, token), tree::width(tree).min(UNBOUNDED) as i64);
        let draft = |key: usize| (lengths.place_of(key) - lengths.position) as usize;
        scores.hide(between(lengths.position, lengths.position + drafts), |key| hides(draft(key)));
        if config.is_local() && request.has_lags() {
            let reach = lengths.reach(config, position);
            scores.hide(keys.clone(), |key| !reach.contains(&(position - distance(key))));
        }
    }
}
