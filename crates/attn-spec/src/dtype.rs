use serde::{Deserialize, Serialize};

/// The type of a tensor's elements, stored little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// OCP fp8 e4m3 (`e4m3fn`): no infinities, largest value 448. Not AMD's FNUZ variant.
    E4M3,
    /// OCP fp8 e5m2.
    E5M2,
    /// The bytes of an NVFP4 cache: four-bit e2m1 codes, with an e4m3 scale for every 16.
    Nvfp4,
    /// A signed 32-bit index.
    I32,
    /// A signed 64-bit index.
    I64,
    /// One byte: zero is false.
    Bool,
}

impl DType {
    pub(crate) const FLOATS: &[Self] = &[Self::BF16, Self::F16, Self::F32];
    pub(crate) const QUERIES: &[Self] = &[Self::BF16, Self::F16, Self::F32, Self::E4M3, Self::E5M2];
    pub(crate) const CACHES: &[Self] =
        &[Self::BF16, Self::F16, Self::F32, Self::E4M3, Self::E5M2, Self::Nvfp4];
    pub(crate) const INDICES: &[Self] = &[Self::I32, Self::I64];

    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4M3 | Self::E5M2 | Self::Nvfp4 | Self::Bool => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// The largest finite number of a float type, or for NVFP4 a number above that.
    #[doc(hidden)]
    pub const fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::BF16 => f32::from_bits(0x7f7f_0000),
            Self::E4M3 => 448.0,
            Self::E5M2 => 57344.0,
            _ => 65504.0,
        }
    }

    /// The elements that a row of `values` takes: the same, except in NVFP4.
    pub const fn row_len(self, values: usize) -> usize {
        if matches!(self, Self::Nvfp4) { values / 16 * 9 } else { values }
    }

    /// Whether this is one of the 8-bit floats.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E5M2)
    }
}
