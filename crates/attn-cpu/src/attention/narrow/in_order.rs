//! Scores with the very sums of the wide layout, as batch invariance needs. Each lane adds one key's products in the order of
//! the head, so squares of keys are transposed in registers.

#![allow(clippy::needless_range_loop, reason = "these loops index several arrays of registers at once")]

use super::element::Element;
use super::tile::Tile;
use crate::attention::layout::Step;
use crate::attention::matrix::{BLOCK, Matrix};
use crate::attention::source::Source;
use crate::isa::{Kernels, Lanes, Square, lanes, transposed};
use bytemuck::{Zeroable, cast_slice};
use pulp::Simd;

/// The queries are in the order of the head, and end in zeros.
#[inline(always)]
pub fn scores<K: Kernels, E: Element>(
    step: &mut Step<K>,
    scores: &mut Matrix,
    keys: &Source,
    queries: &Matrix,
) {
    let (kernels, simd, side) = (step.kernels, step.kernels.simd(), lanes::<K>());
    let tile = Tile::<E>::new::<K>(keys, keys.tile.width);
    for block in (0..step.rows).step_by(BLOCK) {
        for first in (0..tile.keys()).step_by(side) {
            let mut sums = [Lanes::<K>::zeroed(); BLOCK];
            for pair in 0..tile.pairs {
                let mut squares = [Square::<K>::zeroed(); 2];
                for key in 0..side {
                    // SAFETY: the key and the pair are in range. Those past the last key repeat it.
                    [squares[0][key], squares[1][key]] =
                        unsafe { tile.read(kernels, (first + key).min(tile.keys() - 1), pair) };
                }
                step.prefetcher.tick();
                let squares = [transposed(kernels, squares[0]), transposed(kernels, squares[1])];
                let mut rows: [&[f32]; BLOCK] = [&[]; BLOCK];
                for i in 0..BLOCK {
                    rows[i] = &queries.row(block + i)[2 * side * pair..][..2 * side];
                }
                for column in 0..2 * side {
                    let (half, lane) =
                        if E::ALTERNATES { (column % 2, column / 2) } else { (column / side, column % side) };
                    let numbers = simd.mul_f32s(squares[half][lane], simd.splat_f32s(E::FACTOR));
                    for i in 0..BLOCK {
                        sums[i] = simd.mul_add_e_f32s(numbers, simd.splat_f32s(rows[i][column]), sums[i]);
                    }
                }
            }
            for key in 0..side {
                for (i, score) in scores.row_mut(first + key)[block..][..BLOCK].iter_mut().enumerate() {
                    *score = cast_slice(&sums)[i * side + key];
                }
            }
        }
    }
}
