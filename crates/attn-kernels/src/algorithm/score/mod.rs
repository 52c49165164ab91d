//! From products to scores: the scale and cap, the biases, the user's function and the masks.
//!
//! Sums of products are written as `fma`, so that no compiler's choice changes a batch-invariant result.

mod bias;
mod cap;
mod custom;
mod grid;
mod mask;
mod position;
mod survey;
mod tree;

use crate::abi::{Args, Aux, Item, Problem, Scoring};
use crate::chip::{self, Block};
use crate::kv::Cursor;
use crate::layout::{RegisterTile, Smem};
use cubecl::prelude::*;
pub use grid::is_outgrown;
use position::{Keys, Row};
pub use survey::survey_unit;

/// The step that multiplies products by the scale. The first that a problem has does so for free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Scaler {
    Softmax,
    Cap,
    Alibi,
    Bias,
    Alone,
    /// Alone too, where the rows of a shared prefix may each have another.
    Rows,
}

impl Scaler {
    fn of(problem: &Problem, block: Block) -> Self {
        match problem.scoring {
            Scoring::Raw => Self::Softmax,
            _ if problem.scales_by_request => Self::Rows,
            // The scale over the cap may be subnormal.
            Scoring::Capped if block.arch.is_ieee => Self::Cap,
            Scoring::Scaled if problem.has(Aux::Slopes) => Self::Alibi,
            Scoring::Scaled if problem.has(Aux::Bias) && !problem.has_distance_biases() => Self::Bias,
            _ => Self::Alone,
        }
    }
}

#[cube]
fn scale_at(#[comptime] step: Scaler, #[comptime] scaler: Scaler, scale: f32) -> f32 {
    if step == scaler { scale } else { 1.0f32.runtime() }
}

#[cube]
fn multiply(scores: &mut RegisterTile, scale: f32) {
    #[unroll]
    for i in 0..scores.data.len() {
        scores.data[i] = fma(scores.data[i], scale, 0.0f32);
    }
}

#[cube]
fn scale_of(request: u32, item: &Item, args: &Args) -> f32 {
    let scale = args.scaled(args.scalars.scale, request, item.kv_head, Aux::QueryScale);
    args.scaled(scale, request, item.kv_head, Aux::KeyScale)
}

#[cube]
fn multiply_rows(scores: &mut RegisterTile, item: &Item, args: &Args, #[comptime] block: Block) {
    #[unroll]
    for held in 0..block.warps.fragment.rows {
        let scale = scale_of(Row::new(held, item, args, block).request, item, args);
        #[unroll]
        for n in 0..scores.per_row {
            scores.set(held, n, fma(scores.get(held, n), scale, 0.0f32));
        }
    }
}

/// Makes scores of a tile's products, but for the scale if they stay [`Scoring::Raw`].
#[cube]
pub fn apply(
    scores: &mut RegisterTile,
    item: &Item,
    tile: &Cursor,
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (problem, fragment) = comptime![(args.problem, scores.fragment)];
    let scale = scale_of(0u32, item, args);
    let scaler = comptime![Scaler::of(&problem, block)];
    if scaler == Scaler::Alone {
        multiply(scores, scale);
    }
    if scaler == Scaler::Rows {
        multiply_rows(scores, item, args, block);
    }
    if problem.scoring == Scoring::Capped {
        cap::apply(scores, scale_at(Scaler::Cap, scaler, scale), args, block.arch);
    }
    if scaler == Scaler::Bias {
        if !tile.is_touched {
            multiply(scores, scale);
        }
    }
    let keys = Keys::new(tile.first_key(), item, args, block);
    #[unroll]
    for held in 0..fragment.rows {
        let row = Row::new(held, item, args, block);
        if problem.has(Aux::Slopes) {
            bias::alibi(scores, scale_at(Scaler::Alibi, scaler, scale), &row, &keys, args);
        }
        if problem.has(Aux::RelativeBias) {
            bias::relative(scores, &row, &keys, item, args);
        }
        if problem.has(Aux::DistanceBias) {
            bias::by_distance(scores, &row, &keys, args);
        }
        if problem.has(Aux::Bias) {
            if tile.is_touched {
                let values = grid::read_row(&row, &keys, item, args, smem, Aux::Bias, block);
                bias::tensor(scores, scale_at(Scaler::Bias, scaler, scale), &row, &values, args, block.arch);
            }
        }
        custom::apply(scores, &row, &keys, tile.is_touched, item, args);
        if problem.has(Aux::Mask) {
            if tile.is_touched {
                mask::tensor(scores, &row, &grid::read_row(&row, &keys, item, args, smem, Aux::Mask, block));
            }
        }
        if problem.has(Aux::Tree) {
            tree::mask(scores, &row, &keys, item, args);
        }
        if problem.tree_window {
            tree::window(scores, &row, &keys, item, args);
        }
    }
    if chip::seldom(mask::may_hide(tile, item, args, block), block.arch) {
        if block.scatters {
            // Anew, so that the list is read only here if nothing above needs it.
            mask::window(scores, &Keys::new(tile.first_key(), item, args, block), item, args, block);
        } else {
            mask::window(scores, &keys, item, args, block);
        }
    }
}
