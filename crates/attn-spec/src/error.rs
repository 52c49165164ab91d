use std::fmt::{self, Display};
use std::ops::BitOr;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A refused call has written nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong on any device.
    #[error("{argument}: got {given}, expected {accepted}")]
    #[non_exhaustive]
    Invalid {
        /// The argument's name.
        argument: String,
        /// What the caller passed.
        given: String,
        /// What would have been accepted.
        accepted: String,
    },
    /// The request is sound, but this device or its driver is missing or cannot serve it.
    #[error("{0}")]
    Unsupported(String),
    /// The compiler or the driver failed.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    /// An [`Error::Invalid`].
    #[doc(hidden)]
    pub fn invalid(argument: impl Display, given: impl Display, accepted: impl Display) -> Self {
        Self::Invalid {
            argument: argument.to_string(),
            given: given.to_string(),
            accepted: accepted.to_string(),
        }
    }
}

pub(crate) fn require(
    holds: bool,
    argument: &str,
    given: impl Display,
    accepted: impl Display,
) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(argument, given, accepted)) }
}

pub(crate) fn require_positive(argument: &str, value: f32) -> Result<()> {
    require(value.is_normal() && value > 0.0, argument, value, "a finite number above 0")
}

pub(crate) fn require_finite(argument: &str, value: f32) -> Result<()> {
    require(value.is_finite(), argument, value, "a finite number")
}

pub(crate) fn require_at_most(argument: &str, value: usize, limit: usize) -> Result<()> {
    require(value <= limit, argument, value, format_args!("at most {limit}"))
}

/// The bad entries that kernels met, and skipped, in tensors that only the device can read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    /// A length, offset, position or table row was out of range.
    pub const BAD_LENGTH: Self = Self(1);
    /// A page or token id lay outside the cache.
    pub const BAD_PAGE: Self = Self(2);
    /// A slot of a cache write lay past the end of the cache.
    pub const BAD_SLOT: Self = Self(4);

    /// The status that a device's word stands for.
    #[doc(hidden)]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    /// The device's word.
    #[doc(hidden)]
    pub const fn bits(self) -> u32 {
        self.0
    }

    /// Whether no kernel met a bad entry.
    pub const fn is_ok(self) -> bool {
        self.0 == 0
    }

    /// Whether every fault in `other` was reported.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Status {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [(Self::BAD_LENGTH, "length"), (Self::BAD_PAGE, "page id"), (Self::BAD_SLOT, "slot")];
        let faults: Vec<_> =
            names.iter().filter(|(fault, _)| self.contains(*fault)).map(|named| named.1).collect();
        if faults.is_empty() { f.write_str("ok") } else { write!(f, "out of range: {}", faults.join(", ")) }
    }
}
