//! How close a result must be.

use crate::Operation;
use attn_ref::number::{byte_offset, decode};
use attn_spec::{Cache, CacheLayout, DType, Tensor, Write};
use std::fmt;

/// The outcome of comparing one output with what it should be.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Comparison {
    /// The elements compared; bytes, for a cache.
    pub compared: usize,
    /// How many of them are out of tolerance.
    pub mismatches: usize,
    /// The first of those: its number, its value and the expected one.
    pub first: Option<(usize, f64, f64)>,
    /// The largest difference.
    pub max_error: f64,
}

/// (relative, absolute). These leave room for a last place, and for rounding the weights to the 16-bit type.
fn tolerance(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::BF16 => (1.0 / 128.0, 5e-3),
        DType::F16 => (1.0 / 1024.0, 1e-3),
        DType::F32 => (0.0, 1e-3),
        DType::E4M3 => (1.0 / 8.0, 2e-3),
        DType::E5M2 => (1.0 / 4.0, 2e-3),
        _ => (0.0, 0.0),
    }
}

/// A scale may be of any size.
const SCALE_TOLERANCE: (f64, f64) = (1e-5, 0.0);

/// Moves the rows of a view of a cache out of its buffer, and leaves zeros.
fn take_rows(view: &Tensor<usize>, buffer: &mut [u8]) -> Vec<u8> {
    let ([pages, slots, heads, size], mut rows) = ([0, 1, 2, 3].map(|axis| view.shape[axis]), Vec::new());
    for row in 0..pages * slots * heads {
        let start = byte_offset(view, &[row / heads / slots, row / heads % slots, row % heads]);
        rows.extend(buffer.iter_mut().skip(start).take(size * view.dtype.bytes()).map(std::mem::take));
    }
    rows
}

/// Whether a buffer holds anything that went through a norm or RoPE.
fn is_inexact(write: &Write<usize>, buffer: usize) -> bool {
    let (cache, is_turned) = (&write.cache, write.rope.is_some());
    let mut keys = [&cache.k].into_iter().chain(&cache.k_rope).chain(&cache.k_token_scales);
    let holds_queries = write.q.as_ref().is_some_and(|[_, out]| out.buffer == buffer);
    (holds_queries && (is_turned || write.q_norm.is_some()))
        || (keys.any(|keys| keys.buffer == buffer) && (is_turned || write.k_norm.is_some()))
}

/// Whether two bytes of an NVFP4 cache are at most a step apart, as scales or in both their codes.
fn are_neighbours(got: u8, expected: u8) -> bool {
    let rank = |code: u8| if code & 8 == 0 { i32::from(code & 7) } else { -i32::from(code & 7) };
    got.abs_diff(expected) <= 1
        || [0, 4].iter().all(|shift| rank(got >> shift).abs_diff(rank(expected >> shift)) <= 1)
}

fn within((relative, absolute): (f64, f64)) -> impl Fn(f64, f64) -> bool {
    move |got, expected| (got - expected).abs() <= absolute + relative * expected.abs()
}

impl Comparison {
    /// Compares the `nth` output of `operation`: what is stored byte for byte unless it went through a norm or RoPE, and
    /// anything else within its type's tolerance. NaN matches only NaN, and an infinity only itself.
    pub fn new(operation: &Operation, nth: usize, got: &[u8], expected: &[u8]) -> Self {
        let output = operation.outputs()[nth];
        match operation {
            Operation::Attend { .. } | Operation::Merge(_) => {
                Self::rounded_to(output.dtype, output.dtype, got, expected)
            }
            Operation::Index(_) if output.dtype == DType::F32 => {
                let sizes = expected.chunks_exact(4).map(|score| decode(DType::F32, score).abs());
                let largest = sizes.filter(|size| *size < 1e30).fold(0.0, f64::max);
                // Tensor cores sum fp8 in 14 bits, and terms cancel.
                Self::by(DType::F32, got, expected, within((0.0, largest / 1024.0)))
            }
            Operation::Write(write) if is_inexact(write, output.buffer) => match output.dtype {
                _ if nth == 0 && write.cache.layout == CacheLayout::Grouped => {
                    Self::of_groups(write.cache.clone().ungrouped(), [got, expected].map(Vec::from))
                }
                DType::Nvfp4 => {
                    Self::by(DType::Nvfp4, got, expected, |a, b| are_neighbours(a as u8, b as u8))
                }
                DType::F32 if write.outputs()[nth].0.ends_with("scales") => {
                    Self::by(DType::F32, got, expected, within(SCALE_TOLERANCE))
                }
                dtype => Self::rounded_to(dtype, dtype, got, expected),
            },
            // NVFP4's elements are plain bytes.
            _ => Self::by(DType::Nvfp4, got, expected, |_, _| false),
        }
    }

    /// Compares each part of a grouped cache's rows in its own type.
    fn of_groups(parts: Cache<usize>, mut buffers: [Vec<u8>; 2]) -> Self {
        let mut all = Vec::new();
        for (part, tolerance) in
            [(parts.k_token_scales, SCALE_TOLERANCE), (parts.k_rope, tolerance(DType::BF16))]
        {
            all.extend(part.map(|part| {
                let [got, expected] = buffers.each_mut().map(|buffer| take_rows(&part, buffer));
                Self::by(part.dtype, &got, &expected, within(tolerance))
            }));
        }
        let codes = Self::rounded_to(DType::E4M3, DType::E4M3, &buffers[0], &buffers[1]);
        all.into_iter().fold(codes, |sum, part| Self {
            mismatches: sum.mismatches + part.mismatches,
            first: sum.first.or(part.first),
            max_error: sum.max_error.max(part.max_error),
            ..sum
        })
    }

    /// Compares elements of `dtype` that were computed with the precision of `weights`.
    pub(crate) fn rounded_to(weights: DType, dtype: DType, got: &[u8], expected: &[u8]) -> Self {
        let [own, inherited] = [dtype, weights].map(tolerance);
        Self::by(dtype, got, expected, within((own.0.max(inherited.0), own.1.max(inherited.1))))
    }

    /// Finite numbers that differ match if they `are_close`.
    fn by(dtype: DType, got: &[u8], expected: &[u8], are_close: impl Fn(f64, f64) -> bool) -> Self {
        let mut got = got.chunks_exact(dtype.bytes());
        let mut comparison = Self::default();
        for (at, expected) in expected.chunks_exact(dtype.bytes()).enumerate() {
            let (got, expected) = (got.next().map(|got| decode(dtype, got)), decode(dtype, expected));
            let is_same = got.is_some_and(|got| got == expected || (got.is_nan() && expected.is_nan()));
            let got = got.unwrap_or(f64::NAN);
            let error = if is_same { 0.0 } else { (got - expected).abs() };
            if !(error.is_finite() && (error == 0.0 || are_close(got, expected))) {
                comparison.mismatches += 1;
                comparison.first.get_or_insert((at, got, expected));
            }
            comparison.compared += 1;
            comparison.max_error = comparison.max_error.max(error);
        }
        comparison
    }

    /// Whether every element is within tolerance.
    pub fn passed(&self) -> bool {
        self.mismatches == 0
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.first {
            None if self.max_error == 0.0 => f.write_str("exact"),
            None => write!(f, "within {:.1e}", self.max_error),
            Some((at, got, expected)) => {
                let Self { mismatches, compared, .. } = self;
                write!(
                    f,
                    "{mismatches} of {compared} differ, first [{at}]: got {}, expected {}",
                    got as f32, expected as f32
                )
            }
        }
    }
}
