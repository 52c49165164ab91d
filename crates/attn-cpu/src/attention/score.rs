//! From products to base-2 exponents: the scale, the soft cap, the biases and the masks.
//!
//! A tile has a row for each key, so that vectors run across the queries.

use super::Problem;
use super::matrix::Matrix;
use super::request::{Request, Rows, UNBOUNDED};
use crate::number::{decode_one, float_at, tanh};
use crate::slice::{Host, byte_at, token_byte_at};
use attn_spec::Operands;
use std::f32::consts::LOG2_E;
use std::hint::select_unpredictable;
use std::ops::Range;

/// Makes exponents of the products with `keys`, which are the tile's first rows.
#[inline(always)]
pub fn apply(scores: &mut Matrix, scale: f32, keys: Range<usize>, rows: Rows, problem: &Problem) {
    let Problem { config, operands, .. } = problem;
    let (stride, all) = (scores.stride, scores.numbers_mut());
    let all = &mut all[..keys.len() * stride];
    match config.soft_cap {
        Some(cap) => all.iter_mut().for_each(|score| *score = tanh(*score * (scale / cap)) * (cap * LOG2_E)),
        None => all.iter_mut().for_each(|score| *score *= scale * LOG2_E),
    }
    let Operands { relative_bias, alibi_slopes, bias, mask, tree_mask, .. } = operands;
    let has_options =
        [relative_bias, alibi_slopes, bias, mask, tree_mask].iter().any(|option| option.is_some());
    let [first, last] = rows.outer_windows(config);
    if !has_options && keys.start >= last.start && keys.end <= first.end {
        return;
    }
    for row in 0..rows.len {
        let (query, head) = rows.query_and_head(row);
        let window = rows.request.window(config, query);
        let [start, end] = [window.start, window.end].map(|key| key.clamp(keys.start, keys.end));
        let mut own = Scores { all: &mut all[row..], stride, first_key: keys.start };
        own.hide(keys.start..start, |_| true);
        own.hide(end..keys.end, |_| true);
        if has_options && start < end {
            apply_options(own, start..end, rows.request, [query, head], operands);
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
        self.change(keys, |key, score| score + bias(key) * LOG2_E);
    }

    #[inline(always)]
    fn hide(&mut self, keys: Range<usize>, is_hidden: impl Fn(usize) -> bool) {
        self.change(keys, |key, score| select_unpredictable(is_hidden(key), f32::NEG_INFINITY, score));
    }
}

/// The bytes from each element of a tensor's last axis on, in the row at the byte `start`.
#[inline(always)]
fn along<'a>(tensor: &Host<'a>, start: usize) -> impl Fn(usize) -> &'a [u8] {
    let last = tensor.shape.len() - 1;
    let step = if tensor.shape[last] > 1 { tensor.strides[last] * tensor.dtype.bytes() } else { 0 };
    move |at| &tensor.buffer[start + at * step..]
}

fn apply_options(
    mut scores: Scores,
    keys: Range<usize>,
    request: &Request,
    [query, head]: [usize; 2],
    operands: &Operands<&[u8]>,
) {
    let (token, position) = (request.first_token + query, request.position + query as i64);
    let between = |start: i64, end: i64| {
        let [start, end] = [start, end].map(|key| key.clamp(keys.start as i64, keys.end as i64) as usize);
        start..end
    };
    let by_key = |tensor| along(tensor, byte_at(tensor, &[request.index, head, query, request.key_offset]));
    let extent = |tensor: &Host| tensor.shape[tensor.shape.len() - 1].min(UNBOUNDED) as i64;

    if let Some(table) = operands.relative_bias.as_ref().filter(|table| !table.is_empty()) {
        let at = along(table, token_byte_at(table, 2, token, [head, 0]));
        scores.add(between(position + 1 - extent(table), position + 1), |key| {
            decode_one(table.dtype, at((position - key as i64) as usize))
        });
    }
    if let Some(slopes) = &operands.alibi_slopes {
        let slope = float_at(slopes, &[head]);
        scores.add(keys.clone(), |key| -slope * (position - key as i64).abs() as f32);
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
        let (word_at, bits) = (along(tree, token_byte_at(tree, 1, token, [0, 0])), 8 * tree.dtype.bytes());
        scores.hide(between(request.position, request.position + extent(tree) * bits as i64), |key| {
            let draft = (key as i64 - request.position) as usize;
            word_at(draft / bits)[draft % bits / 8] >> (draft % 8) & 1 == 0
        });
    }
}
