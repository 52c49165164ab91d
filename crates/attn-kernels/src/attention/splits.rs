//! Folds the splits of a row tile, in their own order, so the result does not depend on timing.
//!
//! Blocks never wait for each other: the last to arrive folds what all have left in the workspace. Where blocks cannot
//! see each other's writes, a second launch does.

use super::args::Args;
use super::mass::{Blend, LOWEST, Mass};
use super::output::{conclude, partial_at, store_eight, words_of, write_lse};
use crate::arch::{self, Fragment, tile::Smem};
use crate::blueprint::Blueprint;
use crate::schedule::{ITEM_CHUNKS, Item};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The partial results of which a thread has eight columns in flight together.
const BATCH: u32 = 8;

#[cube]
pub fn merge_if_last(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    arch::sync_workers(bp);
    if UNIT_POS_X == 0 {
        let arrived = arch::increment(&mut args.slices.counters, item.counter as usize, true, bp.arch) + 1;
        if arrived == item.splits {
            args.slices.counters[item.counter as usize].store(0u32);
        }
        smem.words[0] = arrived;
    }
    arch::sync_workers(bp);
    if smem.words[0] == item.splits {
        merge(item, args, bp);
    }
}

/// The kernel that merges every row tile that the attention kernel has split.
#[cube]
pub fn merge_all(args: &mut Args, #[comptime] bp: Blueprint) {
    for index in range_stepped(CUBE_POS_X, args.slices.items[0].extract(0usize), CUBE_COUNT_X) {
        let item = Item::read(&args.slices.items, (index as usize + 1) * ITEM_CHUNKS as usize);
        if item.whole == 0 && item.split == 0 {
            merge(&item, args, bp);
        }
    }
    arch::report_cut_loops(&args.slices.status, bp.arch);
}

#[cube]
fn merge(item: &Item, args: &mut Args, #[comptime] bp: Blueprint) {
    // Wide rows give a thread many cells, and are seldom split more than a few times.
    let cells = comptime![if bp.value_size > 256 { 4u32 } else { 1u32 }];
    for first in range_stepped(UNIT_POS_X, item.rows * (bp.value_size / 8), cells * bp.workers()) {
        merge_cells(item, first, cells, args, bp);
    }
}

/// The (row, chunk) of a thread's `n`th cell from `first`.
#[cube]
fn cell(first: u32, #[comptime] n: u32, #[comptime] bp: Blueprint) -> (u32, usize) {
    let cell = first + n * bp.workers();
    (cell / (bp.value_size / 8), (cell % (bp.value_size / 8)) as usize)
}

#[cube]
fn merge_cells(item: &Item, first: u32, #[comptime] cells: u32, args: &mut Args, #[comptime] bp: Blueprint) {
    let mut blends = Sequence::<Blend>::new();
    #[unroll]
    for _ in 0..cells {
        blends.push(Blend::new(bp.arch));
    }
    for first_split in range_stepped(0u32, item.splits, BATCH / cells) {
        let mut masses = Sequence::<Mass>::new();
        let mut values = Array::<f32>::new(8 * BATCH as usize);
        #[unroll]
        for n in 0..BATCH as usize {
            let split = first_split + n as u32 / cells;
            let (row, chunk) = cell(first, n as u32 % cells, bp);
            let (mass_at, start) = partial_at(item, split.min(item.splits - 1), row.min(item.rows - 1), bp);
            let (mass, exists) = (args.slices.partial_mass[mass_at], split < item.splits);
            masses.push(Mass {
                peak: select(exists, mass.extract(0usize), LOWEST),
                total: select(exists, mass.extract(1usize), 0.0f32),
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
        if bp.batch_invariant {
            #[unroll]
            for n in 0..BATCH as usize {
                blends.index_mut(n % cells as usize).add(masses.index(n), LOG2_E, &values, 8 * n);
            }
        } else {
            #[unroll]
            for n in 0..cells as usize {
                blends.index_mut(n).add_together(&masses, &values, n, cells as usize);
            }
        }
    }
    #[unroll]
    for n in 0..cells {
        let (row, chunk) = cell(first, n, bp);
        if row < item.rows {
            write_cell(blends.index_mut(n as usize), item, row, chunk, args, bp);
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
    #[comptime] bp: Blueprint,
) {
    let masses = conclude(&mut blend.means, &blend.masses, item, row, Fragment::SOLO, args, bp);
    let words =
        words_of(&blend.means, comptime![std::array::from_fn::<usize, 8, _>(|i| i)], bp.out_type, bp.arch);
    let start = item.offset(row, &args.scalars.out, bp.group);
    store_eight(&mut args.slices.out, start + chunk, &words);
    if chunk == 0 {
        write_lse(&masses.get(0usize), item, row, args, bp);
    }
}
