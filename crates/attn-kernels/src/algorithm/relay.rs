//! Warps that have the same rows each compute the scores of some keys, and pass them on through shared memory.

use crate::abi::{float_chunk, float_of};
use crate::chip::Block;
use crate::layout::{RegisterTile, Smem, lane, warp_column, warp_row};
use cubecl::prelude::*;

/// The first of a tile's keys that are this warp's.
#[cube]
pub fn first_key(#[comptime] block: Block) -> u32 {
    warp_column(block.warps) / block.warps.columns * (block.tiles.keys / block.warps.across)
}

/// Where a lane's `n`th four scores from `key` lie.
#[cube]
fn place(key: u32, #[comptime] n: usize, #[comptime] block: Block) -> usize {
    let earlier = (warp_row(block.warps) * block.tiles.keys + key * block.warps.rows) / 4;
    (block.relay + earlier + lane(block.warps)) as usize + n * block.warps.fragment.lanes as usize
}

#[cube]
pub fn send(own: &RegisterTile, smem: &mut Smem, #[comptime] block: Block) {
    #[unroll]
    for n in 0..own.data.len().comptime() / 4 {
        smem.chunks[place(first_key(block), n, block)] =
            float_chunk(own.data[4 * n], own.data[4 * n + 1], own.data[4 * n + 2], own.data[4 * n + 3]);
    }
}

/// A barrier must lie between sending and receiving.
#[cube]
pub fn receive(scores: &mut RegisterTile, smem: &Smem, #[comptime] block: Block) {
    #[unroll]
    for i in 0..scores.data.len() {
        scores.data[i] = float_of(smem.chunks[place(0u32, i / 4, block)], i % 4);
    }
}
