//! Folds the splits of a row tile, in their own order, so the result does not depend on timing.
//!
//! Blocks never wait for each other: the last to arrive folds what all have left in the workspace. Where blocks cannot
//! see each other's writes, a second launch does.

use super::epilogue::{conclude, eight_words, partial_at, store_eight, write_lse};
use super::stats::{Blend, LOWEST, Stats};
use crate::abi::{Args, Item};
use crate::chip::{self, Arch, Block};
use crate::layout::Smem;
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The partial results of which a thread has eight columns in flight together.
const BATCH: u32 = 8;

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
        merge_splits(item, args, block);
    }
}

#[cube]
pub fn merge_splits(item: &Item, args: &mut Args, #[comptime] block: Block) {
    // Wide rows give a thread many cells, and are seldom split more than a few times.
    let size = comptime![args.problem.value_size];
    let cells = comptime![if size > 256 { 4u32 } else { 1u32 }];
    for first in range_stepped(UNIT_POS_X, item.rows * (size / 8), cells * block.workers()) {
        merge_cells(item, first, cells, args, block);
    }
}

/// The (row, chunk) of a thread's `n`th cell from `first`.
#[cube]
fn cell(first: u32, #[comptime] n: u32, args: &Args, #[comptime] block: Block) -> (u32, usize) {
    let (cell, eights) = (first + n * block.workers(), comptime![args.problem.value_size / 8]);
    (cell / eights, (cell % eights) as usize)
}

#[cube]
fn merge_cells(item: &Item, first: u32, #[comptime] cells: u32, args: &mut Args, #[comptime] block: Block) {
    let mut blends = Sequence::<Blend>::new();
    #[unroll]
    for _ in 0..cells {
        blends.push(Blend::new(block.arch));
    }
    for first_split in range_stepped(0u32, item.splits, BATCH / cells) {
        let mut parts = Sequence::<Stats>::new();
        let mut values = Array::<f32>::new(8 * BATCH as usize);
        #[unroll]
        for n in 0..BATCH as usize {
            let split = first_split + n as u32 / cells;
            let (row, chunk) = cell(first, n as u32 % cells, args, block);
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
            for n in 0..BATCH as usize {
                blends.index_mut(n % cells as usize).add(parts.index(n), LOG2_E, &values, 8 * n);
            }
        } else {
            #[unroll]
            for n in 0..cells as usize {
                blends.index_mut(n).add_together(&parts, &values, n, cells as usize);
            }
        }
    }
    #[unroll]
    for n in 0..cells {
        let (row, chunk) = cell(first, n, args, block);
        if row < item.rows {
            write_cell(blends.index_mut(n as usize), item, row, chunk, args, block.arch);
        }
    }
}

#[cube]
fn write_cell(
    blend: &mut Blend,
    item: &Item,
    row: u32,
    chunk: usize,
    args: &mut Args,
    #[comptime] arch: Arch,
) {
    let stats = conclude(&mut blend.means, &blend.stats, item, row, args);
    let words = eight_words(&blend.means, 0usize, 0usize, args.problem.out_type, arch);
    let start = item.offset(row, &args.scalars.out, args.problem.group);
    store_eight(&mut args.slices.out, start + chunk, &words);
    if chunk == 0 {
        write_lse(&stats.get(0usize), item, row, args, arch);
    }
}
