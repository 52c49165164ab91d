//! The online softmax over the key tiles of one segment.

use super::mass::{LOWEST, Mass, Masses, quarter_gap, weight};
use crate::arch::tile::Smem;
use crate::arch::{self, Fragment};
use crate::blueprint::Blueprint;
use attn_spec::DType;
use cubecl::prelude::*;

/// The score of a key that a row does not see. It is far enough below any peak to have no weight.
pub const HIDDEN: f32 = -3.402e38;
/// Independent chains of comparisons, to hide each one's latency.
const CHAINS: usize = 4;
/// How many doublings a weight may pass the peak's before the peak follows. Sums are then seldom rescaled.
const SLACK: f32 = 8.0;
/// Up to here in base 2, a peak is rounded too little to matter, and one `fma` both scales a score and subtracts it.
const NEAR: f32 = 256.0;

/// The base-2 logarithm of the peak's weight. In f16 that is as large as can be, to keep the faintest keys. Otherwise it
/// is so small that a segment's sum of any finite values is finite.
fn lift(bp: Blueprint) -> f32 {
    if bp.values().dtype == DType::F16 {
        15.0 - SLACK
    } else {
        -(bp.segment_keys().ilog2() as f32 + SLACK + 1.0)
    }
}

/// The state of each of a lane's rows. Scores come with the positive `factor` that takes them to base 2.
#[derive(CubeType)]
pub struct Softmax {
    /// Within [`SLACK`] of the largest score so far.
    pub peak: Array<f32>,
    /// This lane's share of the sum of the weights.
    pub total: Array<f32>,
    /// What the latest rise of the peak did to all earlier weights.
    decay: Array<f32>,
    /// What to add to a score in base 2, once any peak that is not [`NEAR`] has been taken from it.
    shift: Array<f32>,
    has_far_peak: bool,
    #[cube(comptime)]
    bp: Blueprint,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] bp: Blueprint) -> Softmax {
        let rows = bp.fragment().rows;
        let mut softmax = Softmax {
            peak: Array::<f32>::new(rows),
            total: Array::<f32>::new(rows),
            decay: Array::<f32>::new(rows),
            shift: Array::<f32>::new(rows),
            has_far_peak: true,
            bp,
        };
        softmax.reset();
        softmax
    }

    pub fn reset(&mut self) {
        #[unroll]
        for row in 0..self.peak.len() {
            self.peak[row] = LOWEST;
            self.total[row] = 0.0;
            self.decay[row] = 1.0;
            self.shift[row] = 0.0;
        }
        self.has_far_peak = true;
    }

    pub fn move_peak(&mut self, #[comptime] row: usize, peak: f32, factor: f32) {
        self.decay[row] = weight(self.peak[row], peak, factor, comptime![self.bp.arch]);
        self.peak[row] = peak;
        self.total[row] = fma(self.total[row], self.decay[row], 0.0f32);
    }

    /// Replaces each score of a lane's first `rows` by its weight. The others get weights of zero, on which tensor
    /// cores draw little power.
    pub fn absorb(&mut self, scores: &mut Array<f32>, factor: f32, #[comptime] rows: usize, smem: &mut Smem) {
        let bp = comptime![self.bp];
        let fragment = bp.fragment();
        if rows > 0 {
            self.follow_peaks(scores, factor, rows, smem);
        }
        #[unroll]
        for row in 0..fragment.rows {
            let mut added = 0.0f32;
            #[unroll]
            for n in 0..scores.len().comptime() / fragment.rows {
                let at = fragment.register(row, n);
                scores[at] = if row >= rows {
                    0.0f32.runtime()
                } else if bp.arch.is_ieee() {
                    arch::exp2(fma(scores[at], factor, self.shift[row]), bp.arch)
                } else {
                    fma(
                        weight(scores[at], self.peak[row], factor, bp.arch),
                        comptime![lift(bp).exp2()],
                        0.0f32,
                    )
                };
                added = if n == 0 { scores[at] } else { added + scores[at] };
            }
            if row < rows {
                self.total[row] += added;
            }
        }
    }

    /// Moves the peaks that a score has passed by more than the slack.
    fn follow_peaks(
        &mut self,
        scores: &mut Array<f32>,
        factor: f32,
        #[comptime] rows: usize,
        smem: &mut Smem,
    ) {
        let bp = comptime![self.bp];
        let mut highs = Array::<f32>::new(rows);
        let mut has_news = self.has_far_peak;
        #[unroll]
        for row in 0..rows {
            highs[row] = highest(&*scores, row, bp.fragment());
            // This errs towards news, so that no peak's move depends on the rows beside it.
            has_news |= fma(highs[row], factor, self.shift[row]) > comptime![SLACK + lift(bp) - 0.01];
            self.decay[row] = 1.0;
        }
        // Partners compare only when some lane has news, which after the first tile is seldom.
        if arch::may_hold_in_warp(has_news, bp.arch) {
            #[unroll]
            for row in 0..rows {
                let (mut high, peak) = (highs[row], self.peak[row]);
                #[unroll]
                for level in 0..bp.fragment().partners.ilog2() {
                    high = high.max(self.partner(high, level, smem));
                }
                self.move_peak(
                    row,
                    select(quarter_gap(high, peak, factor) > SLACK / 4.0, high, peak),
                    factor,
                );
            }
            if bp.arch.is_ieee() {
                self.update_shifts(scores, factor, rows);
            }
        }
    }

    /// A peak that is not near is taken from the scores before they are scaled, which is exact where it matters.
    fn update_shifts(&mut self, scores: &mut Array<f32>, factor: f32, #[comptime] rows: usize) {
        let bp = comptime![self.bp];
        let mut origins = Array::<f32>::new(rows);
        self.has_far_peak = false;
        #[unroll]
        for row in 0..rows {
            let shift = fma(-self.peak[row], factor, comptime![lift(bp)]);
            let is_near = shift.abs() < NEAR;
            self.shift[row] = select(is_near, shift, comptime![lift(bp)]);
            origins[row] = select(is_near, 0.0f32, self.peak[row]);
            self.has_far_peak |= !is_near;
        }
        if self.has_far_peak {
            #[unroll]
            for at in 0..scores.len() {
                if bp.fragment().row_of(at) < rows {
                    scores[at] -= origins[bp.fragment().row_of(at)];
                }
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
            scale_rows(sums, &self.decay, comptime![self.bp.fragment()]);
        }
    }

    /// Turns the sums into the weighted means, and gives each row's mass. `scale` takes a peak to a true score. Rows that
    /// saw no key become zeros, and all become NaN if `spoilt` is 1.
    pub fn normalise(&self, sums: &mut Array<f32>, scale: f32, spoilt: u32, smem: &mut Smem) -> Masses {
        let bp = comptime![self.bp];
        let mut masses = Masses::new(bp.fragment().rows, bp.arch);
        let mut norms = Array::<f32>::new(bp.fragment().rows);
        let mut totals = Array::<f32>::new(bp.fragment().rows);
        #[unroll]
        for row in 0..bp.fragment().rows {
            let mut total = self.total[row] + f32::reinterpret(spoilt * 0x7fc0_0000);
            #[unroll]
            for level in 0..bp.fragment().partners.ilog2() {
                total += self.partner(total, level, smem);
            }
            let is_none = u32::reinterpret(total) == 0;
            totals[row] = select(is_none, 1.0f32, total);
            norms[row] = arch::reciprocal(totals[row], bp.arch);
            let peak = select(is_none, LOWEST, self.peak[row] * scale);
            masses.set(row, &Mass { peak, total: total * comptime![(-lift(bp)).exp2()] });
        }
        if bp.cache.dtype.bytes() > 1 {
            limit_means(sums, &totals, bp);
        }
        scale_rows(sums, &norms, bp.fragment());
        masses
    }

    fn partner(&self, mine: f32, #[comptime] level: u32, smem: &mut Smem) -> f32 {
        let mask = comptime![self.bp.fragment().partner_stride << level];
        f32::reinterpret(arch::exchange(u32::reinterpret(mine), mask, smem, comptime![self.bp.arch]))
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

/// Rounded weights can take a mean past its values, and so past the largest number of their type. An infinite value,
/// which the contract forbids, gives NaN.
#[cube]
fn limit_means(sums: &mut Array<f32>, totals: &Array<f32>, #[comptime] bp: Blueprint) {
    // In f32, folds need room for their own roundings.
    let largest = comptime![bp.cache.dtype.largest().min(f32::MAX * (1.0 - 0.5f32.powi(18)))];
    let mut sizes = Array::<f32>::new(totals.len().comptime());
    #[unroll]
    for i in 0..sums.len() {
        sizes[bp.fragment().row_of(i)] += sums[i].abs();
    }
    let mut may_pass = false;
    #[unroll]
    for row in 0..totals.len() {
        may_pass |= sizes[row] > totals[row] * largest;
    }
    if may_pass {
        #[unroll]
        for i in 0..sums.len() {
            let limit = totals[bp.fragment().row_of(i)] * largest;
            let at_most = select(sums[i] > limit, limit, sums[i]);
            sums[i] = fma(sums[i], 0.0f32, select(at_most < -limit, -limit, at_most));
        }
    }
}

#[cube]
fn scale_rows(sums: &mut Array<f32>, factors: &Array<f32>, #[comptime] fragment: Fragment) {
    #[unroll]
    for i in 0..sums.len() {
        sums[i] *= factors[fragment.row_of(i)];
    }
}
