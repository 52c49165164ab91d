//! Folds the splits of a row tile, in an order that does not depend on timing. A cell is eight columns of a row.
//!
//! Blocks never wait for each other: the last to arrive folds what all have left in the workspace. Where that would take
//! long, or blocks cannot see each other's writes, a second launch spreads the cells over the device.

use super::epilogue::{conclude, eight_words, partial_at, store_eight, write_lse};
use super::stats::{Blend, LOWEST, Stats};
use crate::abi::{Args, FLAT_THREADS, Item, MERGE_BATCH};
use crate::chip::{self, Arch, Block};
use crate::layout::Smem;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// Up to two to this power of lanes divide the splits of a cell.
const TEAM_LEVELS: u32 = 4;

/// The cells that a thread folds together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cells {
    count: u32,
    stride: u32,
    arch: Arch,
}

#[cube]
pub fn merge_if_last(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    chip::sync_workers(block);
    if UNIT_POS_X == 0 {
        let arrived = chip::increment(&mut args.slices.counters, item.counter as usize, true, block.arch) + 1;
        if arrived == item.splits {
            args.slices.counters[item.counter as usize].store(0u32);
        }
        smem.words[0] = arrived;
    }
    chip::sync_workers(block);
    if smem.words[0] == item.splits {
        // Wide rows give a thread many cells, and are seldom split more than a few times.
        let size = comptime![args.problem.value_size];
        let count = comptime![if size > 256 { 4u32 } else { 1u32 }];
        merge_range(
            item,
            0u32,
            item.rows * (size / 8),
            args,
            comptime![Cells { count, stride: block.workers(), arch: block.arch }],
        );
    }
}

/// For a block of the second launch: its part of the cells that fall to this split.
#[cube]
pub fn merge_share(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] arch: Arch) {
    let (all, is_invariant) =
        (item.rows * comptime![args.problem.value_size / 8], comptime![args.problem.batch_invariant]);
    // A batch-invariant item may have several splits, so only the first is sure to be any item's.
    let shares = CUBE_COUNT_Y * if is_invariant { 1u32.runtime() } else { item.splits };
    let share = (CUBE_COUNT_Y * item.split + CUBE_POS_Y).min(shares);
    let (first, end) = (all * share / shares, (all * (share + 1) / shares).min(all));
    let has_teams = comptime![arch.has_independent_warps && !args.problem.batch_invariant];
    let is_deep = if has_teams { item.splits > MERGE_BATCH / 2 } else { false.runtime() };
    if is_deep {
        if has_teams {
            merge_in_teams(item, first, end, args, smem, arch);
        }
    } else {
        merge_range(
            item,
            first,
            end,
            args,
            comptime![Cells { count: if has_teams { 4 } else { 1 }, stride: FLAT_THREADS, arch }],
        );
    }
}

#[cube]
fn merge_range(item: &Item, first: u32, end: u32, args: &mut Args, #[comptime] cells: Cells) {
    for cell in range_stepped(first + UNIT_POS_X, end, cells.count * cells.stride) {
        let mut blends = fold(item, cell, 0u32, 1u32, args, cells);
        #[unroll]
        for n in 0..cells.count {
            if cell + n * cells.stride < end {
                write_cell(blends.index_mut(n as usize), item, cell + n * cells.stride, args, cells.arch);
            }
        }
    }
}

/// Neighbouring lanes take turns at a cell's batches of splits, and then fold what they have.
#[cube]
fn merge_in_teams(
    item: &Item,
    first: u32,
    end: u32,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] arch: Arch,
) {
    let team = 1u32 << (32 - ((item.splits - 1) / MERGE_BATCH).leading_zeros()).min(TEAM_LEVELS);
    for cells in range_stepped(first, end, FLAT_THREADS / team) {
        let (cell, rank) = (cells + UNIT_POS_X / team, UNIT_POS_X % team);
        let mut blends = fold(item, cell, rank, team, args, comptime![Cells { count: 1, stride: 0, arch }]);
        #[unroll]
        for level in 0..TEAM_LEVELS {
            if team > 1u32 << level {
                blends.index_mut(0usize).add_lane(1u32 << level, smem);
            }
        }
        if cell < end && rank == 0 {
            write_cell(blends.index_mut(0usize), item, cell, args, arch);
        }
    }
}

/// The (row, chunk) of a cell.
#[cube]
fn place(cell: u32, args: &Args) -> (u32, usize) {
    let eights = comptime![args.problem.value_size / 8];
    (cell / eights, (cell % eights) as usize)
}

/// The cells from `first`, over the batches of splits that fall to this `rank` in a `team`.
#[cube]
fn fold(
    item: &Item,
    first: u32,
    rank: u32,
    team: u32,
    args: &Args,
    #[comptime] cells: Cells,
) -> Sequence<Blend> {
    let mut blends = Sequence::<Blend>::new();
    #[unroll]
    for _ in 0..cells.count {
        blends.push(Blend::new(cells.arch));
    }
    let batch = MERGE_BATCH / cells.count;
    for first_split in range_stepped(rank * batch, item.splits, team * batch) {
        let mut parts = Sequence::<Stats>::new();
        let mut values = Array::<f32>::new(8 * MERGE_BATCH as usize);
        #[unroll]
        for n in 0..MERGE_BATCH as usize {
            let split = first_split + n as u32 / cells.count;
            let (row, chunk) = place(first + n as u32 % cells.count * cells.stride, args);
            let (stats_at, start) =
                partial_at(item, split.min(item.splits - 1), row.min(item.rows - 1), args);
            let (both, exists) = (args.slices.partial_stats[stats_at], split < item.splits);
            parts.push(Stats {
                row_max: select(exists, both.extract(0usize), LOWEST),
                row_sum: select(exists, both.extract(1usize), 0.0f32),
            });
            #[unroll]
            for half in 0..2usize {
                let four = args.slices.partial_out[start + 2 * chunk + half];
                #[unroll]
                for i in 0..4usize {
                    values[8 * n + 4 * half + i] = f32::reinterpret(four.extract(i));
                }
            }
        }
        if comptime![args.problem.batch_invariant] {
            #[unroll]
            for n in 0..MERGE_BATCH as usize {
                blends.index_mut(n % cells.count as usize).add(parts.index(n), LOG2_E, &values, 8 * n);
            }
        } else {
            #[unroll]
            for n in 0..cells.count as usize {
                blends.index_mut(n).add_together(&parts, &values, n, cells.count as usize);
            }
        }
    }
    blends
}

#[cube]
fn write_cell(blend: &mut Blend, item: &Item, cell: u32, args: &mut Args, #[comptime] arch: Arch) {
    let (row, chunk) = place(cell, args);
    let stats = conclude(&mut blend.means, &blend.stats, item, row, args);
    let words = eight_words(&blend.means, 0usize, 0usize, args.problem.out_type, arch);
    let start = item.offset(row, &args.scalars.out, args.problem.group);
    store_eight(&mut args.slices.out, start + chunk, &words);
    if chunk == 0 {
        write_lse(&stats.get(0usize), item, row, args, arch);
    }
}
