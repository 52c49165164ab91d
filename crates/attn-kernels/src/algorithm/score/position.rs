//! The query and the keys that a lane's scores belong to. Under a tree mask, a draft's position is its depth.

use crate::abi::{Args, Aux, HIDDEN, Item};
use crate::chip::Block;
use crate::kv::{Owner, listed};
use crate::layout::{Fragment, RegisterTile, lane_row, part};
use cubecl::prelude::*;

/// How far a query's position lies behind its place: by the earlier queries that it is blind to.
#[cube]
fn lag(request: u32, first_token: u32, query: u32, args: &Args) -> u32 {
    let mut hidden = 0u32;
    if comptime![args.problem.moves_drafts()] {
        let tree = args.aux(Aux::Tree);
        let start = tree.row(request, first_token + query, 0u32);
        for word in 0..((query + 31) / 32).min(tree.layout.d.last + 1) {
            let earlier = select(word < query / 32, u32::MAX, (1u32 << (query % 32)) - 1);
            hidden += ((tree.bits(start, word) ^ u32::MAX) & earlier).count_ones();
        }
    }
    hidden
}

/// A lane's keys of a tile.
#[derive(CubeType)]
pub struct Keys {
    /// The number of the tile's first and of the lane's among the request's keys.
    pub tile_first: u32,
    pub first_key: u32,
    /// The place of the lane's first, counted from the request's.
    pub first: u32,
    /// Where keys scatter, the number of each. The last two are then 0.
    numbers: Array<u32>,
    #[cube(comptime)]
    pub scatters: bool,
    /// The [`lag`] of each: 0 for one that is not among the queries.
    pub lags: Array<u32>,
    #[cube(comptime)]
    fragment: Fragment,
    #[cube(comptime)]
    stride: u32,
    /// The places that a tile covers.
    #[cube(comptime)]
    pub extent: u32,
}

#[cube]
impl Keys {
    pub fn new(tile_first: u32, item: &Item, args: &Args, #[comptime] block: Block) -> Keys {
        let (fragment, stride) = comptime![(block.score_fragment(), args.problem.key_stride)];
        let (own, count) =
            (tile_first + part(block.warps) * fragment.run as u32, fragment.per_row(block.tiles.keys));
        let first_key = if block.scatters { 0u32.runtime() } else { own };
        let mut keys = Keys {
            tile_first,
            first_key,
            first: first_key * stride,
            numbers: Array::<u32>::new(count),
            scatters: block.scatters,
            lags: Array::<u32>::new(count),
            fragment,
            stride,
            extent: comptime![block.tiles.keys * stride],
        };
        #[unroll]
        for n in 0..comptime![count * block.scatters as usize] {
            keys.numbers[n] = listed(item, own + fragment.column(n), 1u32, args);
        }
        if comptime![args.problem.moves_drafts()] {
            let first_draft = keys.first as i32 - item.position;
            if keys.unless_scattered(
                first_draft > -comptime![keys.extent as i32] && first_draft < item.q_len as i32,
            ) {
                #[unroll]
                for n in 0..count {
                    let draft = (first_draft + keys.column(n) as i32) as u32;
                    keys.lags[n] =
                        lag(item.request, item.first_token, select(draft < item.q_len, draft, 0u32), args);
                }
            }
        }
        keys
    }

    /// Whether they `may` matter, going by their first and their extent. Scattered ones always may.
    pub fn unless_scattered(&self, may: bool) -> bool {
        if self.scatters { true.runtime() } else { may }
    }

    /// How many keys the `n`th lies after `first_key`.
    pub fn number(&self, #[comptime] n: usize) -> u32 {
        if self.scatters { self.numbers[n] } else { comptime![self.fragment.column(n)].runtime() }
    }

    /// How many places it lies after `first`.
    pub fn column(&self, #[comptime] n: usize) -> u32 {
        if self.scatters {
            self.numbers[n] * self.stride
        } else {
            comptime![self.fragment.column(n) * self.stride].runtime()
        }
    }

    /// The place of the `n`th in its sequence.
    pub fn place(&self, #[comptime] n: usize, item: &Item) -> u32 {
        item.key_offset + self.first + self.column(n)
    }
}

/// One of a lane's rows.
#[derive(CubeType)]
pub struct Row {
    /// Which of the lane's it is, and of the tile's.
    #[cube(comptime)]
    pub held: usize,
    pub number: u32,
    pub request: u32,
    /// The query's number in the tensors of tokens, and in its request.
    pub token: u32,
    pub query: u32,
    pub head: u32,
    /// Counted from the request's first key.
    pub position: i32,
}

#[cube]
impl Row {
    pub fn new(#[comptime] held: usize, item: &Item, args: &Args, #[comptime] block: Block) -> Row {
        let number = lane_row(held, block.warps);
        let owner = Owner::of(item, number, args, block);
        let (request, query) = (owner.request, owner.query);
        let position = owner.position + (query - lag(request, owner.first_token, query, args)) as i32;
        Row { held, number, request, token: owner.first_token + query, query, head: owner.head, position }
    }

    /// How far the `n`th key lies before the query.
    pub fn distance(&self, keys: &Keys, #[comptime] n: usize) -> i32 {
        self.position - (keys.first + keys.column(n)) as i32 + keys.lags[n] as i32
    }
}

#[cube]
pub fn hide_unless(visible: bool, scores: &mut RegisterTile, #[comptime] held: usize, #[comptime] n: usize) {
    scores.set(held, n, select(visible, scores.get(held, n), HIDDEN));
}
