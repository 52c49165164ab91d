//! Results over separate keys, folded into one: segments, splits, sinks and the parts of a merge.
//!
//! A result is the weighted mean of its values, and its [`Stats`]. Every step is an explicit `fma`, so that no compiler's
//! choice changes a batch-invariant result.

use crate::chip::{self, Arch, partner};
use crate::layout::{Fragment, RegisterTile, Smem};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// The maximum of no keys. Like all that stands for an infinity here, it is finite: WGSL promises nothing else.
pub const LOWEST: f32 = -3.4e38;
/// The sum of an infinite score, which no number of keys comes near.
const ENDLESS: f32 = 1e30;
const INFINITY_BITS: u32 = 0x7f80_0000;
const SIZE_BITS: u32 = 0x7fff_ffff;

/// A quarter of `(score - row_max) * factor`, which cannot overflow for the factors of the portable target.
#[cube]
pub fn quarter_gap(score: f32, row_max: f32, factor: f32) -> f32 {
    fma(score, 0.25f32, row_max * -0.25f32) * factor
}

/// `exp2((score - row_max) * factor)`, for scores of any size.
#[cube]
pub fn weight(score: f32, row_max: f32, factor: f32, #[comptime] arch: Arch) -> f32 {
    let gap = quarter_gap(score, row_max, factor);
    chip::exp2(bounded(gap, 64u32, arch) * 4.0f32, arch)
}

/// Keeps an exponent within `limit` on a chip that may lack infinities. This goes by the bits: a driver would make a
/// comparison into a maximum, which loses NaN.
#[cube]
pub fn bounded(exponent: f32, #[comptime] limit: u32, #[comptime] arch: Arch) -> f32 {
    let bits = u32::reinterpret(exponent);
    let limit = comptime![(limit as f32).to_bits()];
    let is_beyond = (bits & SIZE_BITS) - limit <= INFINITY_BITS - limit;
    if arch.is_ieee { exponent } else { f32::reinterpret(select(is_beyond, bits & !SIZE_BITS | limit, bits)) }
}

#[cube]
pub fn is_infinite(number: f32) -> bool {
    u32::reinterpret(number) & SIZE_BITS == INFINITY_BITS
}

/// A sum of exponentials, as `row_sum * exp(row_max)`. One number could not hold both a huge maximum and the sum.
#[derive(CubeType)]
pub struct Stats {
    pub row_max: f32,
    pub row_sum: f32,
}

#[cube]
impl Stats {
    /// That of one key, or unless `counts` of none.
    pub fn of(score: f32, counts: bool) -> Stats {
        let (is_infinite, is_negative) = (is_infinite(score), u32::reinterpret(score) >> 31 == 1);
        let is_none = !counts || (is_infinite && is_negative);
        let finite = f32::reinterpret(u32::reinterpret(score) - is_infinite as u32);
        let row_sum = select(u32::reinterpret(score) & SIZE_BITS > INFINITY_BITS, score, 1.0f32);
        Stats {
            row_max: select(is_none, LOWEST, finite),
            row_sum: select(is_none, 0.0f32, select(is_infinite, ENDLESS, row_sum)),
        }
    }

    /// This goes by the bits, which fast math cannot take for those of NaN.
    pub fn is_none(&self) -> bool {
        u32::reinterpret(self.row_sum) == 0
    }

    fn is_endless(&self) -> bool {
        u32::reinterpret(self.row_sum) == comptime![ENDLESS.to_bits()]
    }

    /// The bits of `factor` times the log-sum-exp, in a base in which a doubling is `per_log2`.
    pub fn lse(&self, per_log2: f32, factor: f32, #[comptime] arch: Arch) -> u32 {
        let finite = u32::reinterpret(fma(chip::log2(self.row_sum, arch), per_log2, self.row_max) * factor);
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

/// Those of each of a lane's rows.
#[derive(CubeType)]
pub struct RowStats {
    maxima: Array<f32>,
    sums: Array<f32>,
    #[cube(comptime)]
    arch: Arch,
}

#[cube]
impl RowStats {
    pub fn new(#[comptime] rows: usize, #[comptime] arch: Arch) -> RowStats {
        let mut maxima = Array::<f32>::new(rows);
        #[unroll]
        for row in 0..rows {
            maxima[row] = LOWEST;
        }
        RowStats { maxima, sums: Array::<f32>::new(rows), arch }
    }

    pub fn copy(&self) -> RowStats {
        let mut copy = RowStats::new(self.maxima.len().comptime(), comptime![self.arch]);
        #[unroll]
        for row in 0..self.maxima.len() {
            copy.set(row, &self.get(row));
        }
        copy
    }

    pub fn get(&self, #[comptime] row: usize) -> Stats {
        Stats { row_max: self.maxima[row], row_sum: self.sums[row] }
    }

    pub fn set(&mut self, #[comptime] row: usize, stats: &Stats) {
        self.maxima[row] = stats.row_max;
        self.sums[row] = stats.row_sum;
    }

    /// Adds keys to a row. `factor` takes their scores to base 2. Adding none, or to none, changes no bit.
    pub fn add(&mut self, #[comptime] row: usize, other: &Stats, factor: f32) -> Shares {
        let (arch, own) = (comptime![self.arch], self.get(row));
        let rises = other.is_endless() | (!other.is_none() & (own.is_none() | (other.row_max > own.row_max)));
        let (row_max, lower) =
            (select(rises, other.row_max, own.row_max), select(rises, own.row_max, other.row_max));
        // Only the maximum of no keys can be the lower and yet higher.
        let decay = weight(select(lower > row_max, row_max, lower), row_max, factor, arch);
        let decay = select(other.is_endless(), 0.0f32, decay);
        let faded = select(rises, own.row_sum, other.row_sum);
        let whole = select(rises, other.row_sum, own.row_sum);
        let both = Stats { row_max, row_sum: fma(faded, decay, whole) };
        self.set(row, &both);

        let faded = faded * decay;
        let other_leads = select(rises, whole > faded, faded > whole);
        let (less, per_sum) =
            (whole.min(faded), chip::reciprocal(select(both.is_none(), 1.0f32, both.row_sum), arch));
        let share = less * per_sum;
        Shares {
            kept: select(other_leads, share, 1.0f32),
            given_up: select(other_leads, 0.0f32, share),
            added: select(other_leads, fma(-less, per_sum, 1.0f32), share),
        }
    }
}

/// Eight columns of one row, over the results so far.
#[derive(CubeType)]
pub struct Blend {
    pub stats: RowStats,
    pub means: RegisterTile,
}

#[cube]
impl Blend {
    pub fn new(#[comptime] arch: Arch) -> Blend {
        Blend { stats: RowStats::new(1usize, arch), means: RegisterTile::zeros(Fragment::SOLO, 8usize) }
    }

    /// Folds in the result whose columns start at `values[first]`.
    pub fn add(&mut self, stats: &Stats, factor: f32, values: &Array<f32>, #[comptime] first: usize) {
        let shares = self.stats.add(0usize, stats, factor);
        #[unroll]
        for i in 0..8usize {
            self.means.data[i] = shares.mix(self.means.data[i], values[first + i]);
        }
    }

    /// Folds in, in base e, the blend of the lane whose number differs in the bits of `mask`.
    pub fn add_lane(&mut self, #[comptime] mask: u32, smem: &mut Smem) {
        let (arch, own) = (comptime![self.stats.arch], self.stats.get(0usize));
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for i in 0..8usize {
            values[i] = partner(self.means.data[i], mask, smem, arch);
        }
        let stats = Stats {
            row_max: partner(own.row_max, mask, smem, arch),
            row_sum: partner(own.row_sum, mask, smem, arch),
        };
        self.add(&stats, LOG2_E, &values, 0usize);
    }

    /// Folds in every `step`th result from the `first`, in base e. That is quicker than one by one, but the bits then
    /// depend on which come together.
    pub fn add_together(
        &mut self,
        parts: &Sequence<Stats>,
        values: &Array<f32>,
        #[comptime] first: usize,
        #[comptime] step: usize,
    ) {
        let (arch, count) = comptime![(self.stats.arch, parts.len() / step)];
        let mut row_max = parts.index(first).row_max;
        #[unroll]
        for n in 1..count {
            row_max = row_max.max(parts.index(first + n * step).row_max);
        }
        let mut row_sum = 0.0f32;
        let mut weights = Array::<f32>::new(count);
        #[unroll]
        for n in 0..count {
            let part = parts.index(first + n * step);
            weights[n] = part.row_sum * weight(part.row_max, row_max, LOG2_E, arch);
            row_sum += weights[n];
        }
        let together = Stats { row_max, row_sum };
        let per_sum = chip::reciprocal(select(together.is_none(), 1.0f32, row_sum), arch);
        let mut means = Array::<f32>::new(8usize);
        #[unroll]
        for n in 0..count {
            #[unroll]
            for i in 0..8usize {
                means[i] = fma(weights[n] * per_sum, values[8 * (first + n * step) + i], means[i]);
            }
        }
        self.add(&together, LOG2_E, &means, 0usize);
    }
}
