//! The algorithm, written once for every chip and case.

mod attention;
mod epilogue;
mod score;
mod segments;
mod softmax;
mod splits;
mod stats;

pub use attention::Attention;
pub use epilogue::{eight_words, store_eight};
pub use segments::carry_chunks;
pub use splits::merge_splits;
pub use stats::{Blend, Stats, is_infinite};
