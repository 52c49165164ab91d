//! Many rows on a matrix unit. They lie as in the wide layout, in blocks whose scores stay in the first cache.

use super::layout::{Layout, Step};
use super::matrix::Matrix;
use super::source::{Reading, Source};
use super::wide::{Wide, decay_sums, pair_up};
use crate::isa::units::{BLOCK_ROWS, Engaged, Product, STEP};
use crate::isa::{Kernels, Lanes, Square, lanes, transposed};
use attn_spec::Config;
use bytemuck::{Zeroable, cast_slice};
use pulp::Simd;

/// Sums are loaded and stored once a tile, which takes as long as the products of some 64 keys.
const TILE_KEYS: usize = 128;

pub struct Blocked {
    unit: Engaged,
    /// A row for each column of the tile's values, whose words each hold two keys.
    values: Matrix,
}

/// Zeros, in whole blocks of the unit.
fn in_blocks<K: Kernels>(rows: usize, columns: usize) -> Matrix {
    Matrix::new::<K>(rows.next_multiple_of(BLOCK_ROWS), columns.next_multiple_of(STEP))
}

impl Blocked {
    pub fn new<K: Kernels>(unit: Engaged, config: &Config) -> Self {
        Self { unit, values: in_blocks::<K>(config.value_size, TILE_KEYS / 2) }
    }

    #[inline(always)]
    fn multiply<K>(
        &self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        [left, right]: [&Matrix; 2],
        [rows, depth]: [usize; 2],
        adds: bool,
    ) {
        let (columns, stride) = (step.rows.next_multiple_of(STEP), sums.stride);
        for row in (0..rows).step_by(BLOCK_ROWS) {
            step.prefetcher.tick();
            self.unit.multiply(Product {
                sums: (&mut sums.numbers_mut()[row * stride..], stride),
                left: (&left.numbers()[row * left.stride..], left.stride),
                right: (right.numbers(), right.stride),
                columns,
                depth: depth.next_multiple_of(STEP),
                adds,
            });
        }
    }
}

impl<K: Kernels> Layout<K> for Blocked {
    const QUERY_PAIRS: bool = true;
    const MOST_ROWS: usize = 2 * STEP;

    fn readings(&self) -> [Reading; 2] {
        [Reading::ColumnPairs; 2]
    }

    fn tile_keys(&self, _: &Config) -> usize {
        TILE_KEYS
    }

    fn matrix(rows: usize, size: usize) -> Matrix {
        in_blocks::<K>(size, rows)
    }

    fn score_matrix(&self, keys: usize, rows: usize) -> Matrix {
        in_blocks::<K>(keys, rows)
    }

    fn set_query(&self, queries: &mut Matrix, row: usize, words: &[f32]) {
        Layout::<K>::set_query(&Wide::<true>, queries, row, words);
    }

    fn read_sums(&self, sums: &Matrix, row: usize, numbers: &mut [f32]) {
        Layout::<K>::read_sums(&Wide::<true>, sums, row, numbers);
    }

    #[inline(always)]
    fn scores(&self, step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        self.multiply(step, scores, [&keys.tile, queries], [keys.len(), keys.words], false);
    }

    /// The keys that round the tile up to a whole step are zeros.
    #[inline(always)]
    fn take_values(&mut self, step: &mut Step<K>, values: &Source) {
        let (kernels, simd, side) = (step.kernels, step.kernels.simd(), lanes::<K>());
        let (sixteen, low_half) = (simd.splat_u32s(16), simd.splat_u32s(0xffff));
        let (stride, vectors) = (self.values.stride / side, self.values.rows / (2 * side));
        for first in (0..values.len().div_ceil(2).next_multiple_of(STEP)).step_by(side) {
            for vector in 0..vectors {
                step.prefetcher.tick();
                let read = |key: usize| match key < values.len() {
                    true => cast_slice::<_, Lanes<K>>(values.tile.row(key))[vector],
                    false => Lanes::<K>::zeroed(),
                };
                let [mut evens, mut odds] = [Square::<K>::zeroed(); 2];
                for pair in 0..side {
                    let low = simd.transmute_u32s_f32s(read(2 * (first + pair)));
                    let high = simd.transmute_u32s_f32s(read(2 * (first + pair) + 1));
                    let even =
                        simd.or_u32s(simd.and_u32s(low, low_half), simd.wrapping_dyn_shl_u32s(high, sixteen));
                    let odd = simd.or_u32s(
                        simd.wrapping_dyn_shr_u32s(low, sixteen),
                        simd.and_u32s(high, simd.not_u32s(low_half)),
                    );
                    (evens[pair], odds[pair]) =
                        (simd.transmute_f32s_u32s(even), simd.transmute_f32s_u32s(odd));
                }
                let (evens, odds) = (transposed(kernels, evens), transposed(kernels, odds));
                let rows = &mut self.values.vectors_mut::<K>()[2 * side * vector * stride + first / side..];
                for word in 0..side {
                    (rows[2 * word * stride], rows[(2 * word + 1) * stride]) = (evens[word], odds[word]);
                }
            }
        }
    }

    #[inline(always)]
    fn accumulate(
        &self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        values: &Source,
    ) {
        decay_sums(step, sums, decay);
        let (depth, stride) = (pair_up(step.kernels, weights, values.len()), weights.stride);
        weights.numbers_mut()[depth * stride..depth.next_multiple_of(STEP) * stride].fill(0.0);
        self.multiply(step, sums, [&self.values, weights], [self.values.rows, depth], true);
    }
}
