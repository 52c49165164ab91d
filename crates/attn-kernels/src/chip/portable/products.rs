//! The two products in scalar arithmetic.

use crate::abi::number::element;
use crate::abi::{Chunk, chunk_of};
use crate::chip::block::Block;
use crate::layout::{RegisterTile, Smem, Tile, lane_row, part, warp_column};
use attn_spec::DType;
use cubecl::prelude::*;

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
fn eight(tile: &Tile, row: u32, eighth: u32, smem: &Smem) -> Array<f32> {
    let (dtype, chunks) = comptime![(tile.ty.dtype, tile.ty.chunks(8))];
    let first = tile.chunk(row, eighth * chunks);
    unpack(smem.chunks[first as usize], smem.chunks[(first ^ (chunks - 1)) as usize], dtype)
}

#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &Smem,
    #[comptime] adds: bool,
    #[comptime] block: Block,
) {
    if !adds {
        scores.clear();
    }
    for eighth in 0..comptime![q.ty.columns / 8] {
        let left = eight(q, lane_row(0usize, block.warps), eighth, smem);
        #[unroll]
        for n in 0..scores.per_row {
            let right = eight(k, part(block.warps) * 8 + block.warps.fragment.column(n), eighth, smem);
            let mut dot = scores.data[n];
            #[unroll]
            for i in 0..8usize {
                dot += left[i] * right[i];
            }
            scores.data[n] = dot;
        }
    }
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let (values, partners) = comptime![(v.ty, acc.fragment.partners)];
    let run_chunks = values.chunks(8);
    let row_probs = UNIT_POS_X / partners * values.chunks(values.rows) + block.scratch;
    #[unroll]
    for chunk in 0..probs.len().comptime() as u32 / 4 {
        let eighth = part(block.warps) + chunk / run_chunks * partners;
        smem.chunks[(row_probs + eighth * run_chunks + chunk % run_chunks) as usize] =
            chunk_of(probs, 4 * chunk as usize);
    }
    sync_cube();
    for eighth in 0..values.rows / 8 {
        let first = (row_probs + eighth * run_chunks) as usize;
        let probs = unpack(smem.chunks[first], smem.chunks[first + (run_chunks as usize - 1)], values.dtype);
        for key in 0..8u32 {
            let prob = probs[key as usize];
            #[unroll]
            for run in 0..comptime![acc.per_row / 8] {
                let columns = warp_column(block.warps) / 8 + run as u32 * partners + part(block.warps);
                let row = eight(v, eighth * 8 + key, columns, smem);
                #[unroll]
                for i in 0..8usize {
                    acc.data[run * 8 + i] += prob * row[i];
                }
            }
        }
    }
}
