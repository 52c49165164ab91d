//! What is added to a row's scores.

use super::grid::Elements;
use super::position::{Keys, Row, hide_unless};
use crate::abi::{Args, Aux, HIDDEN, Item};
use crate::chip::Arch;
use crate::layout::RegisterTile;
use attn_spec::LOWEST_BIAS;
use cubecl::prelude::*;

/// The loads of relative bias that a lane has in flight together. More would spill.
const BATCH: usize = 16;

/// This goes by the bits, since a bias may be minus infinity.
#[cube]
pub fn hides(bias: f32) -> bool {
    let first = comptime![LOWEST_BIAS.to_bits() + 1];
    u32::reinterpret(bias) - first <= comptime![f32::NEG_INFINITY.to_bits() - first]
}

/// Also multiplies the scores by `scale` first.
#[cube]
pub fn alibi(scores: &mut RegisterTile, scale: f32, row: &Row, keys: &Keys, args: &Args) {
    let slope = -args.aux(Aux::Slopes).get(row.head, 0u32, 0u32, 0u32);
    let first = row.distance(keys, 0usize) as f32;
    // Far from the query the bias is linear in the column, and little of it cancels.
    let has_lags = comptime![args.problem.moves_drafts()];
    let is_far = if has_lags { false.runtime() } else { first.abs() >= comptime![2.0 * keys.in_tile as f32] };
    if is_far {
        let (start, step) = (slope * first.abs(), select(first > 0.0, -slope, slope));
        #[unroll]
        for n in 0..scores.per_row {
            scores.set(
                row.held,
                n,
                fma(scores.get(row.held, n), scale, fma(step, keys.column(n) as f32, start)),
            );
        }
    } else {
        #[unroll]
        for n in 0..scores.per_row {
            let distance =
                if has_lags { row.distance(keys, n) as f32 } else { first - keys.column(n) as f32 };
            scores.set(row.held, n, fma(scores.get(row.held, n), scale, slope * distance.abs()));
        }
    }
}

#[cube]
pub fn relative(scores: &mut RegisterTile, row: &Row, keys: &Keys, item: &Item, args: &Args) {
    let bias = args.aux(Aux::RelativeBias);
    let count = comptime![scores.per_row];
    if row.number < item.rows {
        #[unroll]
        for batch in 0..count.div_ceil(BATCH) {
            let end = count.min((batch + 1) * BATCH);
            if row.position - (keys.first + keys.column(end - 1)) as i32 <= bias.layout.d.last as i32 {
                let start = bias.row(row.request, row.token, row.head);
                #[unroll]
                for n in batch * BATCH..end {
                    let distance = row.distance(keys, n) as u32;
                    let added = select(distance <= bias.layout.d.last, bias.number(start, distance), 0.0f32);
                    scores.set(row.held, n, select(hides(added), HIDDEN, scores.get(row.held, n) + added));
                }
            }
        }
    }
}

/// Also multiplies the scores by `scale` first.
#[cube]
pub fn tensor(
    scores: &mut RegisterTile,
    scale: f32,
    row: &Row,
    bias: &Elements,
    args: &Args,
    #[comptime] arch: Arch,
) {
    // Choosing takes the scarcer units, so a sum first tells whether anything may be hidden.
    let always_chooses = comptime![!arch.is_ieee || args.problem.has(Aux::RelativeBias)];
    let mut size = 0.0f32;
    #[unroll]
    for n in 0..scores.per_row {
        let (score, added) = (scores.get(row.held, n), bias.number(n));
        let sum = fma(score, scale, added);
        let was_hidden =
            if comptime![args.problem.has(Aux::RelativeBias)] { score == HIDDEN } else { false.runtime() };
        scores.set(
            row.held,
            n,
            if always_chooses { select(hides(added) | was_hidden, HIDDEN, sum) } else { sum },
        );
        size += added.abs();
    }
    if !always_chooses {
        let are_small = size < -LOWEST_BIAS;
        if !are_small {
            #[unroll]
            for n in 0..scores.per_row {
                hide_unless(!hides(bias.number(n)), scores, row.held, n);
            }
        }
    }
}
