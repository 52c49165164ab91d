//! The kernels that are launched.

mod attend;
mod blueprint;
mod copy;
mod flat;
mod index;
mod kernel;
mod merge;
mod plan;
mod top_k;
mod write;

pub use blueprint::Blueprint;
pub use copy::{CopyBlueprint, CopyBuffers, CopyScalars};
pub use index::{IndexBlueprint, IndexBuffers, IndexScalars};
pub use kernel::{Dialect, Instance, Kernel, Source};
pub use merge::{MergeBlueprint, MergeScalars};
pub use plan::PlanBlueprint;
pub use top_k::{TopKBlueprint, TopKBuffers, TopKScalars};
pub use write::{
    MOST_ROWS, PartScalars, PartType, RopeType, SegmentType, WriteBlueprint, WriteBuffers, WriteScalars,
};
