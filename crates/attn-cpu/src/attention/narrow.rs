//! Few rows: vectors run along the head, two at a time, and a block of rows shares each key that is read.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::layout::{Layout, Step};
use super::matrix::{BLOCK, Matrix};
use super::source::Source;
use crate::isa::{Kernels, Lanes, lanes};
use bytemuck::{Zeroable, cast_slice};
use pulp::Simd;

/// Memory is the limit, and two tiles of all the heads that walk together must stay in a core's own cache.
const TILE_KEYS: usize = 32;

/// With `IN_PLACE`, the products read a bf16 cache where it lies. A vector of it widens to one of its even
/// elements and one of its odd ones, so queries and sums are kept in that order.
pub struct Narrow<const IN_PLACE: bool>;

/// The first `pairs` pairs of vectors in each row of a tile. Its last row stands in for those that it lacks.
struct Tile<'a, const IN_PLACE: bool> {
    rows: [&'a [u8]; TILE_KEYS],
    pairs: usize,
}

impl<'a, const IN_PLACE: bool> Tile<'a, IN_PLACE> {
    #[inline(always)]
    fn new<K: Kernels>(source: &'a Source, size: usize) -> Self {
        let pairs = size / (2 * lanes::<K>());
        let bytes = pairs * size_of::<Lanes<K>>() * if IN_PLACE { 1 } else { 2 };
        let mut rows = [&[][..]; TILE_KEYS];
        for (key, row) in rows.iter_mut().enumerate() {
            let key = key.min(source.len() - 1);
            *row = &if IN_PLACE { source.in_place(key) } else { cast_slice(source.tile.row(key)) }[..bytes];
        }
        Self { rows, pairs }
    }

    /// `pair` must be less than `self.pairs`, and `K` that of `new`.
    #[inline(always)]
    unsafe fn read<K: Kernels>(&self, kernels: K, key: usize, pair: usize) -> [Lanes<K>; 2] {
        let (simd, row) = (kernels.simd(), self.rows[key].as_ptr());
        if !IN_PLACE {
            // SAFETY: `new` checked that the row has this pair, and any bits are numbers.
            return unsafe { row.cast::<[Lanes<K>; 2]>().add(pair).read_unaligned() };
        }
        // SAFETY: likewise.
        let words = simd.transmute_u32s_f32s(unsafe { row.cast::<Lanes<K>>().add(pair).read_unaligned() });
        let even = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
        let odd = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
        [simd.transmute_f32s_u32s(even), simd.transmute_f32s_u32s(odd)]
    }
}

impl<K: Kernels, const IN_PLACE: bool> Layout<K> for Narrow<IN_PLACE> {
    const TILE_KEYS: usize = TILE_KEYS;

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::in_pairs::<K>(rows, size)
    }

    #[inline(always)]
    fn place(matrix: &Matrix, row: usize, word: usize) -> usize {
        let within = word % (2 * lanes::<K>());
        row * matrix.stride
            + if IN_PLACE { word - within + within % 2 * lanes::<K>() + within / 2 } else { word }
    }

    #[inline(always)]
    fn load(source: &mut Source, kv_head: usize) {
        if IN_PLACE { source.select(kv_head) } else { source.load(kv_head) }
    }

    #[inline(always)]
    fn scores(step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        let (simd, tile) = (step.kernels.simd(), Tile::<IN_PLACE>::new::<K>(keys, queries.width));
        for block in (0..step.rows).step_by(BLOCK) {
            let queries: [&[[Lanes<K>; 2]]; BLOCK] =
                std::array::from_fn(|i| &cast_slice(queries.row(block + i)).as_chunks().0[..tile.pairs]);
            for first in (0..keys.len().min(TILE_KEYS)).step_by(2) {
                step.prefetcher.tick();
                let mut sums = [[Lanes::<K>::zeroed(); BLOCK]; 2];
                for pair in 0..tile.pairs {
                    // SAFETY: `pair` is in range.
                    let keys = unsafe {
                        [tile.read(step.kernels, first, pair), tile.read(step.kernels, first | 1, pair)]
                    };
                    for half in 0..2 {
                        for i in 0..BLOCK {
                            for key in 0..2 {
                                sums[key][i] = simd.mul_add_e_f32s(
                                    keys[key][half],
                                    queries[i][pair][half],
                                    sums[key][i],
                                );
                            }
                        }
                    }
                }
                for key in 0..2 {
                    let out = &mut scores.row_mut(first + key)[block..][..BLOCK];
                    for i in 0..BLOCK {
                        out[i] = simd.reduce_sum_f32s(sums[key][i]);
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn accumulate(step: &mut Step<K>, sums: &mut Matrix, decay: &Matrix, weights: &Matrix, values: &Source) {
        let (simd, tile) = (step.kernels.simd(), Tile::<IN_PLACE>::new::<K>(values, sums.width));
        let (stride, sums) = (sums.stride / lanes::<K>(), sums.vectors_mut::<K>());
        for block in (0..step.rows).step_by(BLOCK) {
            let decay = &decay.row(0)[block..][..BLOCK];
            let mut block_weights = [[0.0; BLOCK]; TILE_KEYS];
            for (key, own) in block_weights.iter_mut().enumerate() {
                own.copy_from_slice(&weights.row(key)[block..][..BLOCK]);
            }
            for pair in 0..tile.pairs {
                let place = |i: usize, half: usize| (block + i) * stride + 2 * pair + half;
                let mut own = [[Lanes::<K>::zeroed(); 2]; BLOCK];
                for i in 0..BLOCK {
                    for half in 0..2 {
                        own[i][half] = simd.mul_f32s(sums[place(i, half)], simd.splat_f32s(decay[i]));
                    }
                }
                for keys in [0..TILE_KEYS / 2, TILE_KEYS / 2..TILE_KEYS] {
                    step.prefetcher.tick();
                    for key in keys.start..keys.end.min(values.len()) {
                        // SAFETY: `pair` is in range.
                        let value = unsafe { tile.read(step.kernels, key, pair) };
                        for i in 0..BLOCK {
                            let weight = simd.splat_f32s(block_weights[key][i]);
                            for half in 0..2 {
                                own[i][half] = simd.mul_add_e_f32s(weight, value[half], own[i][half]);
                            }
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
