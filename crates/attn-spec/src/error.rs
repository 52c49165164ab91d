use crate::Status;
use std::fmt::Display;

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
    /// Earlier calls met faults that only the device could see. The rows involved are NaN.
    #[error("an earlier call met {0}")]
    Reported(Status),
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
    require(value.is_normal() && value > 0.0, argument, value, "a finite number of at least 1.2e-38")
}

pub(crate) fn require_finite(argument: &str, value: f32) -> Result<()> {
    require(value.is_finite(), argument, value, "a finite number")
}

/// A factor on scores or outputs must leave room in f32 for those that the kernels add.
pub(crate) fn require_factor(argument: &str, value: f32) -> Result<()> {
    require(
        value.abs() <= 2f32.powi(64),
        argument,
        format_args!("{value:e}"),
        "a number of at most 2^64 in size",
    )
}

pub(crate) fn require_at_most(argument: &str, value: usize, limit: usize) -> Result<()> {
    require(value <= limit, argument, value, format_args!("at most {limit}"))
}
