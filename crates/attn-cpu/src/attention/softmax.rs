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
        let (simd, stride, width) =
            (kernels.simd(), scores.stride / lanes::<K>(), scores.width / lanes::<K>());
        let scores = scores.vectors_mut::<K>();
        for column in 0..width {
            let earlier = self.peak.vectors_mut::<K>()[column];
            let mut peak = earlier;
            for key in 0..keys {
                peak = simd.max_f32s(scores[key * stride + column], peak);
            }
            // With nothing visible yet, any finite shift gives weights of zero where -inf would give NaN.
            let blind = simd.equal_f32s(peak, simd.splat_f32s(f32::NEG_INFINITY));
            let shift = simd.select_f32s(blind, simd.splat_f32s(0.0), peak);
            let decay = exp2_each(simd, simd.sub_f32s(earlier, shift));
            let mut total = simd.mul_f32s(self.total.vectors_mut::<K>()[column], decay);
            for key in 0..keys {
                let score = &mut scores[key * stride + column];
                *score = exp2_each(simd, simd.sub_f32s(*score, shift));
                total = simd.add_f32s(total, *score);
            }
            self.peak.vectors_mut::<K>()[column] = peak;
            self.total.vectors_mut::<K>()[column] = total;
            self.decay.vectors_mut::<K>()[column] = decay;
        }
    }
}
