//! Scales that each key and value has of its own. Tiles hold the stored numbers exactly, so these go on the products and on
//! the probabilities.

use super::softmax::Softmax;
use crate::chip::{self, Block};
use crate::kv::scale_of;
use crate::layout::{RegisterTile, Smem};
use cubecl::prelude::*;

/// The biased exponents that a gain may have.
const GAINS: [i32; 2] = [17, 237];

/// Multiplies a lane's first `rows` by the scales of the `step`th tile's keys, or of its values.
#[cube]
pub fn multiply(
    scores: &mut RegisterTile,
    step: u32,
    #[comptime] rows: usize,
    #[comptime] of_values: bool,
    smem: &Smem,
    #[comptime] block: Block,
) {
    #[unroll]
    for n in 0..scores.per_row {
        let scale = scale_of(step, n, of_values, smem, block);
        #[unroll]
        for row in 0..rows {
            scores.set(row, n, fma(scores.get(row, n), scale, 0.0f32));
        }
    }
}

/// Probabilities that carry their values' scales could leave the range of their type. So each row's have a gain: the power of two
/// that puts the largest of them where a probability's largest would be. `acc` has it too.
#[derive(CubeType)]
pub struct Gains {
    pub gain: Array<f32>,
    /// Without the gain, and at the row's latest maximum.
    largest: Array<f32>,
}

/// The reciprocal of a power of two.
#[cube]
fn inverse(power: f32) -> f32 {
    f32::reinterpret(0x7f00_0000 - u32::reinterpret(power))
}

#[cube]
impl Gains {
    pub fn new(#[comptime] rows: usize) -> Gains {
        let mut gains = Gains { gain: Array::<f32>::new(rows), largest: Array::<f32>::new(rows) };
        gains.reset();
        gains
    }

    pub fn reset(&mut self) {
        #[unroll]
        for row in 0..self.gain.len() {
            self.gain[row] = 1.0;
            self.largest[row] = 0.0;
        }
    }

    /// Takes a row to a new gain, and makes its next rescaling of `acc` do the same.
    pub fn change(&mut self, #[comptime] row: usize, gain: f32, softmax: &mut Softmax) {
        softmax.decay[row] = softmax.decay[row] * gain * inverse(self.gain[row]);
        self.gain[row] = gain;
    }

    /// For the probabilities of a lane's first `rows`, once they have their values' scales.
    pub fn apply(
        &mut self,
        probs: &mut RegisterTile,
        softmax: &mut Softmax,
        #[comptime] rows: usize,
        smem: &mut Smem,
        #[comptime] block: Block,
    ) {
        #[unroll]
        for row in 0..rows {
            let mut largest = self.largest[row] * softmax.decay[row];
            #[unroll]
            for n in 0..probs.per_row {
                largest = largest.max(probs.get(row, n).abs());
            }
            largest = chip::highest_of_partners(largest, block.warps.fragment, smem, block.arch);
            self.largest[row] = largest;
            let exponent = comptime![(softmax.lift + softmax.slack) as i32 + 253]
                - (u32::reinterpret(largest) >> 23) as i32;
            let gain =
                f32::reinterpret((exponent.clamp(comptime![GAINS[0]], comptime![GAINS[1]]) as u32) << 23);
            self.change(row, gain, softmax);
            #[unroll]
            for n in 0..probs.per_row {
                probs.set(row, n, probs.get(row, n) * gain);
            }
        }
    }

    pub fn remove(&self, means: &mut RegisterTile) {
        #[unroll]
        for i in 0..means.data.len() {
            means.data[i] *= inverse(self.gain[comptime![means.fragment.row_of(i)]]);
        }
    }
}
