//! How close a result must be.

use crate::Operation;
use attn_ref::number::decode;
use attn_spec::DType;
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

/// (relative, absolute). These leave room for rounding the weights to the 16-bit type.
fn tolerance(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::BF16 => (1.0 / 128.0, 5e-3),
        DType::F16 => (1.0 / 1024.0, 1e-3),
        DType::F32 => (0.0, 1e-3),
        _ => (0.0, 0.0),
    }
}

impl Comparison {
    /// Compares an output of `operation`: a cache byte for byte, anything else within its type's tolerance.
    /// NaN matches only NaN, and an infinity only itself.
    pub fn new(operation: &Operation, dtype: DType, got: &[u8], expected: &[u8]) -> Self {
        // NVFP4's elements are plain bytes.
        let is_cache = !matches!(operation, Operation::Attend { .. } | Operation::Merge(_));
        let dtype = if is_cache { DType::Nvfp4 } else { dtype };
        Self::rounded_to(dtype, dtype, got, expected)
    }

    /// Compares elements of `dtype` that were computed with the precision of `weights`.
    pub(crate) fn rounded_to(weights: DType, dtype: DType, got: &[u8], expected: &[u8]) -> Self {
        let [own, inherited] = [dtype, weights].map(tolerance);
        let (relative, absolute) = (own.0.max(inherited.0), own.1.max(inherited.1));
        let mut got = got.chunks_exact(dtype.bytes());
        let mut comparison = Self::default();
        for (at, expected) in expected.chunks_exact(dtype.bytes()).enumerate() {
            let (got, expected) = (got.next().map(|got| decode(dtype, got)), decode(dtype, expected));
            let is_same = got.is_some_and(|got| got == expected || (got.is_nan() && expected.is_nan()));
            let got = got.unwrap_or(f64::NAN);
            let error = if is_same { 0.0 } else { (got - expected).abs() };
            if !(error.is_finite() && (error == 0.0 || error <= absolute + relative * expected.abs())) {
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
