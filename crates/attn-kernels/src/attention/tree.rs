//! Tree masks: which drafts a query sees, and the positions that follow from that.

use super::args::Args;
use crate::blueprint::{Blueprint, Side};
use crate::schedule::Item;
use cubecl::prelude::*;

/// Whether a query's words may have a bit for any key of a tile, whose first key is `first_draft` places after the
/// request's first query.
#[cube]
pub fn reaches(first_draft: i32, args: &Args, #[comptime] bp: Blueprint) -> bool {
    first_draft > -(bp.tiles.keys as i32)
        && first_draft >> 5 <= args.side(Side::Tree, bp).layout.d.last as i32
}

#[cube]
pub fn shows(query: u32, draft: i32, item: &Item, args: &Args, #[comptime] bp: Blueprint) -> bool {
    let (tree, word) = (args.side(Side::Tree, bp), (draft >> 5) as u32);
    let bits = tree.bits(tree.row(item.request, item.first_token + query, 0u32), word);
    (bits >> (draft as u32 % 32)) & 1 == 1 || word > tree.layout.d.last
}

/// How far a query's position lies behind its place: by the earlier queries that it is blind to.
#[cube]
pub fn lag(query: u32, item: &Item, args: &Args, #[comptime] bp: Blueprint) -> u32 {
    let mut hidden = 0u32;
    if bp.moves_drafts() {
        let tree = args.side(Side::Tree, bp);
        let start = tree.row(item.request, item.first_token + query, 0u32);
        for word in 0..((query + 31) / 32).min(tree.layout.d.last + 1) {
            let earlier = select(word < query / 32, u32::MAX, (1u32 << (query % 32)) - 1);
            hidden += ((tree.bits(start, word) ^ u32::MAX) & earlier).count_ones();
        }
    }
    hidden
}

/// The [`lag`] of each key of a lane's row, from `first_key`: 0 for a key that is not one of the queries.
#[cube]
pub fn key_lags(first_key: u32, item: &Item, args: &Args, #[comptime] bp: Blueprint) -> Array<u32> {
    let fragment = bp.fragment();
    let mut lags = Array::<u32>::new(fragment.registers(bp.tiles.keys) / fragment.rows);
    if bp.moves_drafts() {
        let first_draft = first_key as i32 - item.position;
        if first_draft > -(bp.tiles.keys as i32) && first_draft < item.q_len as i32 {
            #[unroll]
            for n in 0..lags.len() {
                let draft = (first_draft + fragment.column(n) as i32) as u32;
                lags[n] = lag(select(draft < item.q_len, draft, 0u32), item, args, bp);
            }
        }
    }
    lags
}
