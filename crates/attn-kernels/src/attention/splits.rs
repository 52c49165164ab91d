//! Folds the splits of a row tile, in their own order, so the result does not depend on timing.
//!
//! Blocks never wait for each other: the last to arrive folds what all have left in the workspace. A block
//! that runs all the segments of its rows folds them as it goes, by the same arithmetic.

use super::args::Args;
use super::output::{partial_at, store_eight, words_of, write_lse};
use super::softmax::{Blend, Softmax, scale_rows};
use crate::arch::{self, Fragment, tile::Smem};
use crate::blueprint::{Blueprint, Side};
use crate::schedule::Item;
use crate::signature::{chunk, chunk_of};
use cubecl::prelude::*;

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
        // Wide rows give a thread many cells, and are seldom split more than a few times.
        let cells = comptime![if bp.value_size > 256 { 4u32 } else { 1u32 }];
        for first in range_stepped(UNIT_POS_X, item.rows * (bp.value_size / 8), cells * bp.workers()) {
            merge_cells(item, first, cells, args, smem, bp);
        }
    }
}

/// The (row, chunk) of a thread's `n`th cell from `first`.
#[cube]
fn cell(first: u32, #[comptime] n: u32, #[comptime] bp: Blueprint) -> (u32, usize) {
    let cell = first + n * bp.workers();
    (cell / (bp.value_size / 8), (cell % (bp.value_size / 8)) as usize)
}

#[cube]
fn merge_cells(
    item: &Item,
    first: u32,
    #[comptime] cells: u32,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let mut blends = Sequence::<Blend>::new();
    #[unroll]
    for _ in 0..cells {
        blends.push(Blend::new(bp.arch));
    }
    for first_split in range_stepped(0u32, item.splits, BATCH / cells) {
        let mut scores = Array::<f32>::new(BATCH as usize);
        let mut values = Array::<f32>::new(8 * BATCH as usize);
        #[unroll]
        for n in 0..BATCH as usize {
            let split = first_split + n as u32 / cells;
            let (row, chunk) = cell(first, n as u32 % cells, bp);
            let (lse_at, start) = partial_at(item, split.min(item.splits - 1), row.min(item.rows - 1), bp);
            scores[n] =
                select(split < item.splits, args.slices.partial_lse[lse_at], arch::minus_infinity(bp.arch));
            #[unroll]
            for half in 0..2usize {
                let four = args.slices.partial_out[start + 2 * chunk + half];
                #[unroll]
                for i in 0..4usize {
                    values[8 * n + 4 * half + i] = f32::reinterpret(four.extract(i));
                }
            }
        }
        #[unroll]
        for n in 0..BATCH as usize {
            blends.index_mut(n % cells as usize).add(scores[n], &values, 8 * n, smem);
        }
    }
    #[unroll]
    for n in 0..cells {
        let (row, chunk) = cell(first, n, bp);
        if row < item.rows {
            write_cell(blends.index_mut(n as usize), item, row, chunk, args, smem, bp);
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
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let mut lse = blend.finish(smem);
    conclude(&mut blend.sums, &mut lse, item, row, Fragment::SOLO, args, smem, bp);
    let words =
        words_of(&blend.sums, comptime![std::array::from_fn::<usize, 8, _>(|i| i)], bp.out_type, bp.arch);
    let start = item.offset(row, &args.scalars.out, bp.group);
    store_eight(&mut args.slices.out, start + chunk, &words);
    if chunk == 0 {
        write_lse(lse[0], item, row, args, bp);
    }
}

/// Folds a segment's result into those before it. After the last, `sums` and `lse` are the rows' result.
#[cube]
pub fn carry(
    sums: &mut Array<f32>,
    lse: &mut Array<f32>,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let fragment = comptime![bp.fragment().unshared()];
    let (quads, stride) = (sums.len().comptime() / 4, bp.workers() as usize);
    let first = (CUBE_POS_X * (bp.carry_chunks() * bp.workers()) + UNIT_POS_X) as usize;
    let mut softmax = Softmax::new(fragment, bp.arch);
    if item.split > 0 {
        #[unroll]
        for row in 0..fragment.rows {
            let state = args.slices.carry[first + (quads + row) * stride];
            softmax.peak[row] = f32::reinterpret(state.extract(0usize));
            softmax.total[row] = f32::reinterpret(state.extract(1usize));
        }
    }
    let mut weights = Array::<f32>::new(fragment.rows);
    #[unroll]
    for row in 0..fragment.rows {
        weights[row] = lse[row];
    }
    softmax.absorb(&mut weights, 1.0f32, smem);
    // The first segment has a weight of 1, or no keys and sums of zero.
    if item.split > 0 {
        #[unroll]
        for quad in 0..quads {
            let earlier = args.slices.carry[first + quad * stride];
            #[unroll]
            for i in 4 * quad..4 * quad + 4 {
                let row = bp.fragment().row_of(i);
                sums[i] =
                    fma(weights[row], sums[i], f32::reinterpret(earlier.extract(i % 4)) * softmax.decay[row]);
            }
        }
    }

    if item.later_tiles > 0 {
        #[unroll]
        for quad in 0..quads {
            let words = words_of(
                &*sums,
                comptime![std::array::from_fn::<usize, 8, _>(|i| 4 * quad + i % 4)],
                attn_spec::DType::F32,
                bp.arch,
            );
            args.slices.carry[first + quad * stride] = chunk_of(&words, 0usize);
        }
        #[unroll]
        for row in 0..fragment.rows {
            let (peak, total) = (u32::reinterpret(softmax.peak[row]), u32::reinterpret(softmax.total[row]));
            args.slices.carry[first + (quads + row) * stride] = chunk(peak, total, 0u32, 0u32);
        }
    } else {
        let (norms, folded) = softmax.norms(1.0f32, smem);
        #[unroll]
        for row in 0..fragment.rows {
            lse[row] = folded[row];
        }
        scale_rows(sums, &norms, bp.fragment());
    }
}

/// What is done once to a finished row. `sums` has the layout of `fragment`, whose first row is `first_row`.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn conclude(
    sums: &mut Array<f32>,
    lse: &mut Array<f32>,
    item: &Item,
    first_row: u32,
    #[comptime] fragment: Fragment,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    if bp.has(Side::Sinks) {
        let mut scores = Array::<f32>::new(2 * fragment.rows);
        #[unroll]
        for row in 0..fragment.rows {
            let head = item.query_and_head(first_row + row as u32 * fragment.row_stride(), bp.group).1;
            scores[row] = lse[row];
            scores[fragment.rows + row] =
                args.side(Side::Sinks, bp).get(head, 0u32, 0u32, 0u32) * std::f32::consts::LOG2_E;
        }
        let mut softmax = Softmax::new(comptime![fragment.unshared()], bp.arch);
        softmax.absorb(&mut scores, 1.0f32, smem);
        let (mut shares, with_sink) = softmax.norms(1.0f32, smem);
        #[unroll]
        for row in 0..fragment.rows {
            shares[row] *= scores[row];
            lse[row] = with_sink[row];
        }
        scale_rows(sums, &shares, fragment);
    }
    if bp.segment_tiles.is_some() {
        // Folding an empty segment changes nothing but the sign of a zero.
        #[unroll]
        for i in 0..sums.len() {
            sums[i] = select(sums[i] == 0.0, 0.0f32, sums[i]);
        }
    }
}
