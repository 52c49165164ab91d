//! Few rows: vectors run along the head, two at a time, and a block of rows shares each key that is read.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

mod tile;

use super::layout::{Layout, Step};
use super::matrix::{BLOCK, Matrix};
use super::source::{Reading, Source};
use crate::isa::{Kernels, Lanes, lanes};
use attn_spec::Config;
use bytemuck::{Zeroable, cast_slice};
use pulp::Simd;
use std::ops::Range;
use tile::Tile;

/// The keys whose values are added at once, and the fewest in a tile.
const PART_KEYS: usize = 16;
/// The elements of all KV heads' keys that a tile should have. Fewer leave its prefetches too little time, and more
/// crowd a core's own cache.
const TILE_ELEMENTS: usize = 8192;

/// With `IN_PLACE`, the products read a bf16 cache where it lies. A vector of it widens to one of its even
/// elements and one of its odd ones, so queries and sums are kept in that order.
/// With `PAIRS` too, the scores need no widening: an instruction multiplies two bf16 at once.
pub struct Narrow<const IN_PLACE: bool, const PAIRS: bool>;

impl<K: Kernels, const IN_PLACE: bool, const PAIRS: bool> Layout<K> for Narrow<IN_PLACE, PAIRS> {
    const KEYS: Reading = if IN_PLACE { Reading::InPlace } else { Reading::Widened };
    const VALUES: Reading = <Self as Layout<K>>::KEYS;
    const QUERY_PAIRS: bool = PAIRS;

    fn tile_keys(config: &Config) -> usize {
        let token_elements = (config.kv_heads * config.head_size).next_power_of_two();
        (TILE_ELEMENTS / token_elements).clamp(PART_KEYS, 4 * PART_KEYS)
    }

    fn matrix(rows: usize, size: usize) -> Matrix {
        Matrix::in_pairs::<K>(rows, size)
    }

    fn score_matrix(keys: usize, rows: usize) -> Matrix {
        Matrix::packed::<K>(keys, rows)
    }

    fn set_query(queries: &mut Matrix, row: usize, words: &[f32]) {
        let (own, lanes) = (&mut queries.row_mut(row)[..words.len()], lanes::<K>());
        if PAIRS || !IN_PLACE {
            return own.copy_from_slice(words);
        }
        for (own, words) in own.chunks_exact_mut(2 * lanes).zip(words.chunks_exact(2 * lanes)) {
            for lane in 0..lanes {
                [own[lane], own[lanes + lane]] = [words[2 * lane], words[2 * lane + 1]];
            }
        }
    }

    fn read_sums(sums: &Matrix, row: usize, numbers: &mut [f32]) {
        let (own, lanes) = (&sums.row(row)[..numbers.len()], lanes::<K>());
        if !IN_PLACE {
            return numbers.copy_from_slice(own);
        }
        for (own, numbers) in own.chunks_exact(2 * lanes).zip(numbers.chunks_exact_mut(2 * lanes)) {
            for lane in 0..lanes {
                [numbers[2 * lane], numbers[2 * lane + 1]] = [own[lane], own[lanes + lane]];
            }
        }
    }

    #[inline(always)]
    fn scores(step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix) {
        let keys = Tile::new::<K>(keys, keys.tile.width);
        for block in (0..step.rows).step_by(BLOCK) {
            if fits_sixteen_sums::<K>() {
                Self::score_block::<K, 4>(step, scores, &keys, queries, block);
            } else {
                Self::score_block::<K, 2>(step, scores, &keys, queries, block);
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
        let values = Tile::new::<K>(values, sums.width);
        let doubled = if fits_sixteen_sums::<K>() { values.pairs / 2 * 2 } else { 0 };
        for first in (0..step.rows).step_by(BLOCK) {
            let mut block = Block { first, decay: [0.0; BLOCK], weights: [[0.0; BLOCK]; PART_KEYS] };
            block.decay.copy_from_slice(&decay.row(0)[first..][..BLOCK]);
            let mut weights = weights.numbers().chunks_exact(weights.stride);
            for values in values.parts(PART_KEYS) {
                for (own, all) in block.weights.iter_mut().zip(&mut weights) {
                    own.copy_from_slice(&all[first..][..BLOCK]);
                }
                Self::add_block::<K, 2>(step, sums, &block, &values, 0..doubled);
                Self::add_block::<K, 1>(step, sums, &block, &values, doubled..values.pairs);
                block.decay = [1.0; BLOCK];
            }
        }
    }
}

/// Eight sums barely hide the latency of a multiplication, so blocks have twice that where registers allow.
const fn fits_sixteen_sums<K: Kernels>() -> bool {
    K::Simd::REGISTER_COUNT >= 32
}

/// The softmax's results for the block of rows from `first`, and a part of the keys.
struct Block {
    first: usize,
    decay: [f32; BLOCK],
    weights: [[f32; BLOCK]; PART_KEYS],
}

impl<const IN_PLACE: bool, const PAIRS: bool> Narrow<IN_PLACE, PAIRS> {
    /// The scores of the rows from `block`, an even number of `KEYS` at a time. Those past the last key repeat it.
    #[inline(always)]
    fn score_block<K: Kernels, const KEYS: usize>(
        step: &mut Step<K>,
        scores: &mut Matrix,
        tile: &Tile<IN_PLACE>,
        queries: &Matrix,
        block: usize,
    ) {
        let (kernels, halves) = (step.kernels, if PAIRS { 1 } else { 2 });
        // A closure may not be inlined, which would hide these lengths and leave checks in the inner loop.
        let mut rows: [&[Lanes<K>]; BLOCK] = [&[]; BLOCK];
        for i in 0..BLOCK {
            rows[i] = &cast_slice(queries.row(block + i))[..halves * tile.pairs];
        }
        for first in (0..tile.keys()).step_by(KEYS) {
            step.prefetcher.tick();
            let mut sums = [[Lanes::<K>::zeroed(); BLOCK]; KEYS];
            for pair in 0..tile.pairs {
                let mut keys = [[Lanes::<K>::zeroed(); 2]; KEYS];
                for n in 0..KEYS {
                    let key = (first + n).min(tile.keys() - 1);
                    // SAFETY: the key and the pair are in range, and `PAIRS` comes only with `IN_PLACE`.
                    keys[n] = unsafe {
                        if PAIRS { [tile.stored(key, pair); 2] } else { tile.read(kernels, key, pair) }
                    };
                }
                for half in 0..halves {
                    for i in 0..BLOCK {
                        let query = rows[i][halves * pair + half];
                        for n in 0..KEYS {
                            sums[n][i] = kernels.add_products::<PAIRS>(keys[n][half], query, sums[n][i]);
                        }
                    }
                }
            }
            for two in 0..KEYS / 2 {
                let sums = kernels.sum_each([sums[2 * two], sums[2 * two + 1]]);
                for n in 0..2 {
                    scores.row_mut(first + 2 * two + n)[block..][..BLOCK].copy_from_slice(&sums[n]);
                }
            }
        }
    }

    /// Decays a block's sums and adds its weighted values, `WIDTH` of `pairs` at a time.
    #[inline(always)]
    fn add_block<K: Kernels, const WIDTH: usize>(
        step: &mut Step<K>,
        sums: &mut Matrix,
        block: &Block,
        tile: &Tile<IN_PLACE>,
        pairs: Range<usize>,
    ) {
        assert!(pairs.end <= tile.pairs && pairs.len().is_multiple_of(WIDTH));
        let (simd, keys) = (step.kernels.simd(), tile.keys().min(PART_KEYS));
        let (stride, sums) = (sums.stride / lanes::<K>(), sums.vectors_mut::<K>());
        for pair in pairs.step_by(WIDTH) {
            let place = |i: usize| (block.first + i) * stride + 2 * pair;
            let mut own = [[[Lanes::<K>::zeroed(); 2]; WIDTH]; BLOCK];
            // Ticks are then about as far apart as in the scores.
            for first in (0..keys).step_by(PART_KEYS / WIDTH) {
                step.prefetcher.tick();
                for key in first..keys.min(first + PART_KEYS / WIDTH) {
                    for n in 0..WIDTH {
                        // SAFETY: the key is in range, and the pairs were checked above.
                        let value = unsafe { tile.read(step.kernels, key, pair + n) };
                        for i in 0..BLOCK {
                            let weight = simd.splat_f32s(block.weights[key][i]);
                            for half in 0..2 {
                                own[i][n][half] = simd.mul_add_e_f32s(weight, value[half], own[i][n][half]);
                            }
                        }
                    }
                }
            }
            for i in 0..BLOCK {
                for (sum, own) in sums[place(i)..][..2 * WIDTH].iter_mut().zip(own[i].as_flattened()) {
                    *sum = simd.mul_add_e_f32s(*sum, simd.splat_f32s(block.decay[i]), *own);
                }
            }
        }
    }
}
