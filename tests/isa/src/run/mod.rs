//! An interpreter of code objects, which is as hostile to a missing wait as the chip may be.

mod block;
mod descriptor;
mod hazards;
mod kernel;
mod memory;
mod ops;
mod pending;
mod program;
mod wave;

pub use kernel::{Grid, Kernel};
