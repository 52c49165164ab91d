//! Results over separate keys, folded into one. This is in f64, so that no number of parts wears it down.

use attn_spec::LseBase;
use std::f64::consts::LN_2;

/// A sum of exponentials, as `total * exp(peak)`. One number could not hold both a huge peak and the total.
#[derive(Clone, Copy)]
pub struct Mass {
    pub peak: f64,
    pub total: f64,
}

impl Mass {
    pub const NONE: Self = Self { peak: f64::MIN, total: 0.0 };

    /// That of one key. An infinite score outweighs all others.
    pub fn of(score: f64) -> Self {
        if score == f64::NEG_INFINITY {
            Self::NONE
        } else {
            Self { peak: score.clamp(f64::MIN, 1e300), total: 1.0 }
        }
    }

    pub fn lse(self, base: LseBase) -> f32 {
        ((self.peak + self.total.ln()) / nats(base)) as f32
    }

    /// Adds another's keys, and makes `means` the weighted means over both.
    #[inline(always)]
    pub fn fold(&mut self, means: &mut [f64], other: Self, other_means: impl IntoIterator<Item = f32>) {
        if other.total == 0.0 {
            return;
        }
        let peak = self.peak.max(other.peak);
        let [own, theirs] = [*self, other].map(|mass| mass.total * (mass.peak - peak).exp());
        *self = Self { peak, total: own + theirs };
        let (own, theirs) = (own / self.total, theirs / self.total);
        means
            .iter_mut()
            .zip(other_means)
            .for_each(|(mean, other)| *mean = *mean * own + f64::from(other) * theirs);
    }
}

/// What one unit of a log-sum-exp is in base e.
pub fn nats(base: LseBase) -> f64 {
    if base == LseBase::Two { LN_2 } else { 1.0 }
}
