//! The kernels that are launched.

mod attend;
mod blueprint;
mod copy;
mod flat;
mod kernel;
mod merge;
mod plan;
mod write;

pub use blueprint::Blueprint;
pub use copy::{CopyBlueprint, CopyBuffers, CopyScalars};
pub use kernel::{Dialect, Instance, Kernel, Source};
pub use merge::{MergeBlueprint, MergeScalars};
pub use plan::PlanBlueprint;
pub use write::{
    MOST_ROWS, PartScalars, PartType, RopeType, SegmentType, WriteBlueprint, WriteBuffers, WriteScalars,
};
