//! The two products on `mma.sync`, 16 x 8 x 16 at a time.

use crate::chip::block::Block;
use crate::chip::native::{native, vector};
use crate::chip::nvidia::shared_address;
use crate::layout::{RegisterTile, Smem, Tile, lane, warp_column, warp_row};
use attn_spec::DType;
use cubecl::prelude::*;

native! {
    /// Four 8 x 8 matrices into `to[at..]`; each lane names one of their rows.
    Ptx fn load_matrices(to: &mut Array<u32>, address: u32; at: usize, transposed: bool) {
        let (registers, mode) = (vector("=to", at..at + 4), if transposed { ".trans" } else { "" });
        format!("ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {registers}, [$address];")
    }

    /// `acc[at..] += A B`, with the two halves of A's depth at `a_at`.
    Ptx fn mma(acc: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; at: usize, a_at: [usize; 2], b_at: usize, dtype: DType) {
        let acc = vector("acc", at..at + 4);
        let (a, b) = (vector("a", a_at.into_iter().flat_map(|at| at..at + 2)), vector("b", b_at..b_at + 2));
        format!("mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {acc}, {a}, {b}, {acc};")
    }
}

/// Multiplies all of the warp's rows by the 16 x 16 matrix `b`, into the `nth` 16 columns.
/// A's registers for rows `16 * i ..` start at `first + stride * i`, and its second half `half` later.
#[cube]
fn multiply(
    acc: &mut RegisterTile,
    a: &Array<u32>,
    b: &Array<u32>,
    #[comptime] nth: usize,
    #[comptime] first_stride_half: (usize, usize, usize),
    #[comptime] dtype: DType,
) {
    let fragment = comptime![acc.fragment];
    #[unroll]
    for half in 0..2usize {
        #[unroll]
        for i in 0..fragment.rows / 2 {
            let first = first_stride_half.0 + first_stride_half.1 * i;
            let at = fragment.register(2 * i, 4 * nth + 2 * half);
            mma(&mut acc.data, a, b, at, [first, first + first_stride_half.2], 2 * half, dtype);
        }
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
    let (queries, keys, rows) = comptime![(q.ty, k.ty, scores.fragment.rows)];
    let lane = lane(block.warps);
    let mut a = Array::<u32>::new(2 * rows);
    let mut b = Array::<u32>::new(4usize);
    if !adds {
        scores.clear();
    }
    #[unroll]
    for step in 0..queries.columns.div_ceil(16) {
        let q_at = q.chunk(warp_row(block.warps) + lane % 16, lane / 16 + step % 4 * 2);
        let k_at = k.chunk(lane % 8 + lane / 16 * 8, lane / 8 % 2 + step % 4 * 2);
        #[unroll]
        for i in 0..rows / 2 {
            let ahead = queries.ahead(step / 4, 16 * i as u32);
            load_matrices(&mut a, shared_address(smem, q_at) + ahead * 16, 4 * i, false);
        }
        #[unroll]
        for nth in 0..keys.rows / 16 {
            let ahead = keys.ahead(step / 4, 16 * nth);
            load_matrices(&mut b, shared_address(smem, k_at) + ahead * 16, 0usize, false);
            multiply(scores, &a, &b, nth as usize, (0usize, 4usize, 2usize), keys.dtype);
        }
    }
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, rows) = comptime![(v.ty, acc.fragment.rows)];
    let lane = lane(block.warps);
    let mut b = Array::<u32>::new(4usize);
    #[unroll]
    for step in 0..values.rows / 16 {
        #[unroll]
        for nth in 0..block.warps.columns / 16 {
            let v_at = v.chunk(lane % 16, warp_column(block.warps) / 8 + lane / 16 + nth * 2);
            load_matrices(&mut b, shared_address(smem, v_at) + values.ahead(0, 16 * step) * 16, 0usize, true);
            multiply(acc, probs, &b, nth as usize, (2 * step as usize * rows, 2usize, rows), values.dtype);
        }
    }
}
