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
}

impl Scaler {
    fn of(problem: &Problem, block: Block) -> Self {
        match problem.scoring {
            Scoring::Raw => Self::Softmax,
            // The scale over the cap may be subnormal.
            Scoring::Capped if block.arch.is_ieee => Self::Cap,
            Scoring::Scaled if problem.has(Aux::Slopes) => Self::Alibi,
            Scoring::Scaled if problem.has(Aux::Bias) && !problem.has(Aux::RelativeBias) => Self::Bias,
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
    let scale = args.scaled(args.scalars.scale, item.kv_head, Aux::QueryScale);
    let scale = args.scaled(scale, item.kv_head, Aux::KeyScale);
    let scaler = comptime![Scaler::of(&problem, block)];
    if scaler == Scaler::Alone {
        multiply(scores, scale);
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
            tree::window(scores, &row, &keys, args);
        }
    }
    if chip::seldom(tile.needs_mask(), block.arch) {
        mask::window(scores, &keys, item, args, block);
    }
}
