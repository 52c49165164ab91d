//! From a lane's means to global memory, eight neighbouring columns at a time.

use super::partials::{keep_means, keep_stats, partial_at};
use super::regroup::{own_eight, regroup};
use super::stats::{RowStats, Stats};
use crate::abi::{Args, Aux, Item};
use crate::chip::{self, Arch, Block};
use crate::kv::{is_prefix, split_of, store};
use crate::layout::{RegisterTile, Smem, Warps, lane_row, part, warp_column, warp_row};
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

/// Writes the result of [`eight_words`] into the output's row at `start`, so many eights `ahead` of its `first`.
#[cube]
pub fn store_eight(
    words: &Array<u32>,
    start: usize,
    first: u32,
    ahead: u32,
    args: &mut Args,
    #[comptime] arch: Arch,
) {
    let size = comptime![args.problem.value_size - args.problem.padding[1]];
    if comptime![args.problem.is_loose()] {
        store(&mut args.out, words, start, (8 * (first + ahead), size.runtime()), 8usize, arch);
    } else {
        // What is ahead stays a constant, and so part of the instruction.
        let start = start + first as usize * comptime![args.problem.out_type.bytes() / 2];
        store(&mut args.out, words, start, (8 * ahead, size.runtime()), 8usize, arch);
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
    let v_scale = args.scaled(args.scalars.v_scale, item.request, item.kv_head, Aux::ValueScale);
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
        write_partial(means, stats, first_group, item, args, smem, block);
    } else {
        let stats = conclude(means, stats, item, lane_row(0usize, block.warps), args);
        write_rows(means, &stats, first_group, item, args, smem, block);
    }
}

/// [`partial_at`] for the item's own result.
#[cube]
fn own_partial_at(
    item: &Item,
    row: u32,
    args: &Args,
    smem: &Smem,
    #[comptime] block: Block,
) -> (usize, usize) {
    let mut member = 0u32;
    if is_prefix(item, block) {
        member = row / comptime![args.problem.group] / item.q_len;
    }
    let own = split_of(item, member, args, smem, block);
    partial_at(&own, own.split, row - member * own.rows, args)
}

/// Whether this lane speaks for all who share its rows.
#[cube]
fn is_first_partner(#[comptime] warps: Warps) -> bool {
    part(warps) + warp_column(warps) == 0
}

/// In f32, partners' runs already fill whole sectors of memory.
#[cube]
fn write_partial(
    means: &RegisterTile,
    stats: &RowStats,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &Smem,
    #[comptime] block: Block,
) {
    let (size, warps, fragment) = comptime![(args.problem.value_size, block.warps, block.warps.fragment)];
    let width = comptime![args.problem.partial_width()];
    let first = warp_column(warps) + first_group * 8 * fragment.partners + part(warps) * fragment.run as u32;
    #[unroll]
    for held in 0..fragment.rows {
        let row = lane_row(held, warps);
        if row < item.rows {
            let (stats_at, start) = own_partial_at(item, row, args, smem, block);
            let start = start + first as usize / width;
            #[unroll]
            for n in 0..comptime![means.per_row / width] {
                let exists = if size == warps.across * warps.columns {
                    true.runtime()
                } else {
                    first + fragment.column(width * n) < size
                };
                if exists {
                    keep_means(
                        start + fragment.column(width * n) as usize / width,
                        means,
                        held,
                        width * n,
                        args,
                    );
                }
            }
            if is_first_partner(warps) {
                keep_stats(stats_at, &stats.get(held), args);
            }
        }
    }
}

#[cube]
fn write_rows(
    means: &RegisterTile,
    stats: &RowStats,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (problem, warps) = comptime![(args.problem, block.warps)];
    let first = warp_column(warps) / 8 + own_eight(first_group, warps);
    #[unroll]
    for held in 0..warps.fragment.rows {
        if has_rows(held, item, block) {
            let row = lane_row(held, warps);
            let start = item.start(row, &args.out, problem.group);
            #[unroll]
            for group in 0..comptime![means.per_row / 8] {
                let mut words = eight_words(means, held, group, problem.out_type, block.arch);
                let ahead = group as u32 * warps.fragment.partners;
                regroup(&mut words, smem, block);
                if row < item.rows && first + ahead < problem.value_size / 8 {
                    store_eight(&words, start, first, ahead, args, block.arch);
                }
            }
            if is_first_partner(warps) && row < item.rows {
                write_lse(&stats.get(held), item, row, args, block.arch);
            }
        }
    }
}
