//! Tree masks: which drafts a query sees, and the windows and chunks that go by their positions.

use super::position::{Keys, Row, hide_unless};
use crate::abi::{Args, Aux, Item};
use crate::layout::RegisterTile;
use cubecl::prelude::*;

#[cube]
pub fn mask(scores: &mut RegisterTile, row: &Row, keys: &Keys, item: &Item, args: &Args) {
    let (tree, first_draft) = (args.aux(Aux::Tree), keys.first as i32 - item.position);
    let extent = comptime![keys.extent as i32];
    // Only then may the query's words have a bit for any of the keys.
    if keys.unless_scattered(first_draft > -extent && first_draft >> 5 <= tree.layout.d.last as i32) {
        #[unroll]
        for n in 0..scores.per_row {
            let draft = first_draft + keys.column(n) as i32;
            let word = (draft >> 5) as u32;
            let bits = tree.bits(tree.row(row.request, row.token, 0u32), word);
            hide_unless(
                (bits >> (draft as u32 % 32)) & 1 == 1 || word > tree.layout.d.last,
                scores,
                row.held,
                n,
            );
        }
    }
}

#[cube]
pub fn window(scores: &mut RegisterTile, row: &Row, keys: &Keys, item: &Item, args: &Args) {
    let window = &args.scalars.tree_window;
    let mut left = window.left;
    let mut right = window.right;
    if comptime![args.problem.chunk.is_some()] {
        let start = window.chunk_start(row.position, item.key_offset);
        left = left.min(row.position - start);
        right = right.min(start + window.chunk as i32 - 1 - row.position);
    }
    #[unroll]
    for n in 0..scores.per_row {
        let distance = row.distance(keys, n);
        hide_unless(distance <= left && distance >= -right, scores, row.held, n);
    }
}
