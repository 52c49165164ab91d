//! The online softmax, in base 2. It folds key tiles and, with a log-sum-exp as each one's score, splits.

use crate::arch::tile::Smem;
use crate::arch::{self, Arch, Fragment};
use cubecl::prelude::*;

/// Independent chains of comparisons, to hide each one's latency.
const CHAINS: usize = 4;

/// The state of each of a lane's rows.
#[derive(CubeType)]
pub struct Softmax {
    /// The largest exponent so far: minus infinity until a key is visible.
    peak: Array<f32>,
    /// This lane's share of the sum of `exp2(exponent - peak)`.
    total: Array<f32>,
    /// What the latest rise of the peak did to all earlier weights.
    decay: Array<f32>,
    #[cube(comptime)]
    fragment: Fragment,
    #[cube(comptime)]
    arch: Arch,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] fragment: Fragment, #[comptime] arch: Arch) -> Softmax {
        let mut peak = Array::<f32>::new(fragment.rows);
        #[unroll]
        for row in 0..fragment.rows {
            peak[row] = f32::NEG_INFINITY;
        }
        let total = Array::<f32>::new(fragment.rows);
        Softmax { peak, total, decay: Array::<f32>::new(fragment.rows), fragment, arch }
    }

    /// Replaces each score by its weight, `exp2(score * factor - peak)`. `factor` is positive.
    pub fn absorb(&mut self, scores: &mut Array<f32>, factor: f32, smem: &mut Smem) {
        let fragment = comptime![self.fragment];
        let arch = comptime![self.arch];
        let count = scores.len().comptime() / fragment.rows;
        #[unroll]
        for row in 0..fragment.rows {
            let mut highs = Array::<f32>::new(CHAINS);
            #[unroll]
            for n in 0..count {
                let score = scores[fragment.register(row, n)];
                highs[n % CHAINS] = if n < CHAINS { score } else { highs[n % CHAINS].max(score) };
            }
            let mut high = highs[0].max(highs[1]).max(highs[2].max(highs[3]));
            #[unroll]
            for level in 0..fragment.partners.ilog2() {
                high = high.max(self.partner(high, level, smem));
            }

            let peak = self.peak[row].max(high * factor);
            // With nothing visible yet, any finite shift gives weights of zero where -inf would give NaN.
            let shift = select(peak == f32::NEG_INFINITY, 0.0f32, peak);
            self.decay[row] = arch::exp2(self.peak[row] - shift, arch);
            self.peak[row] = peak;
            let mut total = self.total[row] * self.decay[row];
            #[unroll]
            for n in 0..count {
                let weight = arch::exp2(fma(scores[fragment.register(row, n)], factor, -shift), arch);
                scores[fragment.register(row, n)] = weight;
                total += weight;
            }
            self.total[row] = total;
        }
    }

    /// Brings sums of earlier weights to the latest peak.
    pub fn rescale(&self, sums: &mut Array<f32>) {
        scale_rows(sums, &self.decay, comptime![self.fragment]);
    }

    /// Turns the sums into `factor` times the weighted means, and gives each row's log-sum-exp in base 2.
    /// A row that saw no key becomes zeros and minus infinity.
    pub fn normalise(&self, sums: &mut Array<f32>, factor: f32, smem: &mut Smem) -> Array<f32> {
        let fragment = comptime![self.fragment];
        let mut lse = Array::<f32>::new(fragment.rows);
        let mut norms = Array::<f32>::new(fragment.rows);
        #[unroll]
        for row in 0..fragment.rows {
            let mut total = self.total[row];
            #[unroll]
            for level in 0..fragment.partners.ilog2() {
                total += self.partner(total, level, smem);
            }
            let total = select(total == 0.0, 1.0f32, total);
            norms[row] = factor / total;
            lse[row] = self.peak[row] + total.ln() * std::f32::consts::LOG2_E;
        }
        scale_rows(sums, &norms, fragment);
        lse
    }

    fn partner(&self, mine: f32, #[comptime] level: u32, smem: &mut Smem) -> f32 {
        let mask = comptime![self.fragment.partner_stride << level];
        f32::reinterpret(arch::exchange(u32::reinterpret(mine), mask, smem, comptime![self.arch]))
    }
}

#[cube]
fn scale_rows(sums: &mut Array<f32>, factors: &Array<f32>, #[comptime] fragment: Fragment) {
    #[unroll]
    for i in 0..sums.len() {
        sums[i] *= factors[fragment.row_of(i)];
    }
}
