//! The consumers' loop in which tiles go one by one, and only other warpgroups fill the gaps.
//!
//! If two warpgroups divide the columns of the same rows, the first computes the probabilities for both.

use super::rings::Rings;
use crate::abi::{Args, chunk_of, float_chunk, float_of};
use crate::chip::{self, Block, Relay, WARPGROUP, await_products, pass_turn, take_turn, uniform};
use crate::{algorithm::Attention, layout::Smem, pipeline::queue};
use cubecl::prelude::*;

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let follows = if block.shares_probs { chip::warpgroup_index() == 1 } else { false.runtime() };
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        let item = rings.await_item(turn, smem);
        if uniform(item.splits) == 0 {
            break;
        }
        let tiles = uniform(item.tiles);
        let mut attention = Attention::new(args, block);
        for n in 0..tiles {
            rings.await_keys(step, &item, n);
            if follows {
                rings.release_scored(turn, step, n + 1 == tiles);
                receive(&mut attention, step, args, smem, block);
            } else {
                take_turn(block);
                attention.qk(&rings.q.tile(turn), &rings.k.tile(step), smem);
                pass_turn(block);
                await_products(&mut attention.scores, 0u32);
                rings.release_scored(turn, step, n + 1 == tiles);
                attention.update_softmax(&item, n, step, args, smem);
                attention.round_probs();
                if block.shares_probs {
                    send(&mut attention, step, args, smem, block);
                }
            }
            attention.rescale(n, smem);
            if block.has_values() {
                rings.await_values(step, &item, n);
            }
            attention.pv(&rings.v.tile(step), smem);
            await_products(&mut attention.acc, 0u32);
            rings.v.release(step);
            step += 1;
        }
        attention.finish(&queue::item(turn, smem, block), args, smem);
        turn += 1;
    }
}

/// Where a lane's `n`th chunk passes to the same lane of the other warpgroup.
#[cube]
fn place(#[comptime] n: usize, #[comptime] block: Block) -> usize {
    (UNIT_POS_X % WARPGROUP + (block.relay + n as u32 * WARPGROUP)) as usize
}

#[cube]
fn send(attention: &mut Attention, step: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let (row_max, row_sum) = (&attention.softmax.row_max, &attention.softmax.row_sum);
    let relay = Relay::new(smem, block);
    relay.begin_sending(step);
    smem.chunks[place(0usize, block)] = float_chunk(row_max[0], row_max[1], row_sum[0], row_sum[1]);
    #[unroll]
    for n in 0..attention.probs.len().comptime() / 4 {
        smem.chunks[place(n + 1, block)] = chunk_of(&attention.probs, 4 * n);
    }
    if comptime![args.problem.scaled_by_token()[1]] {
        let gain = &attention.gains.gain;
        smem.chunks[place(attention.probs.len().comptime() / 4 + 1, block)] =
            float_chunk(gain[0], gain[1], 0.0f32, 0.0f32);
    }
    relay.end_sending();
}

#[cube]
fn receive(attention: &mut Attention, step: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let relay = Relay::new(smem, block);
    relay.begin_receiving(step);
    let state = smem.chunks[place(0usize, block)];
    #[unroll]
    for row in 0..2usize {
        attention.softmax.move_max(row, float_of(state, row), args.to_base_2());
        attention.softmax.row_sum[row] = float_of(state, 2 + row);
        if comptime![args.problem.scaled_by_token()[1]] {
            let gains = smem.chunks[place(attention.probs.len().comptime() / 4 + 1, block)];
            attention.gains.change(row, float_of(gains, row), &mut attention.softmax);
        }
    }
    #[unroll]
    for i in 0..attention.probs.len() {
        attention.probs[i] = smem.chunks[place(i / 4 + 1, block)].extract(i % 4);
    }
    relay.end_receiving();
}
