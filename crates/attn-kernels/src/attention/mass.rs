//! Results over separate keys, folded into one: segments, splits, sinks and the parts of a merge.
//!
//! A result is the weighted mean of its values, and its mass. Every step is an explicit `fma`, so that no compiler's
//! choice changes a batch-invariant result.

use crate::arch::{self, Arch};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The peak of no keys. Like all that stands for an infinity here, it is finite: WGSL promises nothing else.
pub const LOWEST: f32 = -3.4e38;
/// The total of an infinite score, which no number of keys comes near.
const ENDLESS: f32 = 1e30;
const INFINITY_BITS: u32 = 0x7f80_0000;
const SIZE_BITS: u32 = 0x7fff_ffff;

/// A quarter of `(score - peak) * factor`, which cannot overflow for the factors of the portable target.
#[cube]
pub fn quarter_gap(score: f32, peak: f32, factor: f32) -> f32 {
    fma(score, 0.25f32, peak * -0.25f32) * factor
}

/// `exp2((score - peak) * factor)`, for scores of any size.
#[cube]
pub fn weight(score: f32, peak: f32, factor: f32, #[comptime] arch: Arch) -> f32 {
    let gap = quarter_gap(score, peak, factor);
    arch::exp2(bounded(gap, 64u32, arch) * 4.0f32, arch)
}

/// Keeps an exponent within `limit` on a chip that may lack infinities. This goes by the bits: a driver would make a
/// comparison into a maximum, which loses NaN.
#[cube]
pub fn bounded(exponent: f32, #[comptime] limit: u32, #[comptime] arch: Arch) -> f32 {
    let bits = u32::reinterpret(exponent);
    let limit = comptime![(limit as f32).to_bits()];
    let is_beyond = (bits & SIZE_BITS) - limit <= INFINITY_BITS - limit;
    if arch.is_ieee() {
        exponent
    } else {
        f32::reinterpret(select(is_beyond, bits & !SIZE_BITS | limit, bits))
    }
}

#[cube]
pub fn is_infinite(number: f32) -> bool {
    u32::reinterpret(number) & SIZE_BITS == INFINITY_BITS
}

/// A sum of exponentials, as `total * exp(peak)`. One number could not hold both a huge peak and the total.
#[derive(CubeType)]
pub struct Mass {
    pub peak: f32,
    pub total: f32,
}

#[cube]
impl Mass {
    /// That of one key, or unless `counts` of none.
    pub fn of(score: f32, counts: bool) -> Mass {
        let (is_infinite, is_negative) = (is_infinite(score), u32::reinterpret(score) >> 31 == 1);
        let is_none = !counts || (is_infinite && is_negative);
        let finite = f32::reinterpret(u32::reinterpret(score) - is_infinite as u32);
        let total = select(u32::reinterpret(score) & SIZE_BITS > INFINITY_BITS, score, 1.0f32);
        Mass {
            peak: select(is_none, LOWEST, finite),
            total: select(is_none, 0.0f32, select(is_infinite, ENDLESS, total)),
        }
    }

    /// This goes by the bits, which fast math cannot take for those of NaN.
    pub fn is_none(&self) -> bool {
        u32::reinterpret(self.total) == 0
    }

    fn is_endless(&self) -> bool {
        u32::reinterpret(self.total) == comptime![ENDLESS.to_bits()]
    }

    /// The bits of `factor` times the log-sum-exp, in a base in which a doubling is `per_log2`.
    pub fn lse(&self, per_log2: f32, factor: f32, #[comptime] arch: Arch) -> u32 {
        let finite = u32::reinterpret(fma(arch::log2(self.total, arch), per_log2, self.peak) * factor);
        select(self.is_none(), INFINITY_BITS | 1 << 31, select(self.is_endless(), INFINITY_BITS, finite))
    }
}

/// What makes one mean of two. The smaller share is the exact one, so a mean that many faint results join does not drift.
#[derive(CubeType)]
pub struct Shares {
    kept: f32,
    given_up: f32,
    added: f32,
}

#[cube]
impl Shares {
    pub fn mix(&self, earlier: f32, added: f32) -> f32 {
        fma(self.added, added, fma(-self.given_up, earlier, self.kept * earlier))
    }
}

/// The mass of each of a lane's rows.
#[derive(CubeType)]
pub struct Masses {
    peaks: Array<f32>,
    totals: Array<f32>,
    #[cube(comptime)]
    arch: Arch,
}

#[cube]
impl Masses {
    pub fn new(#[comptime] rows: usize, #[comptime] arch: Arch) -> Masses {
        let mut peaks = Array::<f32>::new(rows);
        #[unroll]
        for row in 0..rows {
            peaks[row] = LOWEST;
        }
        Masses { peaks, totals: Array::<f32>::new(rows), arch }
    }

    pub fn copy(&self) -> Masses {
        let mut copy = Masses::new(self.peaks.len().comptime(), comptime![self.arch]);
        #[unroll]
        for row in 0..self.peaks.len() {
            copy.set(row, &self.get(row));
        }
        copy
    }

    pub fn get(&self, #[comptime] row: usize) -> Mass {
        Mass { peak: self.peaks[row], total: self.totals[row] }
    }

    pub fn set(&mut self, #[comptime] row: usize, mass: &Mass) {
        self.peaks[row] = mass.peak;
        self.totals[row] = mass.total;
    }

    /// Adds keys to a row. `factor` takes their scores to base 2. Adding none, or to none, changes no bit.
    pub fn add(&mut self, #[comptime] row: usize, other: &Mass, factor: f32) -> Shares {
        let (arch, own) = (comptime![self.arch], self.get(row));
        let rises = other.is_endless() | (!other.is_none() & (own.is_none() | (other.peak > own.peak)));
        let (peak, lower) = (select(rises, other.peak, own.peak), select(rises, own.peak, other.peak));
        // Only the peak of no keys can be the lower and yet higher.
        let decay = weight(select(lower > peak, peak, lower), peak, factor, arch);
        let decay = select(other.is_endless(), 0.0f32, decay);
        let faded = select(rises, own.total, other.total);
        let whole = select(rises, other.total, own.total);
        let sum = Mass { peak, total: fma(faded, decay, whole) };
        self.set(row, &sum);

        let faded = faded * decay;
        let other_leads = select(rises, whole > faded, faded > whole);
        let (less, per_total) =
            (whole.min(faded), arch::reciprocal(select(sum.is_none(), 1.0f32, sum.total), arch));
        let share = less * per_total;
        Shares {
            kept: select(other_leads, share, 1.0f32),
            given_up: select(other_leads, 0.0f32, share),
            added: select(other_leads, fma(-less, per_total, 1.0f32), share),
        }
    }
}

/// Eight columns of one row, over the results so far.
#[derive(CubeType)]
pub struct Blend {
    pub masses: Masses,
    pub means: Array<f32>,
}

#[cube]
impl Blend {
    pub fn new(#[comptime] arch: Arch) -> Blend {
        Blend { masses: Masses::new(1usize, arch), means: Array::<f32>::new(8usize) }
    }

    /// Folds in the result whose columns start at `values[first]`.
    pub fn add(&mut self, mass: &Mass, factor: f32, values: &Array<f32>, #[comptime] first: usize) {
        let shares = self.masses.add(0usize, mass, factor);
        #[unroll]
        for i in 0..8usize {
            self.means[i] = shares.mix(self.means[i], values[first + i]);
        }
    }

    /// Folds in every `step`th result from the `first`, in base e. That is quicker than one by one, but the bits then
    /// depend on which come together.
    pub fn add_together(
        &mut self,
        masses: &Sequence<Mass>,
        values: &Array<f32>,
        #[comptime] first: usize,
        #[comptime] step: usize,
    ) {
        let (arch, count) = comptime![(self.masses.arch, masses.len() / step)];
        let mut peak = masses.index(first).peak;
        #[unroll]
        for n in 1..count {
            peak = peak.max(masses.index(first + n * step).peak);
        }
        let mut total = 0.0f32;
        let mut weights = Array::<f32>::new(count);
        #[unroll]
        for n in 0..count {
            let mass = masses.index(first + n * step);
            weights[n] = mass.total * weight(mass.peak, peak, LOG2_E, arch);
            total += weights[n];
        }
        let together = Mass { peak, total };
        let per_total = arch::reciprocal(select(together.is_none(), 1.0f32, total), arch);
        let mut means = Array::<f32>::new(8usize);
        #[unroll]
        for n in 0..count {
            #[unroll]
            for i in 0..8usize {
                means[i] = fma(weights[n] * per_total, values[8 * (first + n * step) + i], means[i]);
            }
        }
        self.add(&together, LOG2_E, &means, 0usize);
    }
}
