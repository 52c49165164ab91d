//! The consumers' loop in which the tensor cores always have two products to do: one tile's scores and the
//! previous tile's values, even where those belong to different items.

use super::rings::Rings;
use crate::abi::{Args, Item};
use crate::chip::{self, Block, WARPGROUP, WARPGROUP_ROWS, await_products, pass_turn, take_turn, uniform};
use crate::{algorithm::Attention, layout::Smem, pipeline::queue};
use cubecl::prelude::*;

/// Where an item's queries and first key tile are in their rings.
#[derive(CubeType)]
struct Start {
    turn: u32,
    step: u32,
}

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let mut attention = Attention::new(args, block);
    let mut at = Start { turn: 0u32, step: 0u32 };
    start_item(&mut attention, &at, rings, smem);
    await_products(&mut attention.scores, 0u32);
    loop {
        let item = queue::item(at.turn, smem, block);
        if uniform(item.splits) == 0 {
            break;
        }
        let tiles = uniform(item.tiles);
        let last = at.step + tiles - 1;
        attention.reset();
        let has_rows = if block.tiles.rows > WARPGROUP_ROWS {
            chip::warpgroup_index() * WARPGROUP_ROWS < uniform(item.rows)
        } else {
            true.runtime()
        };
        if has_rows {
            walk(&mut attention, &item, tiles, &at, rings, args, smem);
        } else {
            stand_by(&mut attention, tiles, &at, rings);
        }

        rings.await_values(last, &item, tiles - 1);
        let next = Start { turn: at.turn + 1, step: at.step + tiles };
        take_turn(block);
        attention.pv(&rings.v.tile(last), smem);
        start_item(&mut attention, &next, rings, smem);
        pass_turn(block);
        await_products(&mut attention.acc, block.keys.ty.terms());
        rings.v.release(last);
        attention.finish(&queue::item(at.turn, smem, block), args, smem);
        await_products(&mut attention.scores, 0u32);
        at.turn = next.turn;
        at.step = next.step;
    }
}

/// Starts the scores of an item's first tile. ptxas serialises products that are started under a condition, so
/// past the last item they run on whatever the stages hold.
#[cube]
fn start_item(attention: &mut Attention, at: &Start, rings: &Rings, smem: &mut Smem) {
    let item = rings.await_item(at.turn, smem);
    if uniform(item.tiles) > 0 {
        rings.await_keys(at.step, &item, 0u32);
    }
    attention.qk(&rings.q.tile(at.turn), &rings.k.tile(at.step), smem);
}

/// From the first tile's scores to the last tile's probabilities.
#[cube]
fn walk(
    attention: &mut Attention,
    item: &Item,
    tiles: u32,
    at: &Start,
    rings: &Rings,
    args: &Args,
    smem: &mut Smem,
) {
    let block = comptime![rings.block];
    rings.release_scored(at.turn, at.step, tiles == 1);
    attention.update_softmax(item, 0u32, at.step, args, smem);
    attention.round_probs();
    for n in 1..tiles {
        let step = at.step + n;
        rings.await_keys(step, item, n);
        take_turn(block);
        attention.qk(&rings.q.tile(at.turn), &rings.k.tile(step), smem);
        rings.await_values(step - 1, item, n - 1);
        attention.pv(&rings.v.tile(step - 1), smem);
        pass_turn(block);

        await_products(&mut attention.scores, block.values.ty.terms());
        rings.release_scored(at.turn, step, n + 1 == tiles);
        attention.update_softmax(item, n, step, args, smem);

        finish_softmax_first(attention, step, rings);
        await_products(&mut attention.acc, 0u32);
        rings.v.release(step - 1);
        attention.round_probs();
        attention.rescale(n, smem);
    }
}

/// ptxas would hoist the wait for `pv` above the softmax, which only a third warpgroup makes up for. It cannot cross
/// this wait, which passes at once.
#[cube]
fn finish_softmax_first(attention: &mut Attention, step: u32, rings: &Rings) {
    if comptime![rings.block.workers() <= 2 * WARPGROUP] {
        chip::pin(&mut attention.scores);
        rings.v.acquire(step - 1);
    }
}

/// What a warpgroup with no rows does in place of [`walk`]. Products of dead rows would draw as much power as any.
#[cube]
fn stand_by(attention: &mut Attention, tiles: u32, at: &Start, rings: &Rings) {
    // The last item's probabilities would otherwise keep their registers while it is finished.
    #[unroll]
    for i in 0..attention.probs.len() {
        attention.probs[i] = 0;
        attention.low_probs[i] = 0;
    }
    rings.release_scored(at.turn, at.step, tiles == 1);
    for n in 1..tiles {
        let step = at.step + n;
        take_turn(rings.block);
        pass_turn(rings.block);
        rings.k.acquire(step);
        rings.release_scored(at.turn, step, n + 1 == tiles);
        rings.v.acquire(step - 1);
        rings.v.release(step - 1);
    }
}
