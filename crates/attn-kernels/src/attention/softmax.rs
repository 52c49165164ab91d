//! The online softmax, in base 2. It folds key tiles and, with a log-sum-exp as each one's score, splits.

use crate::arch::tile::Smem;
use crate::arch::{self, Arch, Fragment};
use cubecl::prelude::*;

/// Independent chains of comparisons, to hide each one's latency.
const CHAINS: usize = 4;
/// How far an exponent may pass the peak before the peak follows. Sums are then seldom rescaled, and weights
/// of up to 256 are as exact as any.
const SLACK: f32 = 8.0;

/// The state of each of a lane's rows.
#[derive(CubeType)]
pub struct Softmax {
    /// Within [`SLACK`] of the largest exponent so far: minus infinity until a key is visible.
    pub peak: Array<f32>,
    /// This lane's share of the sum of `exp2(exponent - peak)`.
    pub total: Array<f32>,
    /// What the latest rise of the peak did to all earlier weights.
    pub decay: Array<f32>,
    #[cube(comptime)]
    fragment: Fragment,
    #[cube(comptime)]
    arch: Arch,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] fragment: Fragment, #[comptime] arch: Arch) -> Softmax {
        let mut softmax = Softmax {
            peak: Array::<f32>::new(fragment.rows),
            total: Array::<f32>::new(fragment.rows),
            decay: Array::<f32>::new(fragment.rows),
            fragment,
            arch,
        };
        softmax.reset();
        softmax
    }

    pub fn reset(&mut self) {
        #[unroll]
        for row in 0..self.peak.len() {
            self.peak[row] = arch::minus_infinity(comptime![self.arch]);
            self.total[row] = 0.0;
            self.decay[row] = 1.0;
        }
    }

    /// What to subtract from exponents. With nothing visible yet, any finite number gives weights of zero where
    /// minus infinity would give NaN.
    fn shift(&self, peak: f32) -> f32 {
        select(peak == arch::minus_infinity(comptime![self.arch]), 0.0f32, peak)
    }

    pub fn move_peak(&mut self, #[comptime] row: usize, peak: f32) {
        self.decay[row] = arch::exp2(self.peak[row] - self.shift(peak), comptime![self.arch]);
        self.peak[row] = peak;
    }

    /// Replaces each score by its weight, `exp2(score * factor - peak)`. `factor` is positive.
    pub fn absorb(&mut self, scores: &mut Array<f32>, factor: f32, smem: &mut Smem) {
        self.absorb_rows(scores, factor, comptime![self.fragment.rows], smem);
    }

    /// The same for a lane's first `rows`. The others get weights of zero, on which tensor cores draw little power.
    pub fn absorb_rows(
        &mut self,
        scores: &mut Array<f32>,
        factor: f32,
        #[comptime] rows: usize,
        smem: &mut Smem,
    ) {
        let fragment = comptime![self.fragment];
        let arch = comptime![self.arch];
        if rows > 0 {
            self.follow_peaks(&*scores, factor, rows, smem);
        }
        #[unroll]
        for row in 0..fragment.rows {
            let (shift, mut added) = (self.shift(self.peak[row]), 0.0f32);
            #[unroll]
            for n in 0..scores.len().comptime() / fragment.rows {
                let at = fragment.register(row, n);
                scores[at] = if row < rows {
                    arch::exp2(fma(scores[at], factor, -shift), arch)
                } else {
                    0.0f32.runtime()
                };
                added = if n == 0 { scores[at] } else { added + scores[at] };
            }
            if row < rows {
                self.total[row] = fma(self.total[row], self.decay[row], added);
            }
        }
    }

    /// Moves the peaks that an exponent has passed by more than the slack.
    fn follow_peaks(&mut self, scores: &Array<f32>, factor: f32, #[comptime] rows: usize, smem: &mut Smem) {
        let fragment = comptime![self.fragment];
        let mut highs = Array::<f32>::new(rows);
        let mut risen = false;
        #[unroll]
        for row in 0..rows {
            highs[row] = highest(scores, row, fragment) * factor;
            risen |= highs[row] > self.peak[row] + SLACK;
            self.decay[row] = 1.0;
        }
        // Partners compare only when some lane has news, which after the first tile is seldom.
        let must_compare = if fragment.partners > 1 {
            arch::may_hold_in_warp(risen, comptime![self.arch])
        } else {
            true.runtime()
        };
        if must_compare {
            #[unroll]
            for row in 0..rows {
                let mut high = highs[row];
                #[unroll]
                for level in 0..fragment.partners.ilog2() {
                    high = high.max(self.partner(high, level, smem));
                }
                self.move_peak(row, select(high > self.peak[row] + SLACK, high, self.peak[row]));
            }
        }
    }

    /// Brings sums of earlier weights to the latest peak.
    pub fn rescale(&self, sums: &mut Array<f32>) {
        let mut moved = false;
        #[unroll]
        for row in 0..self.decay.len() {
            moved = moved || self.decay[row] != 1.0;
        }
        if moved {
            scale_rows(sums, &self.decay, comptime![self.fragment]);
        }
    }

    /// Turns the sums into `factor` times the weighted means, and gives each row's log-sum-exp in base 2.
    /// A row that saw no key becomes zeros and minus infinity.
    pub fn normalise(&self, sums: &mut Array<f32>, factor: f32, smem: &mut Smem) -> Array<f32> {
        let (norms, lse) = self.norms(factor, smem);
        scale_rows(sums, &norms, comptime![self.fragment]);
        lse
    }

    /// For each row, `factor` over its total, and its log-sum-exp.
    pub fn norms(&self, factor: f32, smem: &mut Smem) -> (Array<f32>, Array<f32>) {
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
            norms[row] = factor * arch::reciprocal(total, comptime![self.arch]);
            lse[row] = arch::add_log2(self.peak[row], total, comptime![self.arch]);
        }
        (norms, lse)
    }

    fn partner(&self, mine: f32, #[comptime] level: u32, smem: &mut Smem) -> f32 {
        let mask = comptime![self.fragment.partner_stride << level];
        f32::reinterpret(arch::exchange(u32::reinterpret(mine), mask, smem, comptime![self.arch]))
    }
}

/// The greatest of a lane's scores in one row.
#[cube]
fn highest(scores: &Array<f32>, #[comptime] row: usize, #[comptime] fragment: Fragment) -> f32 {
    let count = scores.len().comptime() / fragment.rows;
    let mut highs = Array::<f32>::new(CHAINS);
    #[unroll]
    for n in 0..count {
        let score = scores[fragment.register(row, n)];
        highs[n % CHAINS] = if n < CHAINS { score } else { highs[n % CHAINS].max(score) };
    }
    let mut high = highs[0];
    #[unroll]
    for chain in 1..CHAINS.min(count) {
        high = high.max(highs[chain]);
    }
    high
}

#[cube]
pub fn scale_rows(sums: &mut Array<f32>, factors: &Array<f32>, #[comptime] fragment: Fragment) {
    #[unroll]
    for i in 0..sums.len() {
        sums[i] *= factors[fragment.row_of(i)];
    }
}

/// Attention over partial results, for eight columns of one row: each one's log-sum-exp is its score, and
/// its output its value.
#[derive(CubeType)]
pub struct Blend {
    softmax: Softmax,
    pub sums: Array<f32>,
}

#[cube]
impl Blend {
    pub fn new(#[comptime] arch: Arch) -> Blend {
        Blend { softmax: Softmax::new(Fragment::SOLO, arch), sums: Array::<f32>::new(8usize) }
    }

    /// Folds in the result whose columns start at `values[first]`.
    pub fn add(&mut self, lse: f32, values: &Array<f32>, #[comptime] first: usize, smem: &mut Smem) {
        let mut weight = Array::<f32>::new(1usize);
        weight[0] = lse;
        self.softmax.absorb(&mut weight, 1.0f32, smem);
        #[unroll]
        for i in 0..8usize {
            self.sums[i] = fma(weight[0], values[first + i], self.sums[i] * self.softmax.decay[0]);
        }
    }

    /// Makes the sums the result, and gives its log-sum-exp.
    pub fn finish(&mut self, smem: &mut Smem) -> Array<f32> {
        self.softmax.normalise(&mut self.sums, 1.0f32, smem)
    }
}
