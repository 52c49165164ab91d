//! From products to scores: the scale and cap, the biases, the user's function and the masks.
//!
//! Sums of products are written as `fma`, so that no compiler's choice changes a batch-invariant result.

mod bias;
mod cap;
mod custom;
mod mask;
mod position;
mod tree;

use crate::abi::{Args, Aux, Item, Scoring};
use crate::chip::Block;
use crate::kv::Cursor;
use crate::layout::{RegisterTile, part};
use cubecl::prelude::*;
pub use mask::is_outgrown;
use position::{Keys, Row};

/// Makes scores of a tile's products, but for the scale if they stay [`Scoring::Raw`].
#[cube]
pub fn apply(scores: &mut RegisterTile, item: &Item, tile: &Cursor, args: &Args, #[comptime] block: Block) {
    let (problem, fragment) = comptime![(args.problem, scores.fragment)];
    let first_key = tile.first_key() + part(block.warps) * fragment.run as u32;
    if problem.scoring != Scoring::Raw {
        let scale = args.scaled(args.scalars.scale, item.kv_head, Aux::QueryScale);
        let scale = args.scaled(scale, item.kv_head, Aux::KeyScale);
        let is_capped = problem.scoring == Scoring::Capped;
        #[unroll]
        for i in 0..scores.data.len() {
            let scaled = fma(scores.data[i], scale, 0.0f32);
            scores.data[i] = if is_capped { cap::soft_cap(scaled, args, block.arch) } else { scaled };
        }
    }
    let keys = Keys::new(first_key, item, args, fragment, block.tiles.keys);
    #[unroll]
    for held in 0..fragment.rows {
        let row = Row::new(held, item, args, block.warps);
        if problem.has(Aux::Slopes) {
            bias::alibi(scores, &row, &keys, args);
        }
        if problem.has(Aux::RelativeBias) {
            bias::relative(scores, &row, &keys, item, args);
        }
        if problem.has(Aux::Bias) {
            bias::tensor(scores, &row, &keys, item, args);
        }
        custom::apply(scores, &row, &keys, item, args);
        if problem.has(Aux::Mask) {
            mask::tensor(scores, &row, &keys, item, args);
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
