//! The oracle: attention in plain f64, and caches byte by byte.
//!
//! It is written for obviousness, not speed, and shares no logic with the kernels.

mod attention;
mod cache;
mod merge;
pub mod number;
mod softmax;

pub use attention::{Oracle, Pair};
pub use cache::{append, copy_pages, write_mla_cache};
pub use merge::merge;
pub use softmax::{Row, rounding};
