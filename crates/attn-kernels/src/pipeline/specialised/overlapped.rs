//! The consumers' loop in which the tensor cores always have two products to do: one tile's scores and the
//! previous tile's values, even where those belong to different items.

use super::{Rings, acquire_tile};
use crate::arch::hopper::{self, WARPGROUP_ROWS, await_products, uniform};
use crate::arch::{self, tile::Smem};
use crate::attention::{Attention, args::Args};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

/// Where an item's queries and first key tile are in their rings.
#[derive(CubeType)]
struct Cursor {
    turn: u32,
    step: u32,
}

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let mut attention = Attention::new(bp);
    let mut at = Cursor { turn: 0u32, step: 0u32 };
    start_item(&mut attention, &at, rings, smem, bp);
    await_products(&mut attention.scores, 0u32);
    loop {
        let item = queue::item(at.turn, smem, bp);
        if uniform(item.splits) == 0 {
            break;
        }
        let tiles = uniform(item.tiles);
        let last = at.step + tiles - 1;
        attention.reset();
        let has_rows = if bp.tiles.rows > WARPGROUP_ROWS {
            hopper::warpgroup_index() * WARPGROUP_ROWS < uniform(item.rows)
        } else {
            true.runtime()
        };
        if has_rows {
            walk(&mut attention, &item, tiles, &at, rings, args, smem, bp);
        } else {
            stand_by(&mut attention, tiles, &at, rings, bp);
        }

        acquire_tile(&rings.v, last, &item, tiles - 1, bp);
        let next = Cursor { turn: at.turn + 1, step: at.step + tiles };
        hopper::take_turn(bp);
        arch::values(&mut attention.sums, &attention.weights, smem, rings.v.stage(last), bp);
        start_item(&mut attention, &next, rings, smem, bp);
        hopper::pass_turn(bp);
        await_products(&mut attention.sums, 1u32);
        rings.v.release(last);
        attention.finish(&queue::item(at.turn, smem, bp), args, smem, bp);
        await_products(&mut attention.scores, 0u32);
        at.turn = next.turn;
        at.step = next.step;
    }
}

/// Starts the scores of an item's first tile. ptxas serialises products that are started under a condition, so
/// past the last item they run on whatever the stages hold.
#[cube]
fn start_item(attention: &mut Attention, at: &Cursor, rings: &Rings, smem: &Smem, #[comptime] bp: Blueprint) {
    let item = rings.acquire_item(at.turn, smem, bp);
    if uniform(item.tiles) > 0 {
        acquire_tile(&rings.k, at.step, &item, 0u32, bp);
    }
    arch::scores(&mut attention.scores, smem, rings.q.stage(at.turn), rings.k.stage(at.step), bp);
}

/// From the first tile's scores to the last tile's weights.
#[cube]
#[allow(clippy::too_many_arguments)]
fn walk(
    attention: &mut Attention,
    item: &Item,
    tiles: u32,
    at: &Cursor,
    rings: &Rings,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    rings.release_scored(at.turn, at.step, tiles == 1, bp);
    attention.weigh(item, item.first_tile, args, smem, bp);
    attention.round_weights(bp);
    for n in 1..tiles {
        let step = at.step + n;
        acquire_tile(&rings.k, step, item, n, bp);
        hopper::take_turn(bp);
        arch::scores(&mut attention.scores, smem, rings.q.stage(at.turn), rings.k.stage(step), bp);
        acquire_tile(&rings.v, step - 1, item, n - 1, bp);
        arch::values(&mut attention.sums, &attention.weights, smem, rings.v.stage(step - 1), bp);
        hopper::pass_turn(bp);
        await_products(&mut attention.scores, 1u32);
        rings.release_scored(at.turn, step, n + 1 == tiles, bp);
        attention.weigh(item, item.first_tile + n, args, smem, bp);
        if bp.workers() <= 2 * hopper::WARPGROUP {
            // ptxas would hoist the next wait above the softmax, which only a third warpgroup makes up for. It
            // cannot cross this one, which passes at once.
            hopper::pin_scores(&mut attention.scores);
            rings.v.acquire(step - 1);
        }
        await_products(&mut attention.sums, 0u32);
        rings.v.release(step - 1);
        attention.round_weights(bp);
        attention.rescale();
    }
}

/// What a warpgroup with no rows does in place of [`walk`]. Products of dead rows would draw as much power as any.
#[cube]
fn stand_by(attention: &mut Attention, tiles: u32, at: &Cursor, rings: &Rings, #[comptime] bp: Blueprint) {
    // The last item's weights would otherwise keep their registers while it is finished.
    #[unroll]
    for i in 0..attention.weights.len() {
        attention.weights[i] = 0;
    }
    rings.release_scored(at.turn, at.step, tiles == 1, bp);
    for n in 1..tiles {
        let step = at.step + n;
        hopper::take_turn(bp);
        hopper::pass_turn(bp);
        rings.k.acquire(step);
        rings.release_scored(at.turn, step, n + 1 == tiles, bp);
        rings.v.acquire(step - 1);
        rings.v.release(step - 1);
    }
}
