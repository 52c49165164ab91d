//! The two products in scalar arithmetic. A "warp" is only a numbering: lanes meet through shared memory.

use super::fragment::{Fragment, lane_row, part, warp_column};
use super::tile::{Smem, chunk_at};
use crate::blueprint::{Blueprint, Stages, Tiles};
use crate::number::element;
use crate::signature::{Chunk, chunk_of};
use attn_spec::DType;
use cubecl::prelude::*;

/// Four lanes share a row, or fewer where a tile has no eight keys for each.
pub fn fragment(tiles: Tiles) -> Fragment {
    let partners = (tiles.keys / 8).min(4);
    Fragment { lanes: tiles.warp_rows * partners, rows: 1, run: 8, partners, partner_stride: 1 }
}

/// The room in which partners share their weights.
pub fn weight_chunks(bp: Blueprint) -> u32 {
    bp.workers() / bp.fragment().partners * bp.chunks(bp.tiles.keys)
}

/// Once a thread has used up Mesa's software Vulkan's allowance of iterations, each of its loops runs only once. This
/// one should run twice: a grid's third axis is always 1, but is no constant.
#[cube]
pub fn cuts_loops() -> bool {
    let mut laps = 1u32;
    for _ in 0..2 * CUBE_COUNT_Z {
        laps *= 3;
    }
    laps != 9
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &mut Smem) -> u32 {
    smem.words[1 + UNIT_POS_X as usize] = word;
    sync_cube();
    let theirs = smem.words[1 + (UNIT_POS_X ^ mask) as usize];
    sync_cube();
    theirs
}

/// Eight elements. Only f32 has any in the `second` chunk.
#[cube]
fn unpack(first: Chunk, second: Chunk, #[comptime] dtype: DType) -> Array<f32> {
    let per_word = 4 / dtype.bytes();
    let mut values = Array::<f32>::new(8usize);
    #[unroll]
    for i in 0..8usize {
        let chunk = if i / per_word < 4 { first } else { second };
        values[i] = element(chunk.extract(i / per_word % 4), (i % per_word) as u32, dtype);
    }
    values
}

/// Elements `8 * eighth ..` of a tile's row.
#[cube]
fn eight(smem: &Smem, tile: u32, row: u32, eighth: u32, #[comptime] stages: Stages) -> Array<f32> {
    let chunks = stages.dtype.bytes() as u32 / 2;
    let first = chunk_at(tile, row, eighth * chunks, stages);
    unpack(smem.chunks[first as usize], smem.chunks[(first ^ (chunks - 1)) as usize], stages.dtype)
}

#[cube]
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    #[unroll]
    for n in 0..scores.len() {
        scores[n] = 0.0;
    }
    for eighth in 0..bp.head_size / 8 {
        let left = eight(smem, q, lane_row(0usize, bp), eighth, bp.queries());
        #[unroll]
        for n in 0..scores.len() {
            let right = eight(smem, k, part(bp) * 8 + bp.fragment().column(n), eighth, bp.keys());
            let mut dot = scores[n];
            #[unroll]
            for i in 0..8usize {
                dot += left[i] * right[i];
            }
            scores[n] = dot;
        }
    }
}

#[cube]
pub fn values(
    sums: &mut Array<f32>,
    weights: &Array<u32>,
    smem: &mut Smem,
    v: u32,
    #[comptime] bp: Blueprint,
) {
    let (partners, run_chunks) = comptime![(bp.fragment().partners, bp.chunks(8))];
    let row_weights = UNIT_POS_X / partners * bp.chunks(bp.tiles.keys) + bp.arch_chunks();
    #[unroll]
    for chunk in 0..weights.len().comptime() as u32 / 4 {
        let eighth = part(bp) + chunk / run_chunks * partners;
        smem.chunks[(row_weights + eighth * run_chunks + chunk % run_chunks) as usize] =
            chunk_of(weights, 4 * chunk as usize);
    }
    sync_cube();
    for eighth in 0..bp.tiles.keys / 8 {
        let first = (row_weights + eighth * run_chunks) as usize;
        let weights =
            unpack(smem.chunks[first], smem.chunks[first + (run_chunks as usize - 1)], bp.values().dtype);
        for key in 0..8u32 {
            let weight = weights[key as usize];
            #[unroll]
            for run in 0..sums.len().comptime() / 8 {
                let columns = warp_column(bp) / 8 + run as u32 * partners + part(bp);
                let values = eight(smem, v, eighth * 8 + key, columns, bp.values());
                #[unroll]
                for i in 0..8usize {
                    sums[run * 8 + i] += weight * values[i];
                }
            }
        }
    }
}
