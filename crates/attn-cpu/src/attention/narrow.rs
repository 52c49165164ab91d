//! Few rows: vectors run along the head, two at a time, and a block of rows shares each key that is read.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::layout::{Layout, Step};
use super::matrix::{BLOCK, Matrix};
use super::source::{Reading, Source};
use crate::format::Row;
use crate::isa::{Kernels, Lanes, Vectors, lanes};
use bytemuck::{Pod, Zeroable, cast_slice};
use pulp::Simd;

/// Memory is the limit, and two tiles of all the heads that walk together must stay in a core's own cache.
const TILE_KEYS: usize = 16;

/// With `IN_PLACE`, the products read a bf16 cache where it lies. A vector of it widens to one of its even
/// elements and one of its odd ones, so queries and sums are kept in that order.
/// With `PAIRS` too, the scores need no widening: an instruction multiplies two bf16 at once.
pub struct Narrow<const IN_PLACE: bool, const PAIRS: bool>;

/// The first `pairs` pairs of vectors in each row of a tile.
struct Tile<'a, const IN_PLACE: bool> {
    bytes: &'a [u8],
    rows: &'a [Row],
    row_bytes: usize,
    pairs: usize,
}

impl<'a, const IN_PLACE: bool> Tile<'a, IN_PLACE> {
    #[inline(always)]
    fn new<K: Kernels>(source: &'a Source, size: usize) -> Self {
        let (pairs, tile) = (size / (2 * lanes::<K>()), &source.tile);
        let (bytes, rows) = source.in_place(if IN_PLACE { 2 * size } else { 0 });
        assert!(IN_PLACE || tile.holds(rows.len(), size));
        let bytes = if IN_PLACE { bytes } else { cast_slice(tile.numbers()) };
        Self { bytes, rows, row_bytes: 4 * tile.stride, pairs }
    }

    /// `key` and `pair` must be in range, and `K` that of `new`. `T` is a vector if `IN_PLACE`, or else two.
    #[inline(always)]
    unsafe fn stored<T: Pod>(&self, key: usize, pair: usize) -> T {
        // SAFETY: `new` checked that each row has its pairs, and any bits are a `T`.
        unsafe {
            let start = if IN_PLACE { self.rows.get_unchecked(key).start } else { key * self.row_bytes };
            self.bytes.as_ptr().add(start).cast::<T>().add(pair).read_unaligned()
        }
    }

    /// `key` and `pair` must be in range, and `K` that of `new`.
    #[inline(always)]
    unsafe fn read<K: Kernels>(&self, kernels: K, key: usize, pair: usize) -> [Lanes<K>; 2] {
        let simd = kernels.simd();
        if !IN_PLACE {
            // SAFETY: the caller vouches for the range.
            return unsafe { self.stored(key, pair) };
        }
        // SAFETY: likewise.
        let words = simd.transmute_u32s_f32s(unsafe { self.stored(key, pair) });
        let even = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
        let odd = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
        [simd.transmute_f32s_u32s(even), simd.transmute_f32s_u32s(odd)]
    }
}

impl<K: Kernels, const IN_PLACE: bool, const PAIRS: bool> Layout<K> for Narrow<IN_PLACE, PAIRS> {
    const TILE_KEYS: usize = TILE_KEYS;
    const KEYS: Reading = if IN_PLACE { Reading::InPlace } else { Reading::Widened };
    const VALUES: Reading = <Self as Layout<K>>::KEYS;
    const QUERY_PAIRS: bool = PAIRS;

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::in_pairs::<K>(rows, size)
    }

    fn score_matrix(rows: usize) -> Matrix {
        Matrix::packed::<K>(TILE_KEYS, rows)
    }

    #[inline(always)]
    fn place(matrix: &Matrix, row: usize, word: usize) -> usize {
        let within = word % (2 * lanes::<K>());
        row * matrix.stride
            + if IN_PLACE { word - within + within % 2 * lanes::<K>() + within / 2 } else { word }
    }

    fn query_place(matrix: &Matrix, row: usize, word: usize) -> usize {
        if PAIRS { row * matrix.stride + word } else { <Self as Layout<K>>::place(matrix, row, word) }
    }

    #[inline(always)]
    fn scores(step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        let (kernels, tile) = (step.kernels, Tile::<IN_PLACE>::new::<K>(keys, keys.tile.width));
        let halves = if PAIRS { 1 } else { 2 };
        for block in (0..step.rows).step_by(BLOCK) {
            // A closure may not be inlined, which would hide these lengths and leave checks in the inner loop.
            let mut rows: [&[Lanes<K>]; BLOCK] = [&[]; BLOCK];
            for i in 0..BLOCK {
                rows[i] = &cast_slice(queries.row(block + i))[..halves * tile.pairs];
            }
            for first in (0..tile.rows.len()).step_by(2) {
                step.prefetcher.tick();
                let second = (first + 1).min(tile.rows.len() - 1);
                let mut sums = [[Lanes::<K>::zeroed(); BLOCK]; 2];
                for pair in 0..tile.pairs {
                    // SAFETY: the keys and the pair are in range, and `PAIRS` comes only with `IN_PLACE`.
                    let keys = unsafe {
                        if PAIRS {
                            [[tile.stored(first, pair); 2], [tile.stored(second, pair); 2]]
                        } else {
                            [tile.read(kernels, first, pair), tile.read(kernels, second, pair)]
                        }
                    };
                    for half in 0..halves {
                        for i in 0..BLOCK {
                            let query = rows[i][halves * pair + half];
                            for key in 0..2 {
                                sums[key][i] =
                                    kernels.add_products::<PAIRS>(keys[key][half], query, sums[key][i]);
                            }
                        }
                    }
                }
                let sums = kernels.simd().sum_each(sums);
                for key in 0..2 {
                    scores.row_mut(first + key)[block..][..BLOCK].copy_from_slice(&sums[key]);
                }
            }
        }
    }

    #[inline(always)]
    fn accumulate(
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        values: &Source,
    ) {
        let (simd, tile) = (step.kernels.simd(), Tile::<IN_PLACE>::new::<K>(values, sums.width));
        let (stride, sums) = (sums.stride / lanes::<K>(), sums.vectors_mut::<K>());
        let keys = tile.rows.len().min(TILE_KEYS);
        for block in (0..step.rows).step_by(BLOCK) {
            let decay = &decay.row(0)[block..][..BLOCK];
            let mut block_weights = [[0.0; BLOCK]; TILE_KEYS];
            for (own, all) in block_weights.iter_mut().zip(weights.numbers().chunks_exact(weights.stride)) {
                own.copy_from_slice(&all[block..][..BLOCK]);
            }
            for pair in 0..tile.pairs {
                let place = |i: usize, half: usize| (block + i) * stride + 2 * pair + half;
                let mut own = [[Lanes::<K>::zeroed(); 2]; BLOCK];
                for i in 0..BLOCK {
                    for half in 0..2 {
                        own[i][half] = simd.mul_f32s(sums[place(i, half)], simd.splat_f32s(decay[i]));
                    }
                }
                step.prefetcher.tick();
                for key in 0..keys {
                    // SAFETY: the key and the pair are in range.
                    let value = unsafe { tile.read(step.kernels, key, pair) };
                    for i in 0..BLOCK {
                        let weight = simd.splat_f32s(block_weights[key][i]);
                        for half in 0..2 {
                            own[i][half] = simd.mul_add_e_f32s(weight, value[half], own[i][half]);
                        }
                    }
                }
                for i in 0..BLOCK {
                    for half in 0..2 {
                        sums[place(i, half)] = own[i][half];
                    }
                }
            }
        }
    }
}
