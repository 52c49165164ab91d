//! The two products, blocked in registers. With many rows, vectors run across the rows; with few, along the head.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use crate::isa::{Kernels, Lanes};
use bytemuck::{Pod, Zeroable};
use pulp::Simd;

/// The rows of a block of a product.
pub const BLOCK: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// Numbers in rows that start at whole vectors.
pub struct Matrix {
    lines: Vec<Line>,
    pub stride: usize,
}

impl Matrix {
    /// Zeros, with columns rounded up to whole vectors and blocks.
    pub fn new<K: Kernels>(rows: usize, columns: usize) -> Self {
        let stride = columns.next_multiple_of(lanes::<K>().max(BLOCK));
        Self { lines: vec![Line::zeroed(); (rows * stride).div_ceil(16)], stride }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[row * self.stride..][..self.stride]
    }

    #[inline(always)]
    fn vectors<K: Kernels>(&self) -> std::slice::ChunksExact<'_, Lanes<K>> {
        bytemuck::cast_slice(&self.lines).chunks_exact(self.stride / lanes::<K>())
    }
}

pub const fn lanes<K: Kernels>() -> usize {
    size_of::<Lanes<K>>() / size_of::<f32>()
}

#[inline(always)]
fn add_product<K: Kernels, const PAIRS: bool>(
    kernels: K,
    a: Lanes<K>,
    b: Lanes<K>,
    sum: Lanes<K>,
) -> Lanes<K> {
    if PAIRS { kernels.add_pair_products(a, b, sum) } else { kernels.simd().mul_add_e_f32s(a, b, sum) }
}

/// The left side of a product, a block of rows at a time.
pub trait Left: Copy {
    /// For each step of the depth, the numbers of the rows from `first`.
    fn columns(self, first: usize, depth: usize) -> impl Iterator<Item = [f32; BLOCK]>;
}

impl Left for &Matrix {
    #[inline(always)]
    fn columns(self, first: usize, depth: usize) -> impl Iterator<Item = [f32; BLOCK]> {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| &self.row(first + row)[..depth]);
        (0..depth).map(move |k| [a[k], b[k], c[k], d[k]])
    }
}

#[derive(Clone, Copy)]
pub struct Transposed<'a>(pub &'a Matrix);

impl Left for Transposed<'_> {
    #[inline(always)]
    fn columns(self, first: usize, depth: usize) -> impl Iterator<Item = [f32; BLOCK]> {
        let rows = bytemuck::cast_slice::<_, [f32; BLOCK]>(&self.0.lines).chunks_exact(self.0.stride / BLOCK);
        rows.take(depth).map(move |row| row[first / BLOCK])
    }
}

/// Adds `a b` to the first `rows` of `c`, a multiple of [`BLOCK`]. Each sum runs in the order of the depth.
#[inline(always)]
pub fn multiply<K: Kernels, const PAIRS: bool>(
    kernels: K,
    c: &mut Matrix,
    a: impl Left,
    b: &Matrix,
    rows: usize,
    depth: usize,
) {
    let (vectors, mut first) = (c.stride / lanes::<K>(), 0);
    while first < vectors {
        // Twelve sums, three vectors of `b` and a number of `a` fill the sixteen registers of AVX2.
        first += match vectors - first {
            1 => multiply_strip::<K, PAIRS, 1>(kernels, c, a, b, first, rows, depth),
            2 | 4 => multiply_strip::<K, PAIRS, 2>(kernels, c, a, b, first, rows, depth),
            _ => multiply_strip::<K, PAIRS, 3>(kernels, c, a, b, first, rows, depth),
        };
    }
}

/// The `WIDTH` vectors from `first`.
#[inline(always)]
fn multiply_strip<K: Kernels, const PAIRS: bool, const WIDTH: usize>(
    kernels: K,
    c: &mut Matrix,
    a: impl Left,
    b: &Matrix,
    first: usize,
    rows: usize,
    depth: usize,
) -> usize {
    for block in (0..rows).step_by(BLOCK) {
        let mut sums = [[Lanes::<K>::zeroed(); WIDTH]; BLOCK];
        for i in 0..BLOCK {
            sums[i].copy_from_slice(&bytemuck::cast_slice(c.row(block + i))[first..][..WIDTH]);
        }
        for (left, right) in a.columns(block, depth).zip(b.vectors::<K>()) {
            let right = &right[first..][..WIDTH];
            for i in 0..BLOCK {
                let left = kernels.simd().splat_f32s(left[i]);
                for j in 0..WIDTH {
                    sums[i][j] = add_product::<K, PAIRS>(kernels, left, right[j], sums[i][j]);
                }
            }
        }
        for i in 0..BLOCK {
            bytemuck::cast_slice_mut(c.row_mut(block + i))[first..][..WIDTH].copy_from_slice(&sums[i]);
        }
    }
    WIDTH
}

/// Sets `c[key][row]` to the dot product of those rows of `keys` and `queries`, for multiples of [`BLOCK`].
#[inline(always)]
pub fn dot<K: Kernels, const PAIRS: bool>(
    kernels: K,
    c: &mut Matrix,
    keys: &Matrix,
    queries: &Matrix,
    [key_count, rows]: [usize; 2],
) {
    let vectors = queries.stride / lanes::<K>();
    for key in (0..key_count).step_by(2) {
        let left = [0, 1].map(|i| &bytemuck::cast_slice::<_, Lanes<K>>(keys.row(key + i))[..vectors]);
        for block in (0..rows).step_by(BLOCK) {
            let right =
                [0, 1, 2, 3].map(|j| &bytemuck::cast_slice::<_, Lanes<K>>(queries.row(block + j))[..vectors]);
            let mut sums = [[Lanes::<K>::zeroed(); BLOCK]; 2];
            for k in 0..vectors {
                for j in 0..BLOCK {
                    for i in 0..2 {
                        sums[i][j] = add_product::<K, PAIRS>(kernels, left[i][k], right[j][k], sums[i][j]);
                    }
                }
            }
            for i in 0..2 {
                let out = &mut c.row_mut(key + i)[block..][..BLOCK];
                for j in 0..BLOCK {
                    out[j] = kernels.simd().reduce_sum_f32s(sums[i][j]);
                }
            }
        }
    }
}
