//! A launch as plain data, and the things that carry one out.

mod adapter;
pub mod backend;
mod client;
#[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
pub mod driver;
pub mod dry;
mod launch;
#[cfg(any(feature = "cuda", feature = "nvrtc", feature = "hiprtc"))]
pub mod versions;

pub use backend::Executor;
pub use launch::{Access, Binding, Launch, TensorMap};
