//! The values in index tensors, and their checks, for callers whose indices are in host memory.

mod entries;
mod lists;
mod request;
mod writes;

pub use request::Request;
pub use writes::Destination;
