//! Merges the splits of a row tile. Blocks never wait for each other: the last to arrive does it, in the
//! order of the splits, so the result does not depend on which block that is.

use super::args::Args;
use super::output::{partial_at, words_of, write_lse};
use super::softmax::Softmax;
use crate::arch::{self, Fragment, tile::Smem};
use crate::blueprint::Blueprint;
use crate::schedule::Item;
use crate::signature::chunk_of;
use cubecl::prelude::*;

/// The splits whose loads are in flight together.
const BATCH: u32 = 8;

#[cube]
pub fn merge_if_last(item: &Item, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    arch::sync_workers(bp);
    if UNIT_POS_X == 0 {
        let arrived = args.slices.counters[item.counter as usize].fetch_add(1u32) + 1;
        if arrived == item.splits {
            args.slices.counters[item.counter as usize].store(0u32);
        }
        smem.words[0] = arrived;
    }
    arch::sync_workers(bp);
    if smem.words[0] == item.splits {
        let row_chunks = bp.value_size / 8;
        for cell in range_stepped(UNIT_POS_X, item.rows * row_chunks, bp.workers()) {
            merge_chunk(item, cell / row_chunks, (cell % row_chunks) as usize, args, smem, bp);
        }
    }
}

/// Attention over the splits: each one's log-sum-exp is its score, and its output its value.
#[cube]
fn merge_chunk(
    item: &Item,
    row: u32,
    chunk: usize,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let mut softmax = Softmax::new(Fragment::SOLO, bp.arch);
    let mut sums = Array::<f32>::new(8usize);
    for first in range_stepped(0u32, item.splits, BATCH) {
        let mut scores = Array::<f32>::new(BATCH as usize);
        let mut values = Array::<f32>::new(8 * BATCH as usize);
        #[unroll]
        for n in 0..BATCH as usize {
            let split = first + n as u32;
            let (lse_at, start) = partial_at(item, split.min(item.splits - 1), row, bp);
            scores[n] = select(split < item.splits, args.slices.partial_lse[lse_at], f32::NEG_INFINITY);
            #[unroll]
            for half in 0..2usize {
                let four = args.slices.partial_out[start + 2 * chunk + half];
                #[unroll]
                for i in 0..4usize {
                    values[8 * n + 4 * half + i] = f32::reinterpret(four.extract(i));
                }
            }
        }
        softmax.absorb(&mut scores, 1.0f32, smem);
        softmax.rescale(&mut sums);
        #[unroll]
        for i in 0..values.len() {
            sums[i % 8] += scores[i / 8] * values[i];
        }
    }
    let lse = softmax.normalise(&mut sums, 1.0f32, smem);
    let words = words_of(&sums, comptime![std::array::from_fn::<usize, 8, _>(|i| i)], bp.out_type, bp);
    let start = args.scalars.out.row(item, row, bp.group);
    args.slices.out[start + chunk] = chunk_of(&words, 0usize);
    if chunk == 0 {
        write_lse(lse[0], item, row, args, bp);
    }
}
