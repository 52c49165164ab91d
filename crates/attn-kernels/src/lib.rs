//! The CubeCL kernels of `attn`: one attention algorithm, of which the case, the cache format and the
//! chip are compile-time parameters.
//!
//! This crate is the inside of `attn-launch`, which checks every argument before a kernel sees it. It
//! is not a stable interface.

// CubeCL's built-ins have placeholder values in Rust, and its macros know few of the standard methods.
#![allow(arithmetic_overflow, clippy::manual_div_ceil, clippy::manual_is_multiple_of)]
// An unrolled loop needs its index at compile time, and `if` on a compile-time value must stand alone.
#![allow(clippy::needless_range_loop, clippy::collapsible_if)]

mod arch;
mod attention;
mod blueprint;
mod cache;
mod kernel;
mod merge;
mod number;
mod pipeline;
mod schedule;
mod signature;
mod view;

pub use arch::Arch;
pub use attention::args::{AttendBuffers, AttendScalars};
pub use attention::custom::{Hook, Pair, PairExpand, Score};
pub use blueprint::{Blueprint, Paging, Scoring, Side, Tiles};
pub use cache::{CopyBuffers, CopyScalars, Format, WriteBlueprint, WriteBuffers, WriteScalars};
pub use kernel::{Dialect, Kernel, Source};
pub use merge::{MergeBlueprint, MergeScalars, PartialBuffers, PartialScalars};
pub use schedule::{
    ITEM_BYTES, KeyKind, OffsetKind, Offsets, PLAN_THREADS, PlanBuffers, PlanScalars, Window,
};
pub use signature::{FLAT_THREADS, IndexList, Strides};
pub use view::{Axis, View, ViewExpand, ViewLayout};
