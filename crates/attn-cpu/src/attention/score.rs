//! From products to base-2 exponents: the scale, the soft cap, the biases and the masks.
//!
//! A tile has a row for each key, so that vectors run across the queries.

use super::Problem;
use super::matrix::Matrix;
use super::request::Rows;
use crate::number::{decode_one, float_at, tanh};
use crate::slice::{Host, byte_at, token_byte_at};
use std::f32::consts::LOG2_E;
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
    let [first, last] = rows.outer_windows(config);
    let options = [
        &operands.relative_bias,
        &operands.alibi_slopes,
        &operands.bias,
        &operands.mask,
        &operands.tree_mask,
    ];
    if options.iter().any(|option| option.is_some()) {
        (0..rows.len).for_each(|row| apply_options(scores, row, keys.clone(), rows, problem));
    } else if keys.start < last.start || keys.end > first.end {
        for row in 0..rows.len {
            let window = rows.request.window(config, rows.query_and_head(row).0);
            let hidden = (keys.start..window.start.min(keys.end)).chain(window.end.max(keys.start)..keys.end);
            hidden.for_each(|key| all[(key - keys.start) * stride + row] = f32::NEG_INFINITY);
        }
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
