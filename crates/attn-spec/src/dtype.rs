use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of a tensor's elements, stored little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// Raw bytes.
    U8,
    /// A signed 32-bit index.
    I32,
    /// A signed 64-bit index.
    I64,
    /// One byte: zero is false.
    Bool,
}

impl DType {
    pub(crate) const HALVES: &[Self] = &[Self::BF16, Self::F16];
    pub(crate) const INDICES: &[Self] = &[Self::I32, Self::I64];

    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4M3 | Self::E5M2 | Self::U8 | Self::Bool => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is one of the 8-bit floats.
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::E4M3 | Self::E5M2)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
