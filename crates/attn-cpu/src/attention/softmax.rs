//! The online softmax, in base 2, with vectors across the queries.

use super::matrix::Matrix;
use crate::isa::{Kernels, lanes};
use crate::number::exp2_each;
use pulp::Simd;

/// The state of each query, in a matrix of one row.
pub struct Softmax {
    /// The largest exponent so far: minus infinity until a key is visible.
    pub peak: Matrix,
    /// The sum of `exp2(exponent - peak)`.
    pub total: Matrix,
    /// What the latest tile did to all earlier weights.
    pub decay: Matrix,
}

impl Softmax {
    pub fn new<K: Kernels>(queries: usize) -> Self {
        let [mut peak, total, decay] = [(); 3].map(|()| Matrix::new::<K>(1, queries));
        peak.row_mut(0).fill(f32::NEG_INFINITY);
        Self { peak, total, decay }
    }

    /// Replaces the exponents of the first `keys` by their weights.
    #[inline(always)]
    pub fn absorb<K: Kernels>(&mut self, kernels: K, scores: &mut Matrix, keys: usize) {
        let (simd, row_width) = (kernels.simd(), scores.width);
        let (stride, width) = (scores.stride.div_ceil(lanes::<K>()), row_width.div_ceil(lanes::<K>()));
        // In a packed tile a vector holds several keys, and the state repeats for each.
        let together = lanes::<K>().div_ceil(row_width);
        let (end, steps) = (keys * scores.stride, keys.div_ceil(together));
        scores.numbers_mut()[end..][..(steps * together - keys) * row_width].fill(f32::NEG_INFINITY);
        let distances = (0..together.ilog2()).map(|level| row_width << level);

        let scores = scores.vectors_mut::<K>();
        for column in 0..width {
            let earlier = self.peak.vectors_mut::<K>()[column];
            let mut peak = earlier;
            for step in 0..steps {
                peak = simd.max_f32s(scores[step * stride + column], peak);
            }
            for distance in distances.clone() {
                peak = simd.max_f32s(simd.rotate_right_f32s(peak, distance), peak);
            }
            // With nothing visible yet, any finite shift gives weights of zero where -inf would give NaN.
            let blind = simd.equal_f32s(peak, simd.splat_f32s(f32::NEG_INFINITY));
            let shift = simd.select_f32s(blind, simd.splat_f32s(0.0), peak);
            let decay = exp2_each(simd, simd.sub_f32s(earlier, shift));
            let mut added = simd.splat_f32s(0.0);
            for step in 0..steps {
                let score = &mut scores[step * stride + column];
                *score = exp2_each(simd, simd.sub_f32s(*score, shift));
                added = simd.add_f32s(added, *score);
            }
            for distance in distances.clone() {
                added = simd.add_f32s(simd.rotate_right_f32s(added, distance), added);
            }
            let total = &mut self.total.vectors_mut::<K>()[column];
            *total = simd.mul_add_e_f32s(*total, decay, added);
            self.peak.vectors_mut::<K>()[column] = peak;
            self.decay.vectors_mut::<K>()[column] = decay;
        }
    }
}
