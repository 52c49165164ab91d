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
pub use copy::{CopyBuffers, CopyScalars};
pub use kernel::{Dialect, Kernel, Source};
pub use merge::{MergeBlueprint, MergeScalars, PartialBuffers, PartialScalars};
pub use write::{WriteBlueprint, WriteBuffers, WriteScalars};
