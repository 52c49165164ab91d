//! Many rows on a matrix unit, in blocks whose scores stay in the first cache. Queries and scores lie as in the wide layout.
//! Sums lie in plain rows, since weights are fewer than values, and so quicker to transpose.

use super::layout::{Layout, Step};
use super::matrix::Matrix;
use super::source::{Reading, Source};
use super::wide::paired;
use crate::isa::units::{BLOCK_SIDE, Engaged, Product, STEP};
use crate::isa::{Kernels, Lanes, Square, lanes, transposed};
use attn_spec::Config;
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::Simd;

/// Sums are loaded and stored once a tile, which takes as long as the products of some 64 keys. But a tile of many wide keys
/// comes too late from memory.
fn tile_keys(config: &Config) -> usize {
    (32768 / config.head_size.next_power_of_two()).clamp(64, 256)
}

pub struct Blocked {
    unit: Engaged,
    /// Words of two keys each: a row of values for each such pair, and a row of weights for each of a block's.
    values: Matrix,
    weights: Matrix,
}

/// Zeros, in whole steps of the unit.
fn in_steps<K: Kernels>(rows: usize, columns: usize) -> Matrix {
    Matrix::in_pairs::<K>(rows.next_multiple_of(STEP), columns.next_multiple_of(STEP))
}

impl Blocked {
    pub fn new<K: Kernels>(unit: Engaged, config: &Config) -> Self {
        let pairs = tile_keys(config) / 2;
        Self {
            unit,
            values: in_steps::<K>(pairs, config.value_size),
            weights: in_steps::<K>(BLOCK_SIDE, pairs),
        }
    }

    /// Pairs and transposes those of `depth` pairs of keys.
    #[inline(always)]
    fn take_weights<K: Kernels>(&mut self, step: &Step<K>, weights: &mut Matrix, depth: usize) {
        let (kernels, side, stride) = (step.kernels, lanes::<K>(), weights.stride);
        weights.numbers_mut()[step.keys * stride..2 * depth * stride].fill(0.0);
        let (stride, own_stride) = (stride / side, self.weights.stride / side);
        for (n, keys) in
            weights.vectors::<K>()[..2 * depth * stride].chunks_exact(2 * side * stride).enumerate()
        {
            for vector in 0..step.rows.div_ceil(side) {
                let mut square = Square::<K>::zeroed();
                for (pair, own) in square[..side].iter_mut().enumerate() {
                    *own = paired(
                        kernels,
                        keys[2 * pair * stride + vector],
                        keys[(2 * pair + 1) * stride + vector],
                    );
                }
                let rows =
                    &mut self.weights.vectors_mut::<K>()[vector * side * own_stride..][..side * own_stride];
                for (row, words) in transposed(kernels, square)[..side].iter().enumerate() {
                    rows[row * own_stride + n] = *words;
                }
            }
        }
    }

    #[inline(always)]
    fn multiply<K>(
        &self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        [left, right]: [&Matrix; 2],
        sizes: [usize; 3],
        adds: bool,
    ) {
        let ([rows, columns, depth], stride) = (sizes.map(|size| size.next_multiple_of(STEP)), sums.stride);
        for row in (0..rows).step_by(BLOCK_SIDE) {
            for column in (0..columns).step_by(BLOCK_SIDE) {
                let product = Product {
                    sums: (&mut sums.numbers_mut()[row * stride + column..], stride),
                    left: (&left.numbers()[row * left.stride..], left.stride),
                    right: (&right.numbers()[column..], right.stride),
                    rows: BLOCK_SIDE.min(rows - row),
                    columns: BLOCK_SIDE.min(columns - column),
                    depth,
                    adds,
                };
                self.unit.multiply(product, || step.prefetcher.tick());
            }
        }
    }
}

impl<K: Kernels> Layout<K> for Blocked {
    const QUERY_PAIRS: bool = true;
    const MOST_ROWS: usize = BLOCK_SIDE;

    fn readings(&self) -> [Reading; 2] {
        [Reading::ColumnPairs; 2]
    }

    fn tile_keys(&self, config: &Config) -> usize {
        tile_keys(config)
    }

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::new::<K>(size.next_multiple_of(STEP), rows.next_multiple_of(STEP))
    }

    fn sum_matrix(rows: usize, size: usize) -> Matrix {
        in_steps::<K>(rows, size)
    }

    fn read_sums<'a>(&self, _: K, sums: &'a Matrix, _: &'a mut Matrix) -> &'a Matrix {
        sums
    }

    fn score_matrix(&self, keys: usize, rows: usize) -> Matrix {
        <Self as Layout<K>>::matrix(rows, keys)
    }

    #[inline(always)]
    fn scores(&self, step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        self.multiply(step, scores, [&keys.tile, queries], [step.keys, step.rows, keys.words], false);
    }

    /// A last key without a partner is paired with itself, under a weight of zero. Zeros round the tile up to a whole step.
    #[inline(always)]
    fn take_values(&mut self, step: &mut Step<K>, values: &Source) {
        let (kernels, simd) = (step.kernels, step.kernels.simd());
        let (sixteen, low_half) = (simd.splat_u32s(16), simd.splat_u32s(0xffff));
        let (pairs, stride) = (values.len().div_ceil(2), self.values.stride);
        for pair in 0..pairs {
            step.prefetcher.tick();
            let [lows, highs] = [2 * pair, (2 * pair + 1).min(values.len() - 1)]
                .map(|key| cast_slice::<_, Lanes<K>>(values.tile.row(key)));
            let own = cast_slice_mut::<_, Lanes<K>>(self.values.row_mut(pair)).as_chunks_mut::<2>().0;
            for (own, (low, high)) in own.iter_mut().zip(lows.iter().zip(highs)) {
                let (low, high) = (simd.transmute_u32s_f32s(*low), simd.transmute_u32s_f32s(*high));
                let evens =
                    simd.or_u32s(simd.and_u32s(low, low_half), simd.wrapping_dyn_shl_u32s(high, sixteen));
                let odds = simd.or_u32s(
                    simd.wrapping_dyn_shr_u32s(low, sixteen),
                    simd.and_u32s(high, simd.not_u32s(low_half)),
                );
                *own = kernels.zip(simd.transmute_f32s_u32s(evens), simd.transmute_f32s_u32s(odds));
            }
        }
        self.values.numbers_mut()[pairs * stride..pairs.next_multiple_of(STEP) * stride].fill(0.0);
    }

    #[inline(always)]
    fn accumulate(
        &mut self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        _: &Source,
    ) {
        for (row, &decay) in decay.row(0)[..step.rows].iter().enumerate() {
            if decay != 1.0 {
                sums.row_mut(row).iter_mut().for_each(|sum| *sum *= decay);
            }
        }
        let depth = step.keys.div_ceil(2).next_multiple_of(STEP);
        self.take_weights(step, weights, depth);
        self.multiply(step, sums, [&self.weights, &self.values], [step.rows, self.values.width, depth], true);
    }
}
