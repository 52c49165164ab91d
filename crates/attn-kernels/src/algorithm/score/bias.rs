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
    let slope = -args.aux(Aux::Slopes).get(row.head, row.request, 0u32, 0u32);
    let first = row.distance(keys, 0usize) as f32;
    // Far from the query the bias is linear in the column, and little of it cancels.
    let has_lags = comptime![args.problem.moves_drafts() || keys.scatters];
    let is_far = if has_lags { false.runtime() } else { first.abs() >= comptime![2.0 * keys.extent as f32] };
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
            let nearest = row.position - (keys.first + keys.column(end - 1)) as i32;
            if keys.unless_scattered(nearest <= bias.layout.d.last as i32) {
                let start = bias.row(row.request, row.token, row.head);
                #[unroll]
                for n in batch * BATCH..end {
                    let distance = row.distance(keys, n) as u32;
                    let added = select(distance <= bias.layout.d.last, bias.number(start, distance), 0.0f32);
                    add(scores, row.held, n, added, false);
                }
            }
        }
    }
}

/// The bias that all tokens share. Most tiles lie wholly beyond one end of its table.
#[cube]
pub fn by_distance(scores: &mut RegisterTile, row: &Row, keys: &Keys, args: &Args) {
    let problem = comptime![args.problem];
    let table = args.aux(Aux::DistanceBias);
    let (start, extent) = (table.row(row.head, 0u32, 0u32), (table.layout.d.last / 2) as i32);
    let first = row.distance(keys, 0usize);
    let is_far = if comptime![problem.moves_drafts() || keys.scatters] {
        false.runtime()
    } else {
        first.abs() >= extent + comptime![keys.extent as i32]
    };
    if is_far {
        let added = table.number(start, (extent - first).max(0) as u32);
        #[unroll]
        for n in 0..scores.per_row {
            add(scores, row.held, n, added, problem.has(Aux::RelativeBias));
        }
    } else {
        #[unroll]
        for n in 0..scores.per_row {
            let added = table.number(start, (extent - row.distance(keys, n)).max(0) as u32);
            add(scores, row.held, n, added, problem.has(Aux::RelativeBias));
        }
    }
}

#[cube]
fn add(
    scores: &mut RegisterTile,
    #[comptime] held: usize,
    #[comptime] n: usize,
    bias: f32,
    #[comptime] may_be_hidden: bool,
) {
    let score = scores.get(held, n);
    let was_hidden = if may_be_hidden { score == HIDDEN } else { false.runtime() };
    scores.set(held, n, select(hides(bias) | was_hidden, HIDDEN, score + bias));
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
    let always_chooses = comptime![!arch.is_ieee || args.problem.has_distance_biases()];
    let mut size = 0.0f32;
    #[unroll]
    for n in 0..scores.per_row {
        let (score, added) = (scores.get(row.held, n), bias.number(n));
        let sum = fma(score, scale, added);
        let was_hidden =
            if comptime![args.problem.has_distance_biases()] { score == HIDDEN } else { false.runtime() };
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
