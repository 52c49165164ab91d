//! The two products in scalar arithmetic. A "warp" is only a numbering: lanes meet through shared memory.

use super::fragment::{Fragment, lane_row, part, warp_column};
use super::tile::{Smem, chunk_at};
use crate::blueprint::Blueprint;
use crate::number::element;
use crate::signature::{Chunk, chunk_of};
use attn_spec::DType;
use cubecl::prelude::*;

pub const FRAGMENT: Fragment = Fragment { lanes: 64, rows: 1, run: 8, partners: 4, partner_stride: 1 };

/// The room in which partners share their weights.
pub fn weight_chunks(bp: Blueprint) -> u32 {
    bp.workers() / FRAGMENT.partners * bp.tiles.keys / 8
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &mut Smem) -> u32 {
    smem.words[1 + UNIT_POS_X as usize] = word;
    sync_cube();
    let theirs = smem.words[1 + (UNIT_POS_X ^ mask) as usize];
    sync_cube();
    theirs
}

#[cube]
fn unpack(chunk: Chunk, #[comptime] dtype: DType) -> Array<f32> {
    let mut values = Array::<f32>::new(8usize);
    #[unroll]
    for i in 0..8usize {
        values[i] = element(chunk.extract(i / 2), i as u32 % 2, dtype);
    }
    values
}

#[cube]
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    for n in 0..scores.len() {
        let key = n as u32 / 8 * 32 + part(bp) * 8 + n as u32 % 8;
        let mut dot = 0.0f32;
        for chunk in 0..bp.head_size / 8 {
            let left = unpack(
                smem.chunks[chunk_at(q, lane_row(0usize, bp), chunk, bp.queries()) as usize],
                bp.keys().dtype,
            );
            let right = unpack(smem.chunks[chunk_at(k, key, chunk, bp.keys()) as usize], bp.keys().dtype);
            #[unroll]
            for i in 0..8usize {
                dot += left[i] * right[i];
            }
        }
        scores[n] = dot;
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
    let row_chunks = bp.tiles.keys / 8;
    let row_weights = UNIT_POS_X / 4 * row_chunks + bp.arch_chunks();
    #[unroll]
    for run in 0..row_chunks / 4 {
        smem.chunks[(row_weights + part(bp) + run * 4) as usize] = chunk_of(weights, 4 * run as usize);
    }
    sync_cube();
    for eighth in 0..row_chunks {
        let weights = unpack(smem.chunks[(row_weights + eighth) as usize], bp.values().dtype);
        for key in 0..8u32 {
            for run in 0..bp.warp_columns() / 32 {
                let chunk = warp_column(bp) / 8 + run * 4 + part(bp);
                let values = unpack(
                    smem.chunks[chunk_at(v, eighth * 8 + key, chunk, bp.values()) as usize],
                    bp.values().dtype,
                );
                #[unroll]
                for i in 0..8usize {
                    sums[run as usize * 8 + i] += weights[key as usize] * values[i];
                }
            }
        }
    }
}
