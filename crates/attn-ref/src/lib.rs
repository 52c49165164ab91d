//! The oracle: attention in plain f64, and caches byte by byte.
//!
//! It is written for obviousness, not speed, and shares no logic with the kernels.

mod attention;
mod batch;
mod cache;
mod index;
mod merge;
pub mod number;
mod softmax;
mod write;

pub use attention::{Oracle, Pair};
pub use cache::copy_pages;
pub use index::{index, index_token, top_k};
pub use merge::merge;
pub use softmax::{Row, rounding};
pub use write::{append, write, write_mla_cache};
