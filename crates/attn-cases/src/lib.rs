//! Problems in host memory, for the `attn` command and the tests: case files, benchmark workloads, and
//! the comparison of results. This is not a stable interface.

mod case;
mod compare;
mod cpu;
mod file;
mod memory;
pub mod method;
mod model;
mod reference;
mod sampled;
mod workload;

pub use case::{Buffers, Case, Operation, UNWRITTEN};
pub use compare::Comparison;
pub use file::{CaseFile, Output};
pub use model::{Layer, Model};
pub use sampled::Sample;
pub use workload::{Extra, Group, Job, Step, Workload};
