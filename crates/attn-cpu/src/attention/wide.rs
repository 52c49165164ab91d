//! Many rows: vectors run across them, and both products are blocked in registers as matrix products.
//!
//! Bounds are checked once a product: checks in the inner loops cost the registers that the sums need.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::layout::{Layout, Step, TILE_KEYS};
use super::matrix::{BLOCK, Matrix};
use super::source::{Reading, Source};
use crate::isa::{Kernels, Lanes, lanes};
use attn_spec::Config;
use bytemuck::Zeroable;
use pulp::Simd;
use std::ops::Range;

/// With `PAIRS`, both products are in bf16, for an instruction that multiplies two at once.
pub struct Wide<const PAIRS: bool>;

impl<K: Kernels, const PAIRS: bool> Layout<K> for Wide<PAIRS> {
    const QUERY_PAIRS: bool = PAIRS;

    fn readings(&self) -> [Reading; 2] {
        if PAIRS { [Reading::ColumnPairs, Reading::KeyPairs] } else { [Reading::Widened; 2] }
    }

    fn tile_keys(&self, _: &Config) -> usize {
        TILE_KEYS
    }

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::new::<K>(size, rows)
    }

    fn score_matrix(&self, keys: usize, rows: usize) -> Matrix {
        Matrix::new::<K>(keys, rows)
    }

    /// The products of the keys that round the tile up to whole blocks are never read.
    #[inline(always)]
    fn scores(&self, step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        let left = Left { numbers: keys.tile.numbers(), row_stride: keys.tile.stride, depth_stride: 1 };
        multiply::<K, PAIRS, false>(step, scores, left, queries, [keys.len(), keys.words]);
    }

    #[inline(always)]
    fn accumulate(
        &mut self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        values: &Source,
    ) {
        decay_sums(step, sums, decay);
        let size = sums.rows;
        let left = Left { numbers: values.tile.numbers(), row_stride: 1, depth_stride: values.tile.stride };
        let depth = if PAIRS { pair_up(step.kernels, weights, values.len()) } else { values.len() };
        multiply::<K, PAIRS, true>(step, sums, left, weights, [size, depth]);
    }
}

#[inline(always)]
fn decay_sums<K: Kernels>(step: &Step<K>, sums: &mut Matrix, decay: &Matrix) {
    let (simd, stride) = (step.kernels.simd(), sums.stride / lanes::<K>());
    for (vector, &decay) in decay.vectors::<K>()[..step.rows.div_ceil(lanes::<K>())].iter().enumerate() {
        if simd.reduce_min_f32s(decay) != 1.0 {
            for row in sums.vectors_mut::<K>().chunks_exact_mut(stride) {
                row[vector] = simd.mul_f32s(row[vector], decay);
            }
        }
    }
}

/// Rounds the weights of every two keys to bf16, into one row of words. Gives the number of such rows.
#[inline(always)]
fn pair_up<K: Kernels>(kernels: K, weights: &mut Matrix, keys: usize) -> usize {
    if keys % 2 == 1 {
        weights.row_mut(keys).fill(0.0);
    }
    let (stride, width) = (weights.stride / lanes::<K>(), weights.width / lanes::<K>());
    let vectors = weights.vectors_mut::<K>();
    for pair in 0..keys.div_ceil(2) {
        for column in 0..width {
            let at = 2 * pair * stride + column;
            vectors[pair * stride + column] = paired(kernels, vectors[at], vectors[at + stride]);
        }
    }
    keys.div_ceil(2)
}

/// Two keys' weights as words of two bf16.
#[inline(always)]
pub fn paired<K: Kernels>(kernels: K, low: Lanes<K>, high: Lanes<K>) -> Lanes<K> {
    let simd = kernels.simd();
    let low = simd.add_u32s(simd.transmute_u32s_f32s(low), simd.splat_u32s(0x8000));
    let high = simd.add_u32s(simd.transmute_u32s_f32s(high), simd.splat_u32s(0x8000));
    let low = simd.wrapping_dyn_shr_u32s(low, simd.splat_u32s(16));
    simd.transmute_f32s_u32s(simd.or_u32s(low, simd.and_u32s(high, simd.splat_u32s(0xffff_0000))))
}

/// The left side of a product, which is read a number at a time.
#[derive(Clone, Copy)]
struct Left<'a> {
    numbers: &'a [f32],
    row_stride: usize,
    depth_stride: usize,
}

/// Sets the first `rows` of `c`, rounded up to whole blocks, to `a b`; or with `ADD` adds it. Each sum runs in the
/// order of the depth.
#[inline(always)]
fn multiply<K: Kernels, const PAIRS: bool, const ADD: bool>(
    step: &mut Step<K>,
    c: &mut Matrix,
    a: Left,
    b: &Matrix,
    [rows, depth]: [usize; 2],
) {
    let (rows, vectors) = (rows.next_multiple_of(BLOCK), c.width / lanes::<K>());
    let last = rows.saturating_sub(1) * a.row_stride + depth.saturating_sub(1) * a.depth_stride;
    assert!(last < a.numbers.len() && b.holds(depth, c.width) && c.holds(rows, c.width));
    // Twelve sums, two vectors of `b` and two numbers of `a` fill the sixteen registers of AVX2.
    let tall = rows / 12 * 12;
    for vector in (0..vectors).step_by(2) {
        // SAFETY: the sizes were checked above, and no block passes `rows` or `vectors`.
        unsafe {
            if vector + 1 < vectors {
                blocks::<K, PAIRS, ADD, 6, 2>(step, c, a, b, 0..tall, vector, depth);
                blocks::<K, PAIRS, ADD, BLOCK, 2>(step, c, a, b, tall..rows, vector, depth);
            } else {
                blocks::<K, PAIRS, ADD, 12, 1>(step, c, a, b, 0..tall, vector, depth);
                blocks::<K, PAIRS, ADD, BLOCK, 1>(step, c, a, b, tall..rows, vector, depth);
            }
        }
    }
}

/// The `WIDTH` vectors from `first`, for `rows` that are a multiple of `HEIGHT`. The matrices must have them all.
#[inline(always)]
unsafe fn blocks<K: Kernels, const PAIRS: bool, const ADD: bool, const HEIGHT: usize, const WIDTH: usize>(
    step: &mut Step<K>,
    c: &mut Matrix,
    a: Left,
    b: &Matrix,
    rows: Range<usize>,
    first: usize,
    depth: usize,
) {
    let (column, c_stride, c) = (first * lanes::<K>(), c.stride, c.numbers_mut().as_mut_ptr());
    let kernels = step.kernels;
    for block in rows.step_by(HEIGHT) {
        step.prefetcher.tick();
        // SAFETY: the caller vouches for every place that is read or written.
        unsafe {
            let mut sums = [[Lanes::<K>::zeroed(); WIDTH]; HEIGHT];
            let place = |i: usize| c.add((block + i) * c_stride + column).cast::<[Lanes<K>; WIDTH]>();
            let (mut left, mut right) =
                (a.numbers.as_ptr().add(block * a.row_stride), b.numbers().as_ptr().add(column));
            for _ in 0..depth {
                let vectors = right.cast::<[Lanes<K>; WIDTH]>().read_unaligned();
                for i in 0..HEIGHT {
                    let number = kernels.simd().splat_f32s(left.add(i * a.row_stride).read());
                    for j in 0..WIDTH {
                        sums[i][j] = kernels.add_products::<PAIRS>(number, vectors[j], sums[i][j]);
                    }
                }
                (left, right) = (left.wrapping_add(a.depth_stride), right.wrapping_add(b.stride));
            }
            for i in 0..HEIGHT {
                // A tile's products are summed apart first, so that a large sum does not swallow each in turn.
                for j in 0..if ADD { WIDTH } else { 0 } {
                    sums[i][j] = kernels.simd().add_f32s(place(i).read_unaligned()[j], sums[i][j]);
                }
                place(i).write_unaligned(sums[i]);
            }
        }
    }
}
