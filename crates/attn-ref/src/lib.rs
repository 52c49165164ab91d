//! The oracle: attention in plain f64 and the MLA cache write byte by byte.
//!
//! It is written for obviousness, not speed, and shares no logic with the kernels.

mod attention;
mod mla;
pub mod number;

pub use attention::{Oracle, Row};
pub use mla::write_mla_cache;
