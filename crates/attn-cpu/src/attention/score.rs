//! From products to weights: the soft cap, the biases, the masks and the online softmax, in base 2.
//!
//! A tile has a row for each key, so that vectors run across the queries.

use super::Problem;
use super::products::Matrix;
use super::request::Rows;
use crate::number::{decode_one, exp2, float_at, tanh};
use crate::slice::{Host, byte_at, token_byte_at};
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// Makes exponents of the products with `keys`, which are the tile's first rows.
#[inline(always)]
pub fn apply(scores: &mut Matrix, scale: f32, keys: Range<usize>, rows: Rows, problem: &Problem) {
    let Problem { config, operands, .. } = problem;
    for key in 0..keys.len() {
        match config.soft_cap {
            Some(cap) => scores
                .row_mut(key)
                .iter_mut()
                .for_each(|score| *score = tanh(*score * (scale / cap)) * (cap * LOG2_E)),
            None => scores.row_mut(key).iter_mut().for_each(|score| *score *= scale * LOG2_E),
        }
    }
    let [first, last] = rows.outer_windows(config);
    let options = [
        &operands.relative_bias,
        &operands.alibi_slopes,
        &operands.bias,
        &operands.mask,
        &operands.tree_mask,
    ];
    if keys.start < last.start || keys.end > first.end || options.iter().any(|option| option.is_some()) {
        (0..rows.len).for_each(|row| apply_options(scores, row, keys.clone(), rows, problem));
    }
}

fn apply_options(scores: &mut Matrix, row: usize, keys: Range<usize>, rows: Rows, problem: &Problem) {
    let (Problem { config, operands, .. }, request) = (problem, rows.request);
    let (query, head) = rows.query_and_head(row);
    let (token, window) = (request.first_token + query, request.window(config, query));
    let slope = operands.alibi_slopes.as_ref().map(|slopes| float_at(slopes, &[head]));
    let relative = |table: &Host, distance: i64| {
        let distance =
            usize::try_from(distance).ok().filter(|distance| Some(distance) < table.shape.last())?;
        Some(decode_one(table.dtype, &table.buffer[token_byte_at(table, 2, token, [head, distance])..]))
    };
    let in_tree = |tree: &Host, draft: usize| {
        let (word, bit) = (draft / (8 * tree.dtype.bytes()), draft % (8 * tree.dtype.bytes()));
        Some(&word) >= tree.shape.last()
            || tree.buffer[token_byte_at(tree, 1, token, [word, 0]) + bit / 8] >> (bit % 8) & 1 == 1
    };
    for (in_tile, key) in keys.enumerate() {
        let (score, at) =
            (&mut scores.row_mut(in_tile)[row], [request.index, head, query, request.key_offset + key]);
        let draft = key as i64 - request.position;
        let visible = window.contains(&key)
            && operands.mask.as_ref().is_none_or(|mask| mask.buffer[byte_at(mask, &at)] != 0)
            && operands.tree_mask.as_ref().is_none_or(|tree| draft < 0 || in_tree(tree, draft as usize));
        if !visible {
            *score = f32::NEG_INFINITY;
            continue;
        }
        let distance = query as i64 - draft;
        let biases = [
            operands.relative_bias.as_ref().and_then(|table| relative(table, distance)),
            slope.map(|slope| -slope * distance.abs() as f32),
            operands.bias.as_ref().map(|bias| float_at(bias, &at)),
        ];
        biases.into_iter().flatten().for_each(|bias| *score += bias * LOG2_E);
    }
}

/// The state of each query.
pub struct Softmax {
    /// The largest exponent so far: minus infinity until a key is visible.
    pub peak: Vec<f32>,
    /// The sum of `exp2(exponent - peak)`.
    pub total: Vec<f32>,
    /// What the latest tile did to all earlier weights.
    pub decay: Vec<f32>,
    shift: Vec<f32>,
}

impl Softmax {
    pub fn new(queries: usize) -> Self {
        let zeros = vec![0.0; queries];
        Self {
            peak: vec![f32::NEG_INFINITY; queries],
            total: zeros.clone(),
            decay: zeros.clone(),
            shift: zeros,
        }
    }

    /// Replaces the exponents of the first `keys` by their weights.
    #[inline(always)]
    pub fn absorb(&mut self, scores: &mut Matrix, keys: usize) {
        self.shift.copy_from_slice(&self.peak);
        for key in 0..keys {
            for (high, score) in self.shift.iter_mut().zip(scores.row(key)) {
                *high = if *score > *high { *score } else { *high };
            }
        }
        for ((shift, peak), (decay, total)) in
            self.shift.iter_mut().zip(&mut self.peak).zip(self.decay.iter_mut().zip(&mut self.total))
        {
            let earlier = std::mem::replace(peak, *shift);
            // With nothing visible yet, any finite shift gives weights of zero where -inf would give NaN.
            *shift = if *shift == f32::NEG_INFINITY { 0.0 } else { *shift };
            *decay = exp2(earlier - *shift);
            *total *= *decay;
        }
        for key in 0..keys {
            for ((score, shift), total) in
                scores.row_mut(key).iter_mut().zip(&self.shift).zip(&mut self.total)
            {
                *score = exp2(*score - shift);
                *total += *score;
            }
        }
    }
}
