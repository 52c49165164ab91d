//! The softmax of one row, and how far the contract's roundings can move it.

use attn_spec::{DType, LseBase};
use std::f64::consts::LN_2;

/// The most by which rounding to `dtype` changes a normal number, relative to it.
pub fn rounding(dtype: DType) -> f64 {
    0.5f64.powi(match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::E4M3 => 4,
        _ => 24,
    })
}

/// The exact result for one query token and head.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// The weighted values.
    pub out: Vec<f64>,
    /// The log-sum-exp of the scores, in the config's base.
    pub lse: f64,
    /// How far each of `out` may be off by the contract, before it is rounded to the output's type.
    pub out_slack: Vec<f64>,
    /// The same for `lse`.
    pub lse_slack: f64,
}

/// An exact score, and how far computing it in f32 may move it. Minus infinity is no key at all.
#[derive(Clone, Copy)]
pub(crate) struct Score {
    pub exact: f64,
    pub slack: f64,
}

impl From<f64> for Score {
    fn from(exact: f64) -> Self {
        Self { exact, slack: 0.0 }
    }
}

/// The logarithm of a sum of exponentials, in two parts: one f64 could not hold both.
struct LogSum {
    peak: f64,
    rest: f64,
}

impl LogSum {
    fn of(scores: impl Iterator<Item = f64> + Clone) -> Self {
        let peak = scores.clone().fold(f64::MIN, f64::max);
        Self { peak, rest: scores.map(|score| (score - peak).exp()).sum::<f64>().ln() }
    }

    fn share(&self, score: f64) -> f64 {
        (score - self.peak - self.rest).exp()
    }
}

/// What the exponential, and sums in f32, may do to a weight beyond its rounding to `weights`.
fn summing(keys: usize, weights: DType) -> f64 {
    let segment = match weights {
        DType::BF16 => 32768,
        DType::F16 => 8192,
        _ => 2048,
    };
    (512 + keys.min(segment) + keys / 1024) as f64 * rounding(DType::F32)
}

impl Row {
    /// The softmax of `scores`, applied to the first `size` elements of each `value`.
    pub(crate) fn softmax<V: AsRef<[f64]>>(
        scores: &[Score],
        value: impl Fn(usize) -> V,
        size: usize,
        base: LseBase,
        weights: DType,
        product_rounding: f64,
    ) -> Self {
        let blank = |lse| Self { out: vec![0.0; size], lse, out_slack: vec![0.0; size], lse_slack: 0.0 };
        let visible = || scores.iter().enumerate().filter(|(_, score)| score.exact != f64::NEG_INFINITY);
        if visible().next().is_none() {
            return blank(f64::NEG_INFINITY);
        }
        let [least, sum, most] =
            [-1.0, 0.0, 1.0].map(|side| LogSum::of(visible().map(move |(_, s)| s.exact + side * s.slack)));
        let (summing, unit) =
            (summing(visible().count(), weights), if base == LseBase::Two { LN_2 } else { 1.0 });
        // Weights this small may count as zero: in f16 and fp8, half the last place of one that was scaled by 128 or 64.
        let faintest = 0.5f64.powi(match weights {
            DType::F16 => 32,
            DType::E4M3 => 16,
            _ => 86,
        });
        // In fp8, each 32 keys may also cost the sum a few of its 13 bits' last places.
        let steps = if weights == DType::E4M3 { visible().count().min(2048) / 32 } else { 0 };
        let products = product_rounding + steps as f64 * 0.5f64.powi(10);

        let mut row = blank((sum.peak + sum.rest) / unit);
        for (j, &Score { exact, slack }) in visible() {
            let (weight, heaviest) = (sum.share(exact), least.share(exact + slack).min(1.0));
            let moved = (heaviest - weight).max(weight - most.share(exact - slack));
            let error = moved + heaviest * (rounding(weights) + products + 2.0 * summing) + faintest;
            for ((out, slack), v) in row.out.iter_mut().zip(&mut row.out_slack).zip(value(j).as_ref()) {
                (*out, *slack) = (*out + weight * v, *slack + error * v.abs());
            }
        }
        let spread = most.peak - least.peak + most.rest - least.rest;
        row.lse_slack = (spread + summing) / unit + 4.0 * rounding(DType::F32) * row.lse.abs();
        row
    }
}
