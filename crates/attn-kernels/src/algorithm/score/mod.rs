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

use crate::abi::{Args, Aux, Item, Scoring};
use crate::chip::Block;
use crate::kv::Cursor;
use crate::layout::{RegisterTile, Smem};
use cubecl::prelude::*;
pub use grid::is_outgrown;
use position::{Keys, Row};
pub use survey::survey_unit;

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
    let alibi_scales = problem.scoring == Scoring::Scaled && problem.has(Aux::Slopes);
    if problem.scoring != Scoring::Raw && !alibi_scales {
        #[unroll]
        for i in 0..scores.data.len() {
            scores.data[i] = fma(scores.data[i], scale, 0.0f32);
        }
    }
    if problem.scoring == Scoring::Capped {
        cap::apply(scores, args, block.arch);
    }
    let keys = Keys::new(tile.first_key(), item, args, block);
    #[unroll]
    for held in 0..fragment.rows {
        let row = Row::new(held, item, args, block.warps);
        if problem.has(Aux::Slopes) {
            bias::alibi(scores, if alibi_scales { scale } else { 1.0f32.runtime() }, &row, &keys, args);
        }
        if problem.has(Aux::RelativeBias) {
            bias::relative(scores, &row, &keys, item, args);
        }
        if problem.has(Aux::Bias) {
            if tile.is_touched {
                grid::apply(scores, &row, &keys, item, args, smem, Aux::Bias, block);
            }
        }
        custom::apply(scores, &row, &keys, tile.is_touched, item, args);
        if problem.has(Aux::Mask) {
            if tile.is_touched {
                grid::apply(scores, &row, &keys, item, args, smem, Aux::Mask, block);
            }
        }
        if problem.has(Aux::Tree) {
            tree::mask(scores, &row, &keys, item, args);
        }
        if problem.tree_window {
            tree::window(scores, &row, &keys, args);
        }
    }
    if tile.needs_mask() {
        mask::window(scores, &keys, item, args, block.warps);
    }
}
