//! The consumers' loop in which tiles go one by one, and only other warpgroups fill the gaps.
//!
//! If two warpgroups divide the columns of the same rows, the first computes the weights for both.

use super::{Rings, acquire_tile};
use crate::arch::hopper::{self, Relay, WARPGROUP, await_products, uniform};
use crate::arch::{self, tile::Smem};
use crate::attention::{Attention, args::Args};
use crate::blueprint::Blueprint;
use crate::schedule::queue;
use crate::signature::{chunk, chunk_of};
use cubecl::prelude::*;

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let follows = if bp.shares_weights() { hopper::warpgroup_index() == 1 } else { false.runtime() };
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        let item = rings.acquire_item(turn, smem, bp);
        if uniform(item.splits) == 0 {
            break;
        }
        let tiles = uniform(item.tiles);
        let mut attention = Attention::new(bp);
        for n in 0..tiles {
            acquire_tile(&rings.k, step, &item, n, bp);
            if follows {
                rings.release_scored(turn, step, n + 1 == tiles, bp);
                receive(&mut attention, step, args, smem, bp);
            } else {
                hopper::take_turn(bp);
                arch::scores(&mut attention.scores, smem, rings.q.stage(turn), rings.k.stage(step), bp);
                hopper::pass_turn(bp);
                await_products(&mut attention.scores, 0u32);
                rings.release_scored(turn, step, n + 1 == tiles, bp);
                attention.weigh(&item, item.first_tile + n, args, smem, bp);
                attention.round_weights(bp);
                if bp.shares_weights() {
                    send(&mut attention, step, smem, bp);
                }
            }
            attention.rescale();
            if !bp.values_in_keys {
                acquire_tile(&rings.v, step, &item, n, bp);
            }
            arch::values(&mut attention.sums, &attention.weights, smem, rings.v.stage(step), bp);
            await_products(&mut attention.sums, 0u32);
            rings.v.release(step);
            step += 1;
        }
        attention.finish(&queue::item(turn, smem, bp), args, smem, bp);
        turn += 1;
    }
}

/// Where a lane's `n`th chunk passes to the same lane of the other warpgroup.
#[cube]
fn place(#[comptime] n: usize, #[comptime] bp: Blueprint) -> usize {
    (UNIT_POS_X % WARPGROUP + (bp.relay() + n as u32 * WARPGROUP)) as usize
}

#[cube]
fn send(attention: &mut Attention, step: u32, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let (peak, total) = (&attention.softmax.peak, &attention.softmax.total);
    let relay = Relay::new(smem, bp);
    relay.begin_sending(step);
    smem.chunks[place(0usize, bp)] = chunk(
        u32::reinterpret(peak[0]),
        u32::reinterpret(peak[1]),
        u32::reinterpret(total[0]),
        u32::reinterpret(total[1]),
    );
    #[unroll]
    for n in 0..attention.weights.len().comptime() / 4 {
        smem.chunks[place(n + 1, bp)] = chunk_of(&attention.weights, 4 * n);
    }
    relay.end_sending();
}

#[cube]
fn receive(attention: &mut Attention, step: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let relay = Relay::new(smem, bp);
    relay.begin_receiving(step);
    let state = smem.chunks[place(0usize, bp)];
    #[unroll]
    for row in 0..2usize {
        attention.softmax.move_peak(row, f32::reinterpret(state.extract(row)), args.to_base_2(bp));
        attention.softmax.total[row] = f32::reinterpret(state.extract(2 + row));
    }
    #[unroll]
    for i in 0..attention.weights.len() {
        attention.weights[i] = smem.chunks[place(i / 4 + 1, bp)].extract(i % 4);
    }
    relay.end_receiving();
}
