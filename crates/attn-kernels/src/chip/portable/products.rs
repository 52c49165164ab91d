//! The two products in scalar arithmetic. A lane has up to four rows, so that each element that it reads serves several sums.

use crate::abi::number::element;
use crate::chip::block::Block;
use crate::layout::{RegisterTile, Smem, Tile, lane_row, part, warp_row};
use cubecl::prelude::*;

/// Elements `8 * eighth ..` of a tile's row.
#[cube]
fn eight(tile: &Tile, row: u32, eighth: u32, smem: &Smem) -> Array<f32> {
    let (dtype, chunks, per_word) = comptime![(tile.ty.dtype, tile.ty.chunks(8), 4 / tile.ty.dtype.bytes())];
    let first = tile.chunk(row, eighth * chunks);
    let mut values = Array::<f32>::new(8usize);
    #[unroll]
    for n in 0..chunks {
        let chunk = smem.chunks[(first ^ n) as usize];
        #[unroll]
        for i in 0..4 * per_word {
            values[4 * n as usize + i] = element(chunk.extract(i / per_word), (i % per_word) as u32, dtype);
        }
    }
    values
}

/// Whether `count` is the least power of two that covers the rows which the item has in this warp's lanes.
#[cube]
fn has_rows(#[comptime] count: usize, smem: &Smem, #[comptime] block: Block) -> bool {
    let (first, stride) = (warp_row(block.warps), comptime![block.warps.fragment.row_stride()]);
    let reaches = first + count as u32 / 2 * stride < smem.item_rows;
    if count == block.warps.fragment.rows {
        reaches
    } else {
        reaches & (first + count as u32 * stride >= smem.item_rows)
    }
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
    #[unroll]
    for level in 0..block.warps.fragment.rows.ilog2() + 1 {
        let rows = comptime![1usize << level];
        if has_rows(rows, smem, block) {
            for eighth in 0..comptime![q.ty.columns / 8] {
                add_eighth(scores, q, k, eighth, smem, rows, block);
            }
        }
    }
}

#[cube]
fn add_eighth(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    eighth: u32,
    smem: &Smem,
    #[comptime] rows: usize,
    #[comptime] block: Block,
) {
    let fragment = comptime![scores.fragment];
    let mut queries = Sequence::<Array<f32>>::new();
    #[unroll]
    for row in 0..rows {
        queries.push(eight(q, lane_row(row, block.warps), eighth, smem));
    }
    #[unroll]
    for n in 0..scores.per_row {
        let key = eight(k, part(block.warps) * fragment.run as u32 + fragment.column(n), eighth, smem);
        #[unroll]
        for row in 0..rows {
            let mut dot = scores.get(row, n);
            #[unroll]
            for i in 0..8usize {
                dot = fma(queries.index(row)[i], key[i], dot);
            }
            scores.set(row, n, dot);
        }
    }
}

/// Where partners share the `n`th word of a row's probabilities. Those of a lane's rows are neighbours.
#[cube]
fn shared_word(n: u32, #[comptime] row: usize, #[comptime] block: Block) -> usize {
    let fragment = block.warps.fragment;
    let first = UNIT_POS_X / fragment.partners * fragment.rows as u32;
    (n * block.tiles.rows + first) as usize + comptime![4 + block.workers() as usize + row]
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let (fragment, per_word) = comptime![(block.score_fragment(), 4 / v.ty.dtype.bytes() as u32)];
    #[unroll]
    for row in 0..fragment.rows {
        #[unroll]
        for word in 0..comptime![fragment.per_row(block.tiles.keys) / per_word as usize] {
            let n = comptime![word * per_word as usize];
            let key = part(block.warps) * fragment.run as u32 + fragment.column(n);
            smem.words[shared_word(key / per_word, row, block)] =
                probs[comptime![fragment.register(row, n) / per_word as usize]];
        }
    }
    sync_cube();
    #[unroll]
    for level in 0..fragment.rows.ilog2() + 1 {
        let rows = comptime![1usize << level];
        if has_rows(rows, smem, block) {
            for word in 0..block.tiles.keys / per_word {
                add_values(acc, v, word, smem, rows, block);
            }
        }
    }
}

/// Adds those of the keys whose probabilities are in a `word`.
#[cube]
fn add_values(
    acc: &mut RegisterTile,
    v: &Tile,
    word: u32,
    smem: &Smem,
    #[comptime] rows: usize,
    #[comptime] block: Block,
) {
    let (dtype, per_word) = comptime![(v.ty.dtype, 4 / v.ty.dtype.bytes() as u32)];
    #[unroll]
    for key in 0..per_word {
        #[unroll]
        for run in 0..comptime![acc.per_row / 8] {
            let eighth = run as u32 * block.warps.fragment.partners + part(block.warps);
            let values = eight(v, word * per_word + key, eighth, smem);
            #[unroll]
            for row in 0..rows {
                let prob = element(smem.words[shared_word(word, row, block)], key, dtype);
                #[unroll]
                for i in 0..8usize {
                    acc.set(row, 8 * run + i, fma(prob, values[i], acc.get(row, 8 * run + i)));
                }
            }
        }
    }
}
