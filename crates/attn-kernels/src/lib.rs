//! The CubeCL kernels of `attn`: one attention algorithm, of which the case, the cache format and the
//! chip are compile-time parameters.
//!
//! This crate is the inside of `attn-launch`, which checks every argument before a kernel sees it. It
//! is not a stable interface.

// CubeCL's built-ins have placeholder values in Rust, and its macros know few of the standard methods.
#![allow(arithmetic_overflow, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
// An unrolled loop needs its index at compile time, and `if` on a compile-time value must stand alone.
#![allow(clippy::needless_range_loop, clippy::collapsible_if)]

// Each layer uses only those before it.
mod abi;

mod layout;

mod chip;

mod kv;
mod plan;

mod algorithm;

mod pipeline;

mod ops;

pub use abi::{AttendBuffers, AttendScalars, Aux, Format, Lists, Paging, Problem, Scoring, Tiles, Window};
pub use abi::{Axis, Hook, IndexList, Pair, PairExpand, Score, Strides, View, ViewExpand, ViewLayout};
pub use abi::{BatchBuffers, BatchScalars, Grain, RowsLayout, RowsType};
pub use abi::{Costs, CoverageLayout, FLAT_THREADS, MAX_SPLITS, MERGE_BATCH, Span, SpanExpand, TileScore};
pub use abi::{ITEM_BYTES, KeyKind, OffsetKind, Offsets, PLAN_THREADS, PlanBuffers, PlanScalars};
pub use abi::{PrefixScalars, Regions, prefix_chunks, shares_prefixes};
pub use chip::{Arch, Block, Tiling, product};
pub use ops::*;
