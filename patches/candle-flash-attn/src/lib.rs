//! The functions of `candle-flash-attn`, on attn's kernels.

pub use attn_candle::flash::*;
