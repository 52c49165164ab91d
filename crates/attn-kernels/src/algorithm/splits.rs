//! Folds the splits of a row tile, in an order that does not depend on timing. A cell is eight columns of a row.
//!
//! Blocks never wait for each other: the last to arrive folds what all have left in the workspace. Where that would take
//! long, or blocks cannot see each other's writes, a second launch spreads the cells over the device.

use super::epilogue::{conclude, eight_words, store_eight, write_lse};
use super::partials::{partial_at, read_means, read_stats};
use super::stats::{Blend, LOWEST, Stats};
use crate::abi::{Args, FLAT_THREADS, Item, MERGE_BATCH, MOST_MEMBERS};
use crate::chip::{self, Arch, Block};
use crate::kv::{is_prefix, split_of};
use crate::layout::Smem;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// Up to two to this power of lanes divide the splits of a cell.
fn team_levels(arch: Arch) -> u32 {
    arch.matrices.map_or(4, |matrices| matrices.lanes[0].ilog2().min(4))
}

/// The cells that a thread folds together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cells {
    count: u32,
    stride: u32,
    arch: Arch,
}

/// A shared prefix is a split of each of its members, for each of which a lane arrives.
#[cube]
pub fn merge_if_last(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let group = comptime![args.problem.group];
    let is_shared = chip::same_for_warp(is_prefix(item, block) as u32, block.arch) == 1;
    let mut completed = 0u32;
    chip::sync_workers(block);
    if UNIT_POS_X == 0 || (is_shared & (UNIT_POS_X * item.q_len * group < item.rows)) {
        let own = split_of(item, UNIT_POS_X, args, smem, block);
        if chip::increment(&mut args.slices.counters, own.counter as usize, true, block.arch) + 1
            == own.splits
        {
            args.slices.counters[own.counter as usize].store(0u32);
            completed = 1u32 << UNIT_POS_X;
        }
    }
    if block.shares_prefixes {
        if is_shared {
            #[unroll]
            for level in 0..comptime![MOST_MEMBERS.ilog2()] {
                completed |= chip::exchange(completed, 1u32 << level, smem, block.arch);
            }
        }
    }
    if UNIT_POS_X == 0 {
        smem.words[0] = completed;
    }
    chip::sync_workers(block);
    let cells =
        comptime![Cells { count: args.problem.merged_cells(), stride: block.workers(), arch: block.arch }];
    if block.shares_prefixes {
        let mut pending = smem.words[0];
        while pending != 0 {
            let member = 31 - pending.leading_zeros();
            pending ^= 1u32 << member;
            let own = split_of(item, member, args, smem, block);
            merge_range(&own, 0u32, own.rows * comptime![args.problem.value_size / 8], args, cells);
        }
    } else if smem.words[0] == 1 {
        merge_range(item, 0u32, item.rows * comptime![args.problem.value_size / 8], args, cells);
    }
}

/// For a block of the second launch: its part of the cells that fall to this split.
#[cube]
pub fn merge_share(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] arch: Arch) {
    let (all, is_invariant) =
        (item.rows * comptime![args.problem.value_size / 8], comptime![args.problem.batch_invariant]);
    // Where splits are segments or prefixes, only the first is sure to be an item that comes here.
    let shares = CUBE_COUNT_Y
        * if is_invariant { 1u32.runtime() } else { select(item.has_prefix == 1, 1u32, item.splits) };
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
    let levels = comptime![team_levels(arch)];
    let team = 1u32 << (32 - ((item.splits - 1) / MERGE_BATCH).leading_zeros()).min(levels);
    for cells in range_stepped(first, end, FLAT_THREADS / team) {
        let (cell, rank) = (cells + UNIT_POS_X / team, UNIT_POS_X % team);
        let mut blends = fold(item, cell, rank, team, args, comptime![Cells { count: 1, stride: 0, arch }]);
        #[unroll]
        for level in 0..levels {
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
            let (both, exists) = (read_stats(stats_at, args), split < item.splits);
            parts.push(Stats {
                row_max: select(exists, both.extract(0usize), LOWEST),
                row_sum: select(exists, both.extract(1usize), 0.0f32),
            });
            read_means(&mut values, 8 * n, start, chunk, args);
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
    store_eight(&words, item.start(row, &args.out, args.problem.group), chunk as u32, 0u32, args, arch);
    if chunk == 0 {
        write_lse(&stats.get(0usize), item, row, args, arch);
    }
}
