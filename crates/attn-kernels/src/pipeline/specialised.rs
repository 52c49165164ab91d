//! One warpgroup copies, running ahead across work items, while the others compute.

use crate::arch::hopper::{self, Ring, WARPGROUP, await_products, uniform};
use crate::arch::{self, tile::Smem};
use crate::attention::source::{KeyRows, Operand, are_readable, copy_queries, find_pages, slot_of};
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
        // Keys run a tile ahead of values, in the order that consumers free and need them.
        for n in 0..item.tiles {
            fill(&rings.k, &item, n, step, Operand::Keys, args, smem, bp);
            if n > 0 {
                fill(&rings.v, &item, n - 1, step, Operand::Values, args, smem, bp);
            }
        }
        // Drawing the next item here keeps blocks balanced, while the wait below hides the round trip.
        queue::post_next(turn, args, smem, bp);
        if item.tiles > 0 {
            fill(&rings.v, &item, item.tiles - 1, step, Operand::Values, args, smem, bp);
        }
        step += item.tiles;
        hopper::sync_producers();
        turn += 1;
    }
    hopper::finish_copies();
}

/// Stages an item's `n`th tile. The copy engine moves those that are readable throughout; threads gather the
/// others row by row.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fill(
    ring: &Ring,
    item: &Item,
    n: u32,
    first_step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let (tile, step) = (item.first_tile + n, first_step + n);
    if operand == Operand::Keys || !bp.values_in_keys {
        if !bp.gathers() {
            bulk_copy(ring, item, tile, step, operand, args, bp);
        } else if bp.bulk_keys.is_none() {
            gather(ring, KeyRows::find(item, tile, args, bp), step, operand, args, smem, bp);
        } else if are_readable(item, tile * bp.tiles.keys, bp.tiles.keys, args, bp) {
            bulk_copy(ring, item, tile, step, operand, args, bp);
        } else {
            gather(ring, KeyRows::find(item, tile, args, bp), step, operand, args, smem, bp);
        }
    }
}

#[cube]
fn gather(
    ring: &Ring,
    rows: KeyRows,
    step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    rows.copy(operand, ring.reserve(step), args, smem, bp);
    ring.publish(step);
}

#[cube]
fn bulk_copy(
    ring: &Ring,
    item: &Item,
    tile: u32,
    step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let box_keys = bp.bulk_keys.unwrap();
    let boxes = bp.tiles.keys / box_keys;
    // A warp issues its lanes' copies one after another, so neighbouring boxes go to different warps.
    let index = UNIT_POS_X % 32 * 4 + UNIT_POS_X % WARPGROUP / 32;
    let row = index % boxes * box_keys;
    let key = tile * bp.tiles.keys + row;
    let pages = find_pages(item, key, 1u32, 0u32, args, bp);
    let map = if operand == Operand::Keys { args.k_map } else { args.v_map };
    ring.fill(step, map, row, index / boxes, (pages[0], slot_of(key, bp), item.kv_head));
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
        } else if bp.gathers() {
            if !item.is_clear(item.first_tile + n) {
                hopper::fence_copies();
            }
        }
        stage
    }

    /// The queries are free as soon as the last tile's scores are in.
    fn release_queries_after(&self, rings: &Rings, n: u32) {
        if n + 1 == self.tiles {
            rings.q.release(self.turn);
        }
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
        self.release_queries_after(rings, 0u32);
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
            self.release_queries_after(rings, n);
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
            self.release_queries_after(rings, n);
            attention.weigh(item, item.first_tile + n, args, smem, bp);
            attention.prepare_values(bp);
            arch::values(&mut attention.sums, &attention.weights, smem, k, bp);
            await_products(&mut attention.sums, 0u32);
            rings.k.release(self.first_step + n);
        }
    }
}
