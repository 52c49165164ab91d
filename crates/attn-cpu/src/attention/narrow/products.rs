//! The two products, for one type of element.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::element::Element;
use super::tile::Tile;
use crate::attention::layout::Step;
use crate::attention::matrix::{BLOCK, Matrix};
use crate::attention::source::Source;
use crate::isa::{Kernels, Lanes, lanes};
use bytemuck::{Zeroable, cast_slice, pod_read_unaligned};
use pulp::Simd;
use std::marker::PhantomData;
use std::ops::Range;

/// The keys whose values are added at once, and the fewest in a tile.
pub const PART_KEYS: usize = 16;

/// Eight sums barely hide the latency of a multiplication, so blocks have twice that where registers allow.
const fn fits_sixteen_sums<K: Kernels>() -> bool {
    K::Simd::REGISTER_COUNT >= 32
}

/// The softmax's results for the block of rows from `first`, and a part of the keys.
struct Block<const PART: usize> {
    first: usize,
    decay: [f32; BLOCK],
    weights: [[f32; BLOCK]; PART],
}

/// A lone row has blocks of its own, which spare it the arithmetic of three more.
pub struct Products<E, const PAIRS: bool>(PhantomData<E>);

impl<E: Element, const PAIRS: bool> Products<E, PAIRS> {
    #[inline(always)]
    pub fn scores<K: Kernels>(step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        let keys = Tile::new::<K>(keys, keys.tile.width);
        if step.rows == 1 {
            return Self::score_block::<K, 1, 8>(step, scores, &keys, queries, 0);
        }
        for block in (0..step.rows).step_by(BLOCK) {
            if fits_sixteen_sums::<K>() {
                Self::score_block::<K, BLOCK, 4>(step, scores, &keys, queries, block);
            } else {
                Self::score_block::<K, BLOCK, 2>(step, scores, &keys, queries, block);
            }
        }
    }

    /// The values of each `PART` of the keys are summed apart, and then added to the decayed sums.
    #[inline(always)]
    pub fn accumulate<K: Kernels, const PART: usize>(
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: Option<&Matrix>,
        weights: &Matrix,
        values: &Source,
    ) {
        let values = Tile::new::<K>(values, sums.width);
        let doubled = if fits_sixteen_sums::<K>() || step.rows == 1 { values.pairs / 2 * 2 } else { 0 };
        for first in (0..step.rows).step_by(BLOCK) {
            let mut block = Block { first, decay: [1.0; BLOCK], weights: [[0.0; BLOCK]; PART] };
            decay.inspect(|decay| block.decay.copy_from_slice(&decay.row(0)[first..][..BLOCK]));
            let mut weights = weights.numbers().chunks_exact(weights.stride);
            for values in values.parts(PART) {
                for (own, all) in block.weights.iter_mut().zip(&mut weights) {
                    own.copy_from_slice(&all[first..][..BLOCK]);
                    own.iter_mut().for_each(|weight| *weight *= E::FACTOR);
                }
                if step.rows == 1 {
                    Self::add_block::<K, 1, 2, PART>(step, sums, &block, &values, 0..doubled);
                    Self::add_block::<K, 1, 1, PART>(step, sums, &block, &values, doubled..values.pairs);
                } else {
                    Self::add_block::<K, BLOCK, 2, PART>(step, sums, &block, &values, 0..doubled);
                    Self::add_block::<K, BLOCK, 1, PART>(step, sums, &block, &values, doubled..values.pairs);
                }
                block.decay = [1.0; BLOCK];
            }
        }
    }

    /// The scores of `HEIGHT` rows from `block`, in whole eights, `KEYS` at a time. Those past the last key repeat it.
    #[inline(always)]
    fn score_block<K: Kernels, const HEIGHT: usize, const KEYS: usize>(
        step: &mut Step<K>,
        scores: &mut Matrix,
        tile: &Tile<E>,
        queries: &Matrix,
        block: usize,
    ) {
        let (kernels, halves) = (step.kernels, if PAIRS { 1 } else { 2 });
        // A closure may not be inlined, which would hide these lengths and leave checks in the inner loop.
        let mut rows: [&[Lanes<K>]; HEIGHT] = [&[]; HEIGHT];
        for i in 0..HEIGHT {
            rows[i] = &cast_slice(queries.row(block + i))[..halves * tile.pairs];
        }
        for first in (0..tile.keys()).step_by(KEYS) {
            step.prefetcher.tick();
            let mut sums = [[Lanes::<K>::zeroed(); HEIGHT]; KEYS];
            for pair in 0..tile.pairs {
                let mut keys = [[Lanes::<K>::zeroed(); 2]; KEYS];
                for n in 0..KEYS {
                    let key = (first + n).min(tile.keys() - 1);
                    // SAFETY: the key and the pair are in range.
                    keys[n] = unsafe {
                        if PAIRS {
                            [pod_read_unaligned(tile.stored::<K>(key, pair)); 2]
                        } else {
                            tile.read(kernels, key, pair)
                        }
                    };
                }
                for half in 0..halves {
                    for i in 0..HEIGHT {
                        let query = rows[i][halves * pair + half];
                        for n in 0..KEYS {
                            sums[n][i] = kernels.add_products::<PAIRS>(keys[n][half], query, sums[n][i]);
                        }
                    }
                }
            }
            for (n, eight) in sums.as_flattened().as_chunks::<8>().0.iter().enumerate() {
                let mut totals = kernels.sum_each(bytemuck::cast(*eight));
                totals.as_flattened_mut().iter_mut().for_each(|total| *total *= E::FACTOR);
                for (key, own) in totals.as_flattened().as_chunks::<HEIGHT>().0.iter().enumerate() {
                    scores.row_mut(first + n * 8 / HEIGHT + key)[block..][..HEIGHT].copy_from_slice(own);
                }
            }
        }
    }

    /// Decays `HEIGHT` of a block's sums and adds their weighted values, `WIDTH` of `pairs` at a time.
    #[inline(always)]
    fn add_block<K: Kernels, const HEIGHT: usize, const WIDTH: usize, const PART: usize>(
        step: &mut Step<K>,
        sums: &mut Matrix,
        block: &Block<PART>,
        tile: &Tile<E>,
        pairs: Range<usize>,
    ) {
        assert!(pairs.end <= tile.pairs && pairs.len().is_multiple_of(WIDTH));
        let (simd, keys) = (step.kernels.simd(), tile.keys().min(PART));
        let (stride, sums) = (sums.stride / lanes::<K>(), sums.vectors_mut::<K>());
        for pair in pairs.step_by(WIDTH) {
            let place = |i: usize| (block.first + i) * stride + 2 * pair;
            let mut own = [[[Lanes::<K>::zeroed(); 2]; WIDTH]; HEIGHT];
            // Ticks are then about as far apart as in the scores.
            for first in (0..keys).step_by(PART_KEYS / WIDTH) {
                step.prefetcher.tick();
                for key in first..keys.min(first + PART_KEYS / WIDTH) {
                    for n in 0..WIDTH {
                        // SAFETY: the key is in range, and the pairs were checked above.
                        let value = unsafe { tile.read(step.kernels, key, pair + n) };
                        for i in 0..HEIGHT {
                            let weight = simd.splat_f32s(block.weights[key][i]);
                            for half in 0..2 {
                                own[i][n][half] = simd.mul_add_e_f32s(weight, value[half], own[i][n][half]);
                            }
                        }
                    }
                }
            }
            for i in 0..HEIGHT {
                for (sum, own) in sums[place(i)..][..2 * WIDTH].iter_mut().zip(own[i].as_flattened()) {
                    *sum = simd.mul_add_e_f32s(*sum, simd.splat_f32s(block.decay[i]), *own);
                }
            }
        }
    }
}
