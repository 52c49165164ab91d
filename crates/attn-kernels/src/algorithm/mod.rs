//! The algorithm, written once for every chip and case.

mod attention;
mod bank;
mod epilogue;
mod partials;
mod regroup;
mod relay;
mod score;
mod segments;
mod softmax;
mod splits;
mod stats;
mod token_scales;

pub use attention::Attention;
pub use epilogue::eight_words;
pub use score::survey_unit;
pub use segments::carry_chunks;
pub use splits::merge_share;
pub use stats::{Blend, Stats, is_infinite};
