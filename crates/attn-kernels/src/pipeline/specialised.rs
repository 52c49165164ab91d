//! One warpgroup copies, running ahead across work items, while the others compute.

use crate::arch::hopper::{self, Ring, WARPGROUP, await_products, uniform};
use crate::arch::{self, tile::Smem};
use crate::attention::source::{KeyRows, are_readable, copy_queries, find_pages, slot_of};
use crate::attention::{Attention, args::Args};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

#[derive(CubeType)]
struct Rings {
    q: Ring,
    k: Ring,
    v: Ring,
}

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let (q, k, v) = Ring::all(smem, bp);
    if UNIT_POS_X == 0 {
        q.init(bp);
        k.init(bp);
        if !bp.values_in_keys {
            v.init(bp);
        }
        hopper::publish_barriers();
    }
    sync_cube();

    let rings = Rings { q, k, v };
    if uniform(UNIT_POS_X / WARPGROUP) == bp.workers() / WARPGROUP {
        hopper::become_producer(bp);
        produce(&rings, args, smem, bp);
    } else {
        hopper::become_consumer(bp);
        consume(&rings, args, smem, bp);
    }
}

#[cube]
fn produce(rings: &Rings, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        let item = queue::item(turn, smem, bp);
        let q = rings.q.reserve(turn);
        if item.tiles > 0 {
            copy_queries(&item, q, args, smem, bp);
        }
        rings.q.publish(turn);
        if item.is_end() {
            break;
        }
        // The next item is drawn a tile early: late enough to keep blocks balanced, yet hiding the round trip.
        for left in 0..item.tiles.max(1) {
            if left + 1 >= item.tiles {
                queue::post_next(turn, args, smem, bp);
            }
            if item.tiles > 0 {
                produce_tile(rings, &item, item.first_tile + left, step, args, smem, bp);
                step += 1;
            }
        }
        hopper::sync_producers();
        turn += 1;
    }
    hopper::finish_copies();
}

/// The copy engine moves the tiles that are readable throughout; threads gather the others row by row.
#[cube]
fn produce_tile(
    rings: &Rings,
    item: &Item,
    tile: u32,
    step: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    if bp.bulk_keys.is_none() {
        gather(rings, item, tile, step, args, smem, bp);
    } else if bp.paging.is_none() && !bp.windowed {
        // Past their end, dense keys are outside the tensor.
        bulk_copy(rings, item, tile, step, args, bp);
    } else if are_readable(item, tile * bp.tiles.keys, bp.tiles.keys, args, bp) {
        bulk_copy(rings, item, tile, step, args, bp);
    } else {
        gather(rings, item, tile, step, args, smem, bp);
    }
}

#[cube]
fn gather(
    rings: &Rings,
    item: &Item,
    tile: u32,
    step: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let rows = KeyRows::find(item, tile, args, bp);
    rows.copy_keys(rings.k.reserve(step), args, smem, bp);
    rings.k.publish(step);
    if !bp.values_in_keys {
        rows.copy_values(rings.v.reserve(step), args, smem, bp);
        rings.v.publish(step);
    }
}

#[cube]
fn bulk_copy(rings: &Rings, item: &Item, tile: u32, step: u32, args: &Args, #[comptime] bp: Blueprint) {
    let box_keys = bp.bulk_keys.unwrap();
    let boxes = bp.tiles.keys / box_keys;
    // A warp issues its lanes' copies one after another, so neighbouring boxes go to different warps.
    let index = UNIT_POS_X % 32 * 4 + UNIT_POS_X % WARPGROUP / 32;
    let row = index % boxes * box_keys;
    let key = tile * bp.tiles.keys + row;
    let pages = find_pages(item, key, 1u32, 0u32, args, bp);
    let page = pages[0];
    let slot = slot_of(key, bp);
    rings.k.fill(step, args.k_map, row, index / boxes, (page, slot, item.kv_head));
    if !bp.values_in_keys {
        rings.v.fill(step, args.v_map, row, index / boxes, (page, slot, item.kv_head));
    }
}

#[cube]
fn consume(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    hopper::start_turns(bp);
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        let q = rings.q.acquire(turn);
        hopper::fence_copies();
        let item = queue::item(turn, smem, bp);
        if uniform(item.splits) == 0 {
            break;
        }
        let walk = Walk { turn, q, first_step: step, tiles: uniform(item.tiles) };
        let mut attention = Attention::new(bp);
        if walk.tiles == 0 {
            rings.q.release(turn);
        } else if bp.values_in_keys {
            walk.in_order(&mut attention, rings, &item, args, smem, bp);
        } else {
            walk.overlapped(&mut attention, rings, &item, args, smem, bp);
        }
        attention.finish(&queue::item(turn, smem, bp), args, smem, bp);
        step += walk.tiles;
        turn += 1;
    }
}

/// A consumer's way through the key tiles of one item.
#[derive(CubeType)]
struct Walk {
    turn: u32,
    q: u32,
    first_step: u32,
    tiles: u32,
}

#[cube]
impl Walk {
    /// The stage of the item's `n`th tile, once the tensor cores may read it.
    fn acquire(&self, ring: &Ring, item: &Item, n: u32, #[comptime] bp: Blueprint) -> u32 {
        let stage = ring.acquire(self.first_step + n);
        if bp.bulk_keys.is_none() {
            hopper::fence_copies();
        } else if bp.paging.is_some() || bp.windowed {
            if !item.is_clear(item.first_tile + n) {
                hopper::fence_copies();
            }
        }
        stage
    }

    /// Each tile's softmax runs while the tensor cores multiply the previous tile's values.
    fn overlapped(
        &self,
        attention: &mut Attention,
        rings: &Rings,
        item: &Item,
        args: &Args,
        smem: &mut Smem,
        #[comptime] bp: Blueprint,
    ) {
        arch::scores(&mut attention.scores, smem, self.q, self.acquire(&rings.k, item, 0u32, bp), bp);
        await_products(&mut attention.scores, 0u32);
        rings.k.release(self.first_step);
        attention.weigh(item, item.first_tile, args, smem, bp);
        attention.prepare_values(bp);

        for n in 1..self.tiles {
            let k = self.acquire(&rings.k, item, n, bp);
            hopper::take_turn(bp);
            arch::scores(&mut attention.scores, smem, self.q, k, bp);
            let v = self.acquire(&rings.v, item, n - 1, bp);
            arch::values(&mut attention.sums, &attention.weights, smem, v, bp);
            hopper::pass_turn(bp);
            await_products(&mut attention.scores, 1u32);
            rings.k.release(self.first_step + n);
            attention.weigh(item, item.first_tile + n, args, smem, bp);
            if comptime![!crate::x(1)] {
                // ptxas would hoist the next wait above the softmax. It cannot cross this one, which passes at once.
                hopper::pin_scores(&mut attention.scores);
                rings.v.acquire(self.first_step + n - 1);
            }
            await_products(&mut attention.sums, 0u32);
            rings.v.release(self.first_step + n - 1);
            attention.prepare_values(bp);
        }
        rings.q.release(self.turn);

        let v = self.acquire(&rings.v, item, self.tiles - 1, bp);
        arch::values(&mut attention.sums, &attention.weights, smem, v, bp);
        await_products(&mut attention.sums, 0u32);
        rings.v.release(self.first_step + self.tiles - 1);
    }

    /// Where values are in the keys, overlapping would hold two stages at once and starve the copies.
    fn in_order(
        &self,
        attention: &mut Attention,
        rings: &Rings,
        item: &Item,
        args: &Args,
        smem: &mut Smem,
        #[comptime] bp: Blueprint,
    ) {
        for n in 0..self.tiles {
            let k = self.acquire(&rings.k, item, n, bp);
            hopper::take_turn(bp);
            arch::scores(&mut attention.scores, smem, self.q, k, bp);
            hopper::pass_turn(bp);
            await_products(&mut attention.scores, 0u32);
            if n + 1 == self.tiles {
                rings.q.release(self.turn);
            }
            attention.weigh(item, item.first_tile + n, args, smem, bp);
            attention.prepare_values(bp);
            arch::values(&mut attention.sums, &attention.weights, smem, k, bp);
            await_products(&mut attention.sums, 0u32);
            rings.k.release(self.first_step + n);
        }
    }
}
