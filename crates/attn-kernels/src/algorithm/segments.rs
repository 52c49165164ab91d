//! A block takes a long run of keys in segments, since sums in f32 would lose the faint ones among too many.
//!
//! From one segment to the next, each lane keeps its result in scratch of its own.

use super::epilogue;
use super::stats::{RowStats, Shares, Stats};
use crate::abi::{Args, Item, float_chunk, float_of};
use crate::chip::Block;
use crate::layout::{RegisterTile, Smem, Warps};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// A lane's chunks: the means so far in fours, the latest segment's, then each row's statistics.
pub fn carry_chunks(warps: Warps) -> u32 {
    (warps.fragment.registers(warps.columns) / 2 + warps.fragment.rows) as u32
}

/// Where its `n`th lies.
#[cube]
fn place(n: usize, #[comptime] warps: Warps) -> usize {
    (CUBE_POS_X * comptime![carry_chunks(warps) * warps.threads()] + UNIT_POS_X) as usize
        + n * warps.threads() as usize
}

/// Folds a segment's result into that of the earlier ones. It keeps that for the next, or delivers it.
#[cube]
pub fn carry(
    means: &RegisterTile,
    stats: &mut RowStats,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let fours = means.data.len().comptime() / 4;
    keep(&means.data, item.resumes as usize * fours, args, block.warps);
    if item.resumes == 1 {
        fold(stats, item, args, smem, fours, block);
    }
    #[unroll]
    for row in 0..block.warps.fragment.rows {
        let both = stats.get(row);
        args.slices.carry[place(2 * fours + row, block.warps)] =
            float_chunk(both.row_max, both.row_sum, 0.0f32, 0.0f32);
    }
}

#[cube]
fn keep(means: &Array<f32>, first: usize, args: &mut Args, #[comptime] warps: Warps) {
    #[unroll]
    for n in 0..means.len().comptime() / 4 {
        args.slices.carry[place(first + n, warps)] =
            float_chunk(means[4 * n], means[4 * n + 1], means[4 * n + 2], means[4 * n + 3]);
    }
}

/// This takes both results from memory, eight columns of each row at a time. Folding into `acc`, or in
/// straight code, makes ptxas spill.
#[cube]
fn fold(
    stats: &mut RowStats,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] fours: usize,
    #[comptime] block: Block,
) {
    let fragment = block.warps.fragment;
    let mut shares = Sequence::<Shares>::new();
    #[unroll]
    for row in 0..fragment.rows {
        let (latest, kept) = (stats.get(row), args.slices.carry[place(2 * fours + row, block.warps)]);
        stats.set(row, &Stats { row_max: float_of(kept, 0usize), row_sum: float_of(kept, 1usize) });
        shares.push(stats.add(row, &latest, LOG2_E));
    }
    let step = 2 * fragment.rows;
    let unforeseen_zero = item.tiles >> 31;
    for group in 0..(fours / step) as u32 + unforeseen_zero {
        let (first, mut means) = (group as usize * step, RegisterTile::zeros(fragment, 8usize));
        #[unroll]
        for n in 0..step {
            let kept = args.slices.carry[place(first + n, block.warps)];
            let latest = args.slices.carry[place(fours + first + n, block.warps)];
            #[unroll]
            for i in 4 * n..4 * n + 4 {
                means.data[i] =
                    shares.index(fragment.row_of(i)).mix(float_of(kept, i % 4), float_of(latest, i % 4));
            }
        }
        if item.later_tiles > 0 {
            keep(&means.data, first, args, block.warps);
        } else {
            epilogue::deliver(&mut means, &*stats, group, item, args, smem, block);
        }
    }
}
