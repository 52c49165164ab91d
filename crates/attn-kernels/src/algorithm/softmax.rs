//! The online softmax over the key tiles of one segment.

use super::stats::{LOWEST, RowStats, Stats, bounded, quarter_gap, weight};
use crate::abi::{HIDDEN, Problem};
use crate::chip::{self, Arch, Block, partner};
use crate::layout::{RegisterTile, Smem};
use attn_spec::DType;
use cubecl::prelude::*;

/// Up to here in base 2, a maximum is rounded too little to matter, and one `fma` both scales a score and subtracts it.
const NEAR: f32 = 256.0;
/// Beside such a maximum, a score of this size is news or has no weight. A chip that may lack infinities scales none larger.
const LARGE: u32 = 1024;

/// How many doublings a probability may pass the maximum's before the maximum follows. `acc` is then seldom rescaled.
/// fp8 has little range to spare for that.
fn slack(problem: &Problem) -> f32 {
    if problem.fp8_products { 2.0 } else { 8.0 }
}

/// The base-2 logarithm of the maximum's probability. In f16 and fp8 that is as large as can be, to keep the faintest keys.
/// Otherwise it is so small that a segment's sum of any finite values is finite.
fn lift(problem: &Problem) -> f32 {
    let most = match problem.value_type() {
        DType::F16 => 15.0,
        DType::E4M3 => 8.0,
        _ => -(problem.segment_keys().ilog2() as f32 + 1.0),
    };
    most - slack(problem)
}

/// The state of each of a lane's rows. Scores come with the positive `factor` that takes them to base 2.
#[derive(CubeType)]
pub struct Softmax {
    /// Within the slack of the largest score so far.
    pub row_max: Array<f32>,
    /// This lane's share of the sum of the probabilities.
    pub row_sum: Array<f32>,
    /// What the latest rise of the maximum did to all earlier probabilities.
    pub decay: Array<f32>,
    /// What to add to a score in base 2, once any maximum that is not [`NEAR`] has been taken from it.
    shift: Array<f32>,
    has_far_max: bool,
    /// Whether any of the warp's maxima is far, or would move for a score of zero.
    is_wary: bool,
    #[cube(comptime)]
    pub lift: f32,
    #[cube(comptime)]
    pub slack: f32,
    #[cube(comptime)]
    arch: Arch,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] problem: Problem, #[comptime] rows: usize, #[comptime] arch: Arch) -> Softmax {
        let mut softmax = Softmax {
            row_max: Array::<f32>::new(rows),
            row_sum: Array::<f32>::new(rows),
            decay: Array::<f32>::new(rows),
            shift: Array::<f32>::new(rows),
            has_far_max: true,
            is_wary: true,
            lift: comptime![lift(&problem)],
            slack: comptime![slack(&problem)],
            arch,
        };
        softmax.reset();
        softmax
    }

    pub fn reset(&mut self) {
        #[unroll]
        for row in 0..self.row_max.len() {
            self.row_max[row] = LOWEST;
            self.row_sum[row] = 0.0;
            self.decay[row] = 1.0;
            self.shift[row] = 0.0;
        }
        self.has_far_max = true;
        self.is_wary = true;
    }

    pub fn move_max(&mut self, #[comptime] row: usize, row_max: f32, factor: f32) {
        self.decay[row] = weight(self.row_max[row], row_max, factor, self.arch);
        self.row_max[row] = row_max;
        self.row_sum[row] = fma(self.row_sum[row], self.decay[row], 0.0f32);
    }

    /// Replaces each score of a lane's first `rows` by its unnormalised probability. The others get zeros, on which
    /// tensor cores draw little power.
    pub fn absorb(
        &mut self,
        scores: &mut RegisterTile,
        factor: f32,
        #[comptime] rows: usize,
        smem: &mut Smem,
    ) {
        let arch = comptime![self.arch];
        if rows > 0 {
            #[unroll]
            for row in 0..rows {
                self.decay[row] = 1.0;
            }
            if self.may_have_news(scores, factor, rows) {
                self.follow_maxima(scores, factor, rows, smem);
            }
        }
        #[unroll]
        for row in 0..self.row_max.len() {
            let mut added = 0.0f32;
            #[unroll]
            for n in 0..scores.per_row {
                let prob = if row >= rows {
                    0.0f32.runtime()
                } else {
                    chip::exp2(fma(scores.get(row, n), factor, self.shift[row]), arch)
                };
                scores.set(row, n, prob);
                added = if n == 0 { scores.get(row, n) } else { added + scores.get(row, n) };
            }
            if row < rows {
                self.row_sum[row] += added;
            }
        }
    }

    /// This errs towards news, so that no maximum's move depends on the rows beside it.
    fn is_news(&self, #[comptime] row: usize, score: f32, factor: f32) -> bool {
        fma(bounded(score, LARGE, self.arch), factor, self.shift[row])
            > comptime![self.slack + self.lift - 0.01]
    }

    /// A quick look, where integers are compared in half the instructions. Scores above zero are in the order of their bits.
    fn may_have_news(&self, scores: &RegisterTile, factor: f32, #[comptime] rows: usize) -> bool {
        let mut may = true;
        if comptime![self.arch.compares_three_integers] {
            if !self.is_wary {
                let mut has_news = false;
                #[unroll]
                for row in 0..rows {
                    has_news |= self.is_news(row, highest_above_zero(scores, row), factor);
                }
                may = chip::may_hold_in_warp(has_news, self.arch);
            }
        }
        may
    }

    /// Moves the maxima that a score has passed by more than the slack.
    fn follow_maxima(
        &mut self,
        scores: &mut RegisterTile,
        factor: f32,
        #[comptime] rows: usize,
        smem: &mut Smem,
    ) {
        let (arch, fragment) = comptime![(self.arch, scores.fragment)];
        let mut highs = Array::<f32>::new(rows);
        let mut has_news = self.has_far_max;
        #[unroll]
        for row in 0..rows {
            highs[row] = highest(scores, row, arch.comparison_chains);
            has_news |= self.is_news(row, highs[row], factor);
        }
        if !arch.is_ieee {
            has_news |= has_large(scores, rows);
        }
        // Partners compare only when some lane has news, which after the first tile is seldom.
        if chip::may_hold_in_warp(has_news, arch) {
            #[unroll]
            for row in 0..rows {
                let (own, old) = (highs[row], self.row_max[row]);
                let high = chip::highest_of_partners(own, fragment, smem, arch);
                self.move_max(
                    row,
                    select(quarter_gap(high, old, factor) > comptime![self.slack / 4.0], high, old),
                    factor,
                );
            }
            self.update_shifts(scores, factor, rows);
            if arch.compares_three_integers {
                let mut is_wary = self.has_far_max;
                #[unroll]
                for row in 0..rows {
                    is_wary |= self.is_news(row, 0.0f32, factor);
                }
                self.is_wary = chip::may_hold_in_warp(is_wary, arch);
            }
        }
    }

    /// A maximum that is not near is taken from the scores before they are scaled, which is exact where it matters.
    fn update_shifts(&mut self, scores: &mut RegisterTile, factor: f32, #[comptime] rows: usize) {
        let (lift, fragment) = comptime![(self.lift, scores.fragment)];
        let mut origins = Array::<f32>::new(rows);
        self.has_far_max = false;
        #[unroll]
        for row in 0..rows {
            let shift = fma(-bounded(self.row_max[row], LARGE, self.arch), factor, lift);
            let is_near = shift.abs() < NEAR;
            self.shift[row] = select(is_near, shift, lift);
            origins[row] = select(is_near, 0.0f32, self.row_max[row]);
            self.has_far_max |= !is_near;
        }
        if comptime![!self.arch.is_ieee] {
            if self.has_far_max | has_large(scores, rows) {
                #[unroll]
                for at in 0..scores.data.len() {
                    if fragment.row_of(at) < rows {
                        let gap = quarter_gap(scores.data[at], origins[fragment.row_of(at)], 1.0f32);
                        scores.data[at] = bounded(gap, LARGE / 4, self.arch) * 4.0f32;
                    }
                }
            }
        } else if self.has_far_max {
            #[unroll]
            for at in 0..scores.data.len() {
                if fragment.row_of(at) < rows {
                    scores.data[at] -= origins[fragment.row_of(at)];
                }
            }
        }
    }

    /// Brings `acc` to the latest maxima.
    pub fn rescale(&self, acc: &mut RegisterTile, smem: &mut Smem, #[comptime] block: Block) {
        let mut moved = false;
        #[unroll]
        for row in 0..self.decay.len() {
            moved = moved || self.decay[row] != 1.0;
        }
        if block.arch.has_scalar_registers || block.arch.matrices.is_some() {
            moved = chip::may_hold_in_warp(moved, self.arch);
        }
        if moved {
            chip::scale_sums(acc, &self.decay, smem, block);
        }
    }

    /// Turns `acc` into the weighted means of values that were `stored` in a type. `scale` takes a maximum to a true
    /// score. Rows that saw no key become zeros, and all become NaN if `spoilt` is 1.
    pub fn normalise(
        &self,
        acc: &mut RegisterTile,
        scale: f32,
        spoilt: u32,
        smem: &mut Smem,
        #[comptime] stored: DType,
    ) -> RowStats {
        let fragment = comptime![acc.fragment];
        let mut stats = RowStats::new(fragment.rows, self.arch);
        let mut norms = Array::<f32>::new(fragment.rows);
        let mut divisors = Array::<f32>::new(fragment.rows);
        #[unroll]
        for row in 0..fragment.rows {
            let mut sum = self.row_sum[row] + f32::reinterpret(spoilt * 0x7fc0_0000);
            #[unroll]
            for level in 0..fragment.partners.ilog2() {
                sum += partner(sum, fragment.partner_stride << level, smem, self.arch);
            }
            let is_none = u32::reinterpret(sum) == 0;
            divisors[row] = select(is_none, 1.0f32, sum);
            norms[row] = chip::reciprocal(divisors[row], self.arch);
            let row_max = select(is_none, LOWEST, self.row_max[row] * scale);
            stats.set(row, &Stats { row_max, row_sum: sum * comptime![(-self.lift).exp2()] });
        }
        if stored.bytes() > 1 {
            limit_means(acc, &divisors, stored);
        }
        acc.scale_rows(&norms);
        stats
    }
}

/// The greatest of a lane's scores in one row.
#[cube]
fn highest(scores: &RegisterTile, #[comptime] row: usize, #[comptime] chains: usize) -> f32 {
    let mut highs = Array::<f32>::new(chains);
    #[unroll]
    for n in 0..scores.per_row {
        let score = scores.get(row, n);
        // A lone chain starts from a constant, so that its numbers go by twos.
        let first = if chains == 1 { score.max(HIDDEN) } else { score };
        highs[n % chains] = if n < chains { first } else { highs[n % chains].max(score) };
    }
    let mut high = highs[0];
    #[unroll]
    for chain in 1..comptime![chains.min(scores.per_row)] {
        high = high.max(highs[chain]);
    }
    high
}

/// Whether any score of a lane's first `rows` is [`LARGE`], as a hidden key's is.
#[cube]
fn has_large(scores: &RegisterTile, #[comptime] rows: usize) -> bool {
    let mut sizes = Array::<f32>::new(4usize);
    #[unroll]
    for at in 0..scores.data.len() {
        if comptime![scores.fragment.row_of(at) < rows] {
            sizes[at % 4] = sizes[at % 4].max(scores.data[at].abs());
        }
    }
    u32::reinterpret(sizes[0].max(sizes[1]).max(sizes[2].max(sizes[3]))) > comptime![(LARGE as f32).to_bits()]
}

/// The greatest of a lane's scores in one row, or zero if that is greater.
#[cube]
fn highest_above_zero(scores: &RegisterTile, #[comptime] row: usize) -> f32 {
    let mut highs = Array::<f32>::new(2usize);
    #[unroll]
    for n in 0..comptime![scores.per_row / 2] {
        highs[n % 2] = chip::max_by_bits(highs[n % 2], scores.get(row, 2 * n), scores.get(row, 2 * n + 1));
    }
    highs[0].max(highs[1])
}

/// Rounded probabilities can take a mean past its values, and so past the largest number of their type. An infinite
/// value, which the contract forbids, gives NaN.
#[cube]
fn limit_means(acc: &mut RegisterTile, divisors: &Array<f32>, #[comptime] stored: DType) {
    // In f32, folds need room for their own roundings.
    let largest = comptime![stored.largest().min(f32::MAX * (1.0 - 0.5f32.powi(18)))];
    let fragment = comptime![acc.fragment];
    let mut sizes = Array::<f32>::new(fragment.rows);
    #[unroll]
    for i in 0..acc.data.len() {
        sizes[fragment.row_of(i)] += acc.data[i].abs();
    }
    let mut may_pass = false;
    #[unroll]
    for row in 0..fragment.rows {
        may_pass |= sizes[row] > divisors[row] * largest;
    }
    if may_pass {
        #[unroll]
        for row in 0..fragment.rows {
            let most = divisors[row] * largest;
            let least = -most;
            #[unroll]
            for n in 0..acc.per_row {
                let sum = acc.get(row, n);
                acc.set(row, n, fma(sum, 0.0f32, sum.min(most).max(least)));
            }
        }
    }
}
