use crate::Status;
use std::fmt::Display;

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused or failed. A refused call has written nothing.
///
/// The texts are for people, and may change. A program matches on the rest:
///
/// ```
/// use attn_spec::{Config, DType, Error, Mistake};
///
/// match Config::new(DType::I32, 32, 8, 128).check() {
///     Err(Error::Invalid { argument, mistake: Mistake::Type, .. }) => assert_eq!(argument, "query_type"),
///     other => panic!("{other:?}"),
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong on any device.
    #[error("{argument}: got {given}, expected {accepted}")]
    #[non_exhaustive]
    Invalid {
        /// The argument's name.
        argument: String,
        /// What is wrong with it.
        mistake: Mistake,
        /// What the caller passed.
        given: String,
        /// What would have been accepted.
        accepted: String,
    },
    /// The request is sound, but this device or its driver is missing or cannot serve it.
    #[error(transparent)]
    Unsupported(Lack),
    /// An allocation failed. The call may succeed once memory has been freed.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The compiler or the driver failed.
    #[error("the device failed: {0}")]
    Device(String),
    /// Earlier calls met faults that only the device could see. The rows involved are NaN.
    #[error("an earlier call met {0}")]
    Reported(Status),
    /// One of the framework's own operations failed.
    #[error("{0}")]
    Framework(String),
}

#[cfg(feature = "candle")]
impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Framework(error.to_string())
    }
}

#[cfg(feature = "candle")]
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

/// What is wrong with the argument of an [`Error::Invalid`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mistake {
    /// A number, an entry or an option is out of range, missing, or at odds with another.
    Value,
    /// The element type.
    Type,
    /// The number of axes, or the length of one.
    Shape,
    /// The strides, or the alignment of the start.
    Layout,
    /// The buffer is shorter than the view or the workspace.
    TooSmall {
        /// The bytes that it must have.
        needed: usize,
    },
    /// An output shares memory with another tensor.
    Overlap,
    /// An output is lent for reading only.
    ReadOnly,
    /// A tensor, buffer or plan belongs to another device, stream or config.
    Foreign,
}

/// What is lacking for an [`Error::Unsupported`], with the details and any remedy in words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Lack {
    /// A driver, compiler or toolkit is not installed.
    #[error("{0}")]
    Library(String),
    /// One is installed, but its version does not suit another, the chip or attn.
    #[error("{0}")]
    Version(String),
    /// There is no such device, or attn does not serve its kind.
    #[error("{0}")]
    Device(String),
    /// The device lacks the instructions or the element type.
    #[error("{0}")]
    Instructions(String),
    /// The problem is past a limit of the device, such as its shared memory.
    #[error("{0}")]
    Capacity(String),
    /// This back end does not offer the operation.
    #[error("{0}")]
    Feature(String),
}

impl Error {
    /// An [`Error::Invalid`] for a [`Mistake::Value`].
    #[doc(hidden)]
    pub fn invalid(argument: impl Display, given: impl Display, accepted: impl Display) -> Self {
        Mistake::Value.error(argument, given, accepted)
    }
}

impl Mistake {
    /// An [`Error::Invalid`].
    #[doc(hidden)]
    pub fn error(self, argument: impl Display, given: impl Display, accepted: impl Display) -> Error {
        Error::Invalid {
            argument: argument.to_string(),
            mistake: self,
            given: given.to_string(),
            accepted: accepted.to_string(),
        }
    }

    /// That error, unless the condition `holds`.
    #[doc(hidden)]
    pub fn unless(
        self,
        holds: bool,
        argument: &str,
        given: impl Display,
        accepted: impl Display,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(argument, given, accepted)) }
    }
}

pub(crate) fn require(
    holds: bool,
    argument: &str,
    given: impl Display,
    accepted: impl Display,
) -> Result<()> {
    Mistake::Value.unless(holds, argument, given, accepted)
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
