//! From a lane's means to global memory, eight neighbouring columns at a time.

use super::regroup::{own_eight, regroup};
use super::stats::{RowStats, Stats};
use crate::abi::{Args, Aux, Chunk, Item, chunk_of};
use crate::chip::{self, Arch, Block};
use crate::layout::{RegisterTile, Smem, lane_row, part, warp_column, warp_row};
use attn_spec::DType;
use cubecl::prelude::*;
use std::f32::consts::{LN_2, LOG2_E};

/// A row's `group`th eight values, as the words of `dtype` elements.
#[cube]
pub fn eight_words(
    means: &RegisterTile,
    #[comptime] row: usize,
    #[comptime] group: usize,
    #[comptime] dtype: DType,
    #[comptime] arch: Arch,
) -> Array<u32> {
    let mut words = Array::<u32>::new(2 * dtype.bytes());
    #[unroll]
    for i in 0..2 * dtype.bytes() {
        words[i] = if dtype.bytes() == 4 {
            u32::reinterpret(means.get(row, 8 * group + i))
        } else {
            chip::pair(means.get(row, 8 * group + 2 * i), means.get(row, 8 * group + 2 * i + 1), dtype, arch)
        };
    }
    words
}

/// Writes the result of [`eight_words`] at `at`, which counts eights of elements.
#[cube]
pub fn store_eight(out: &mut [Chunk], at: usize, words: &Array<u32>) {
    if words.len().comptime() == 4 {
        out[at] = chunk_of(words, 0usize);
    } else {
        out[2 * at] = chunk_of(words, 0usize);
        out[2 * at + 1] = chunk_of(words, 4usize);
    }
}

/// Whether any lane of the warp may have a `held`th row that is the item's.
#[cube]
pub fn has_rows(#[comptime] held: usize, item: &Item, #[comptime] block: Block) -> bool {
    let ahead = held as u32 * block.warps.fragment.row_stride();
    let first = chip::same_for_warp(warp_row(block.warps), block.arch) + ahead;
    if block.arch.has_independent_warps { first < item.rows } else { true.runtime() }
}

/// Makes outputs of the means of finished rows, from `first_row`, and gives their final statistics.
#[cube]
pub fn conclude(
    means: &mut RegisterTile,
    stats: &RowStats,
    item: &Item,
    first_row: u32,
    args: &Args,
) -> RowStats {
    let (problem, fragment) = comptime![(args.problem, means.fragment)];
    let mut stats = stats.copy();
    if problem.has(Aux::Sinks) {
        #[unroll]
        for row in 0..fragment.rows {
            let head = item.query_and_head(first_row + row as u32 * fragment.row_stride(), problem.group).1;
            let sink = Stats::of(args.aux(Aux::Sinks).get(head, 0u32, 0u32, 0u32), true);
            let share = stats.add(row, &sink, LOG2_E).mix(1.0f32, 0.0f32);
            #[unroll]
            for n in 0..means.per_row {
                means.data[fragment.register(row, n)] *= share;
            }
        }
    }
    let v_scale = args.scaled(args.scalars.v_scale, item.kv_head, Aux::ValueScale);
    if v_scale != 1.0 {
        #[unroll]
        for i in 0..means.data.len() {
            means.data[i] *= v_scale;
        }
    }
    if problem.batch_invariant {
        // Folding an empty segment changes nothing but the sign of a zero.
        #[unroll]
        for i in 0..means.data.len() {
            means.data[i] = select(u32::reinterpret(means.data[i]) << 1 == 0, 0.0f32, means.data[i]);
        }
    }
    stats
}

#[cube]
pub fn write_lse(stats: &Stats, item: &Item, row: u32, args: &mut Args, #[comptime] arch: Arch) {
    if comptime![args.problem.lse] {
        let at = item.offset(row, &args.scalars.lse, args.problem.group);
        args.slices.lse[at] = stats.lse(LN_2, args.scalars.lse_per_nat, arch);
    }
}

/// Where a split keeps a row: its place in `partial_stats`, and its first chunk in `partial_out`.
#[cube]
pub fn partial_at(item: &Item, split: u32, row: u32, args: &Args) -> (usize, usize) {
    let at = (item.partial_row + split * item.rows + row) as usize;
    (at, at * comptime![args.problem.value_size as usize / 4])
}

/// Writes a lane's result, or the part of it that starts at its `first_group` of eight columns: to the output, or to the
/// workspace if other blocks share its rows.
#[cube]
pub fn deliver(
    means: &mut RegisterTile,
    stats: &RowStats,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    if item.whole == 0 {
        write_rows(means, stats, first_group, item, args, smem, true, block);
    } else {
        let stats = conclude(means, stats, item, lane_row(0usize, block.warps), args);
        write_rows(means, &stats, first_group, item, args, smem, false, block);
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn write_rows(
    means: &RegisterTile,
    stats: &RowStats,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] is_partial: bool,
    #[comptime] block: Block,
) {
    let (problem, warps) = comptime![(args.problem, block.warps)];
    let dtype = comptime![if is_partial { DType::F32 } else { problem.out_type }];
    #[unroll]
    for held in 0..warps.fragment.rows {
        if has_rows(held, item, block) {
            let row = lane_row(held, warps);
            let (stats_at, partial) = partial_at(item, item.split, row, args);
            let start = if is_partial { partial } else { item.offset(row, &args.scalars.out, problem.group) };
            #[unroll]
            for group in 0..comptime![means.per_row / 8] {
                let mut words = eight_words(means, held, group, dtype, block.arch);
                regroup(&mut words, smem, block);
                let chunk = warp_column(warps) / 8 + own_eight(first_group + group as u32, warps);
                if row < item.rows && chunk < problem.value_size / 8 {
                    if is_partial {
                        args.slices.partial_out[start + 2 * chunk as usize] = chunk_of(&words, 0usize);
                        args.slices.partial_out[start + 2 * chunk as usize + 1] = chunk_of(&words, 4usize);
                    } else {
                        store_eight(&mut args.slices.out, start + chunk as usize, &words);
                    }
                }
            }
            // One lane speaks for all who share a row.
            if part(warps) + warp_column(warps) == 0 && row < item.rows {
                let stats = stats.get(held);
                if is_partial {
                    let mut both = Vector::<f32, Const<2>>::empty();
                    both.insert(0usize, stats.row_max);
                    both.insert(1usize, stats.row_sum);
                    args.slices.partial_stats[stats_at] = both;
                } else {
                    write_lse(&stats, item, row, args, block.arch);
                }
            }
        }
    }
}
