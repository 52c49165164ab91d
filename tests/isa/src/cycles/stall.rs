//! Why a wave does not issue, or the matrix unit has nothing to do.

use std::fmt;

/// A cause of lost cycles. Where several hold, the first is blamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stall {
    /// The vector unit is busy.
    Vector,
    /// The matrix unit is busy.
    Matrix,
    /// An operand is still being computed.
    Dependency,
    /// A wait counts a global load.
    Memory,
    /// LDS has a queue, or a wait counts one of its accesses or a scalar load.
    Lds,
    /// A load or an access to LDS is being issued.
    MemoryIssue,
    /// A scalar instruction is being issued, be it a branch, a wait or `s_nop`.
    Scalar,
    /// Other waves have not reached the barrier.
    Barrier,
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vector => "vector work",
            Self::Matrix => "MFMA",
            Self::Dependency => "dependency",
            Self::Lds => "LDS wait",
            Self::Memory => "global wait",
            Self::MemoryIssue => "memory issue",
            Self::Scalar => "scalar work",
            Self::Barrier => "barrier",
        })
    }
}
