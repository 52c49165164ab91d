//! The library's errors as Python's.

use pyo3::exceptions::{PyMemoryError, PyNotImplementedError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, create_exception};

create_exception!(attn, Error, PyRuntimeError, "The compiler or the driver failed.");
create_exception!(
    attn,
    FaultError,
    Error,
    "An earlier call met a bad length, page, slot or scale on the device."
);
create_exception!(attn, InvalidError, PyValueError, "An argument is wrong on any device.");
create_exception!(
    attn,
    UnsupportedError,
    PyNotImplementedError,
    "This device or library cannot serve the call."
);

/// Either kind, so that `?` takes both.
pub struct Failure(PyErr);

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<attn_launch::Error> for Failure {
    fn from(error: attn_launch::Error) -> Self {
        use attn_launch::Error::{Invalid, OutOfMemory, Reported, Unsupported};
        let text = error.to_string();
        Self(match error {
            Invalid { .. } => InvalidError::new_err(text),
            Unsupported(_) => UnsupportedError::new_err(text),
            OutOfMemory(_) => PyMemoryError::new_err(text),
            Reported(_) => FaultError::new_err(text),
            _ => Error::new_err(text),
        })
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        failure.0
    }
}
