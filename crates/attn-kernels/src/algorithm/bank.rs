//! A second level of sums, for products in fp8, whose weights have little range and whose sums keep 13 bits.
//!
//! Every so many keys the softmax starts afresh, and each lane adds what it had to its own part of shared memory, in f16.
//! Segments would do the same through global memory, at thrice the cost.

use super::softmax::Softmax;
use super::stats::{LOWEST, weight};
use crate::abi::{Chunk, chunk_of, float_chunk, float_of};
use crate::chip::{self, Block};
use crate::layout::{RegisterTile, Smem};
use attn_spec::DType;
use cubecl::prelude::*;

/// The keys of a run, which the tensor cores sum in one go.
const RUN_KEYS: u32 = 2048;
/// Takes the largest sum of a segment into the range of f16.
const SHRINK: f32 = 1.0 / 65536.0;

/// A lane's `n`th chunk: first each row's maximum and sum, with the weights of the bank and the latest run; then the sums.
#[cube]
fn place(#[comptime] n: usize, #[comptime] block: Block) -> usize {
    UNIT_POS_X as usize + comptime![(block.bank.unwrap() + n as u32 * block.workers()) as usize]
}

/// Whether a run ends before an item's `n`th tile.
#[cube]
pub fn ends_run(n: u32, #[comptime] block: Block) -> bool {
    n % (RUN_KEYS / block.tiles.keys) == 0 && n > 0
}

/// Whether there was a run before the one that ends with so many `tiles`.
#[cube]
pub fn is_used(tiles: u32, #[comptime] block: Block) -> bool {
    tiles > RUN_KEYS / block.tiles.keys
}

/// Makes `softmax` that of all `tiles`, and banks it. The run's last `pv` may still be running.
#[cube]
pub fn close(softmax: &mut Softmax, factor: f32, tiles: u32, smem: &mut Smem, #[comptime] block: Block) {
    #[unroll]
    for row in 0..block.warps.fragment.rows {
        let none = float_chunk(LOWEST, 0.0f32, 0.0f32, 0.0f32);
        let banked = select(is_used(tiles, block), smem.chunks[place(row, block)], none);
        let row_max = float_of(banked, 0usize).max(softmax.row_max[row]);
        let kept = weight(float_of(banked, 0usize), row_max, factor, block.arch);
        let added = weight(softmax.row_max[row], row_max, factor, block.arch);
        softmax.row_max[row] = row_max;
        softmax.row_sum[row] = fma(float_of(banked, 1usize), kept, softmax.row_sum[row] * added);
        smem.chunks[place(row, block)] = float_chunk(row_max, softmax.row_sum[row], kept, added);
    }
}

/// Then adds the bank to `acc`; and if that `goes_on`, moves it all to the bank.
#[cube]
pub fn settle(
    acc: &mut RegisterTile,
    tiles: u32,
    smem: &mut Smem,
    #[comptime] goes_on: bool,
    #[comptime] block: Block,
) {
    let fragment = block.warps.fragment;
    let unit = comptime![if goes_on { SHRINK } else { 1.0f32 }];
    let (mut kept, mut added) = (Array::<f32>::new(fragment.rows), Array::<f32>::new(fragment.rows));
    #[unroll]
    for row in 0..fragment.rows {
        kept[row] = float_of(smem.chunks[place(row, block)], 2usize) * comptime![unit / SHRINK];
        added[row] = float_of(smem.chunks[place(row, block)], 3usize) * unit;
    }
    #[unroll]
    for n in 0..acc.data.len().comptime() / 8 {
        let mut banked = Chunk::new(0u32);
        if is_used(tiles, block) {
            banked = smem.chunks[place(fragment.rows + n, block)];
        }
        let mut words = Array::<u32>::new(4usize);
        #[unroll]
        for at in 8 * n..8 * n + 8 {
            let earlier = chip::f16_to_f32(banked.extract(at % 8 / 2) >> (at as u32 % 2 * 16));
            acc.data[at] = fma(earlier, kept[fragment.row_of(at)], acc.data[at] * added[fragment.row_of(at)]);
            if at % 2 == 1 {
                words[at % 8 / 2] = chip::pair(acc.data[at - 1], acc.data[at], DType::F16, block.arch);
            }
        }
        if goes_on {
            smem.chunks[place(fragment.rows + n, block)] = chunk_of(&words, 0usize);
        }
    }
    if goes_on {
        acc.clear();
    }
}
