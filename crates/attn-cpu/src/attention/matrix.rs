//! The f32 matrices that tiles are kept in.

use crate::isa::{Kernels, Lanes, Square, lanes, transposed};
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// The rows of a block of a product.
pub const BLOCK: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// Numbers in rows that start at whole vectors, unless it is [packed](Self::packed).
pub struct Matrix {
    lines: Vec<Line>,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

impl Matrix {
    /// Zeros, with rows rounded up to whole blocks, and columns to whole vectors and blocks.
    pub fn new<K: Kernels>(rows: usize, columns: usize) -> Self {
        let width = columns.next_multiple_of(lanes::<K>().max(BLOCK));
        // Otherwise a column would fall in few of the cache's sets.
        let stride = if width.is_multiple_of(64) { width + 16 } else { width };
        Self {
            lines: vec![Line::zeroed(); (rows.next_multiple_of(BLOCK) * stride).div_ceil(16)],
            rows,
            width,
            stride,
        }
    }

    /// The same, but where rows are shorter than a vector, several share one.
    pub fn packed<K: Kernels>(rows: usize, columns: usize) -> Self {
        let (roomy, width) = (Self::new::<K>(rows, columns), columns.next_power_of_two().max(BLOCK));
        if width < lanes::<K>() { Self { width, stride: width, ..roomy } } else { roomy }
    }

    /// The same, with columns rounded up to pairs of vectors.
    pub fn in_pairs<K: Kernels>(rows: usize, columns: usize) -> Self {
        Self::new::<K>(rows, columns.next_multiple_of(2 * lanes::<K>()))
    }

    /// Takes the columns of `other` as its rows, as far as both reach.
    #[inline(never)]
    pub fn set_transposed<K: Kernels>(&mut self, kernels: K, other: &Self) {
        let side = lanes::<K>();
        let (rows, columns) = (self.rows.min(other.width), other.rows.min(self.width));
        let (own_stride, stride) = (self.stride / side, other.stride / side);
        let (own, other) = (self.vectors_mut::<K>(), other.vectors::<K>());
        kernels.within(
            #[inline(always)]
            || {
                for row in (0..rows).step_by(side) {
                    for column in (0..columns).step_by(side) {
                        let mut square = Square::<K>::zeroed();
                        for (n, vector) in square[..side].iter_mut().enumerate() {
                            if column + n < columns {
                                *vector = other[(column + n) * stride + row / side];
                            }
                        }
                        for (n, vector) in transposed(kernels, square)[..side].iter().enumerate() {
                            if row + n < rows {
                                own[(row + n) * own_stride + column / side] = *vector;
                            }
                        }
                    }
                }
            },
        );
    }

    /// Whether it has so many rows and columns.
    #[inline(always)]
    pub fn holds(&self, rows: usize, width: usize) -> bool {
        rows * self.stride <= self.numbers().len() && width <= self.width
    }

    #[inline(always)]
    pub fn numbers(&self) -> &[f32] {
        cast_slice(&self.lines)
    }

    #[inline(always)]
    pub fn numbers_mut(&mut self) -> &mut [f32] {
        cast_slice_mut(&mut self.lines)
    }

    #[inline(always)]
    pub fn vectors<K: Kernels>(&self) -> &[Lanes<K>] {
        cast_slice(&self.lines)
    }

    #[inline(always)]
    pub fn vectors_mut<K: Kernels>(&mut self) -> &mut [Lanes<K>] {
        cast_slice_mut(&mut self.lines)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.numbers()[row * self.stride..][..self.width]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let Self { width, stride, .. } = *self;
        &mut self.numbers_mut()[row * stride..][..width]
    }
}
