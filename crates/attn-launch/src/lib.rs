//! Attention kernels for LLM inference: prefill, decode and MLA, on NVIDIA and AMD GPUs.
//!
//! Open a [`Gpu`], make an [`Attention`] once a model, [`plan`](Attention::plan) once a step and
//! [`run`](Attention::run) once a layer. [`Gpu::attend`] does all three in one call.
//!
//! No runtime is on by default. The features `cuda` and `hip` launch through a CubeCL client, and
//! `cudarc` on a stream of your own.

mod attention;
mod bind;
mod executor;
mod gpu;
mod mla;
mod plan;
#[doc(hidden)]
pub mod strategy;

pub use attention::Attention;
pub use attn_spec::*;
pub use executor::Executor;
#[cfg(feature = "cudarc")]
pub use executor::cudarc::CudaDriver;
#[doc(hidden)]
pub use executor::dry::DryRun;
pub use gpu::Gpu;
pub use plan::Plan;

#[cfg(all(doctest, feature = "cuda"))]
#[doc = include_str!("../../../README.md")]
struct ReadmeExamples;
