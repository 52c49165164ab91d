//! The two products on `mma.sync`, 16 x 8 x 16 at a time.

use super::fragment::{lane, warp_column, warp_row};
use super::native::{native, vector};
use super::nvidia::shared_address;
use super::tile::{Smem, chunk_at};
use crate::blueprint::Blueprint;
use attn_spec::DType;
use cubecl::prelude::*;

native! {
    /// Four 8 x 8 matrices into `to[at..]`; each lane names one of their rows.
    Ptx fn load_matrices(to: &mut Array<u32>, address: u32; at: usize, transposed: bool) {
        let (registers, mode) = (vector("=to", at..at + 4), if transposed { ".trans" } else { "" });
        format!("ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {registers}, [$address];")
    }

    /// `sums[at..] += A B`, with the two halves of A's depth at `a_at`.
    Ptx fn mma(sums: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; at: usize, a_at: [usize; 2], b_at: usize, dtype: DType) {
        let sums = vector("sums", at..at + 4);
        let (a, b) = (vector("a", a_at.into_iter().flat_map(|at| at..at + 2)), vector("b", b_at..b_at + 2));
        format!("mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 {sums}, {a}, {b}, {sums};")
    }
}

/// Multiplies all of the warp's rows by the 16 x 16 block `b`, into the 16 columns of `block`.
/// A's registers for rows `16 * i ..` start at `a_at + a_stride * i`, and its second half `a_half` later.
#[cube]
fn multiply_block(
    sums: &mut Array<f32>,
    a: &Array<u32>,
    b: &Array<u32>,
    #[comptime] block: usize,
    #[comptime] a_layout: (usize, usize, usize),
    #[comptime] dtype: DType,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    #[unroll]
    for half in 0..2usize {
        #[unroll]
        for i in 0..fragment.rows / 2 {
            let first = a_layout.0 + a_layout.1 * i;
            let at = fragment.register(2 * i, 4 * block + 2 * half);
            mma(sums, a, b, at, [first, first + a_layout.2], 2 * half, dtype);
        }
    }
}

#[cube]
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    let lane = lane(bp);
    let rows = bp.fragment().rows;
    let mut a = Array::<u32>::new(2 * rows);
    let mut b = Array::<u32>::new(4usize);
    #[unroll]
    for i in 0..scores.len() {
        scores[i] = 0.0;
    }
    #[unroll]
    for step in 0..bp.head_size.div_ceil(16) {
        let panel = step / 4;
        let q_at = chunk_at(q, warp_row(bp) + lane % 16, lane / 16 + step % 4 * 2, bp.queries());
        let k_at = chunk_at(k, lane % 8 + lane / 16 * 8, lane / 8 % 2 + step % 4 * 2, bp.keys());
        #[unroll]
        for i in 0..rows / 2 {
            let ahead = panel * bp.queries().panel_size() + i as u32 * 16 * 8;
            load_matrices(&mut a, shared_address(smem, q_at) + ahead * 16, 4 * i, false);
        }
        #[unroll]
        for block in 0..bp.tiles.keys / 16 {
            let ahead = panel * bp.keys().panel_size() + block * 16 * 8;
            load_matrices(&mut b, shared_address(smem, k_at) + ahead * 16, 0usize, false);
            multiply_block(scores, &a, &b, block as usize, (0usize, 4usize, 2usize), bp.keys().dtype, bp);
        }
    }
}

#[cube]
pub fn values(sums: &mut Array<f32>, weights: &Array<u32>, smem: &Smem, v: u32, #[comptime] bp: Blueprint) {
    let lane = lane(bp);
    let rows = bp.fragment().rows;
    let mut b = Array::<u32>::new(4usize);
    #[unroll]
    for step in 0..bp.tiles.keys / 16 {
        #[unroll]
        for block in 0..bp.warp_columns() / 16 {
            let v_at = chunk_at(v, lane % 16, warp_column(bp) / 8 + lane / 16 + block * 2, bp.values());
            load_matrices(&mut b, shared_address(smem, v_at) + step * 16 * 8 * 16, 0usize, true);
            multiply_block(
                sums,
                weights,
                &b,
                block as usize,
                (2 * step as usize * rows, 2usize, rows),
                bp.values().dtype,
                bp,
            );
        }
    }
}
