//! The two products, blocked in registers. With many rows, vectors run across the rows; with few, along the head.
//!
//! Bounds are checked once a product: checks in the inner loops cost the registers that the sums need.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::matrix::{BLOCK, Matrix};
use crate::isa::{Kernels, Lanes, lanes};
use bytemuck::Zeroable;
use pulp::Simd;
use std::ops::Range;

#[inline(always)]
fn add_product<K: Kernels, const PAIRS: bool>(
    kernels: K,
    a: Lanes<K>,
    b: Lanes<K>,
    sum: Lanes<K>,
) -> Lanes<K> {
    if PAIRS { kernels.add_pair_products(a, b, sum) } else { kernels.simd().mul_add_e_f32s(a, b, sum) }
}

/// The left side of a product, which is read a number at a time.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    numbers: &'a [f32],
    row_stride: usize,
    depth_stride: usize,
}

impl Matrix {
    #[inline(always)]
    pub fn as_left(&self) -> Left<'_> {
        Left { numbers: self.numbers(), row_stride: self.stride, depth_stride: 1 }
    }

    #[inline(always)]
    pub fn transposed(&self) -> Left<'_> {
        Left { numbers: self.numbers(), row_stride: 1, depth_stride: self.stride }
    }

    #[inline(always)]
    fn holds(&self, rows: usize, width: usize) -> bool {
        rows * self.stride <= self.numbers().len() && width <= self.width
    }
}

/// Sets the first `rows` of `c`, rounded up to whole blocks, to `a b`; or with `ADD` adds it. Each sum runs in the
/// order of the depth.
#[inline(always)]
pub fn multiply<K: Kernels, const PAIRS: bool, const ADD: bool>(
    kernels: K,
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
                blocks::<K, PAIRS, ADD, 6, 2>(kernels, c, a, b, 0..tall, vector, depth);
                blocks::<K, PAIRS, ADD, BLOCK, 2>(kernels, c, a, b, tall..rows, vector, depth);
            } else {
                blocks::<K, PAIRS, ADD, 12, 1>(kernels, c, a, b, 0..tall, vector, depth);
                blocks::<K, PAIRS, ADD, BLOCK, 1>(kernels, c, a, b, tall..rows, vector, depth);
            }
        }
    }
}

/// The `WIDTH` vectors from `first`, for `rows` that are a multiple of `HEIGHT`. The matrices must have them all.
#[inline(always)]
unsafe fn blocks<K: Kernels, const PAIRS: bool, const ADD: bool, const HEIGHT: usize, const WIDTH: usize>(
    kernels: K,
    c: &mut Matrix,
    a: Left,
    b: &Matrix,
    rows: Range<usize>,
    first: usize,
    depth: usize,
) {
    let (column, c_stride, c) = (first * lanes::<K>(), c.stride, c.numbers_mut().as_mut_ptr());
    for block in rows.step_by(HEIGHT) {
        // SAFETY: the caller vouches for every place that is read or written.
        unsafe {
            let mut sums = [[Lanes::<K>::zeroed(); WIDTH]; HEIGHT];
            let place = |i: usize| c.add((block + i) * c_stride + column).cast::<[Lanes<K>; WIDTH]>();
            for i in 0..if ADD { HEIGHT } else { 0 } {
                sums[i] = place(i).read_unaligned();
            }
            let (mut left, mut right) =
                (a.numbers.as_ptr().add(block * a.row_stride), b.numbers().as_ptr().add(column));
            for _ in 0..depth {
                let vectors = right.cast::<[Lanes<K>; WIDTH]>().read_unaligned();
                for i in 0..HEIGHT {
                    let number = kernels.simd().splat_f32s(left.add(i * a.row_stride).read());
                    for j in 0..WIDTH {
                        sums[i][j] = add_product::<K, PAIRS>(kernels, number, vectors[j], sums[i][j]);
                    }
                }
                (left, right) = (left.wrapping_add(a.depth_stride), right.wrapping_add(b.stride));
            }
            for i in 0..HEIGHT {
                place(i).write_unaligned(sums[i]);
            }
        }
    }
}

/// Sets `c[key][row]` to the dot product of those rows of `keys` and `queries`, for two keys from `first` and
/// `rows` rounded up to whole blocks.
#[inline(always)]
pub fn dot_two<K: Kernels, const PAIRS: bool>(
    kernels: K,
    c: &mut Matrix,
    keys: &Matrix,
    queries: &Matrix,
    [first, rows]: [usize; 2],
) {
    assert!(
        keys.holds(first + 2, queries.width) && queries.holds(rows.next_multiple_of(BLOCK), queries.width)
    );
    for block in (0..rows).step_by(BLOCK) {
        let mut sums = [[Lanes::<K>::zeroed(); BLOCK]; 2];
        for vector in 0..queries.width / lanes::<K>() {
            // SAFETY: both matrices have these rows and this width, as checked above.
            let read = |matrix: &Matrix, row: usize| unsafe {
                matrix
                    .numbers()
                    .as_ptr()
                    .add(row * matrix.stride)
                    .cast::<Lanes<K>>()
                    .add(vector)
                    .read_unaligned()
            };
            for j in 0..BLOCK {
                for i in 0..2 {
                    sums[i][j] = add_product::<K, PAIRS>(
                        kernels,
                        read(keys, first + i),
                        read(queries, block + j),
                        sums[i][j],
                    );
                }
            }
        }
        for i in 0..2 {
            let out = &mut c.row_mut(first + i)[block..][..BLOCK];
            for j in 0..BLOCK {
                out[j] = kernels.simd().reduce_sum_f32s(sums[i][j]);
            }
        }
    }
}
