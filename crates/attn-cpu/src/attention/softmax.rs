//! The online softmax, with vectors across the queries.

use super::matrix::Matrix;
use crate::isa::{Kernels, lanes};
use pulp::Simd;
use std::f32::consts::LOG2_E;

/// The most keys that one softmax takes. Sums in f32 would lose the faint ones among many more.
pub const SEGMENT_KEYS: usize = 8192;
/// Weights are scaled by 2 to this power, so that a segment's sum of any finite values is finite.
pub const WEIGHT_SHIFT: i32 = -1 - SEGMENT_KEYS.ilog2() as i32;

/// The state of each query, in a matrix of one row.
pub struct Softmax {
    /// The largest score so far, which is finite even while no key is visible.
    pub peak: Matrix,
    /// The sum of the weights.
    pub total: Matrix,
    /// What the latest tile did to all earlier weights.
    pub decay: Matrix,
}

impl Softmax {
    pub fn new<K: Kernels>(queries: usize) -> Self {
        let [mut peak, total, decay] = [(); 3].map(|()| Matrix::new::<K>(1, queries));
        peak.row_mut(0).fill(f32::MIN);
        Self { peak, total, decay }
    }

    /// Replaces the scores of the first `keys` by their weights.
    #[inline(always)]
    pub fn absorb<K: Kernels>(&mut self, kernels: K, scores: &mut Matrix, keys: usize) {
        let (simd, row_width) = (kernels.simd(), scores.width);
        let (stride, width) = (scores.stride.div_ceil(lanes::<K>()), row_width.div_ceil(lanes::<K>()));
        // In a packed tile a vector holds several keys, and the state repeats for each.
        let together = lanes::<K>().div_ceil(row_width);
        let (end, steps) = (keys * scores.stride, keys.div_ceil(together));
        scores.numbers_mut()[end..][..(steps * together - keys) * row_width].fill(f32::NEG_INFINITY);
        let distances = (0..together.ilog2()).map(|level| row_width << level);

        let (scores, log2_e) = (scores.vectors_mut::<K>(), simd.splat_f32s(LOG2_E));
        for column in 0..width {
            let earlier = self.peak.vectors_mut::<K>()[column];
            // Two chains of comparisons hide the latency of one.
            let [mut peak, mut other] = [earlier; 2];
            for step in 0..steps.div_ceil(2) {
                peak = simd.max_f32s(scores[step * stride + column], peak);
                other = simd.max_f32s(scores[(steps - 1 - step) * stride + column], other);
            }
            peak = simd.max_f32s(peak, other);
            for distance in distances.clone() {
                peak = simd.max_f32s(simd.rotate_right_f32s(peak, distance), peak);
            }
            let decay = kernels.exp2::<0>(simd.mul_f32s(simd.sub_f32s(earlier, peak), log2_e));
            let mut added = simd.splat_f32s(0.0);
            for step in 0..steps {
                let score = &mut scores[step * stride + column];
                *score = kernels.exp2::<WEIGHT_SHIFT>(simd.mul_f32s(simd.sub_f32s(*score, peak), log2_e));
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
