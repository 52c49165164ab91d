//! Attention kernels for LLM inference: prefill, decode and MLA, on NVIDIA and AMD GPUs.
//!
//! Open a [`Gpu`], make an [`Attention`] once a model, [`plan`](Attention::plan) once a step and
//! [`run`](Attention::run) once a layer. [`Gpu::attend`] does all three in one call. These handles are cheap to clone, and are
//! `Send`, `Sync` and `Debug`.
//!
//! No runtime is on by default. The features `cuda`, `hip` and `wgpu` launch through a CubeCL client;
//! `nvrtc`, `cudarc` and `hiprtc` on a stream and pointers of your own.

mod arguments;
mod attention;
mod batch;
mod bind;
mod cache;
#[cfg(any(feature = "cuda", feature = "hip", feature = "wgpu"))]
mod discovery;
mod executor;
mod faults;
mod gpu;
mod index;
mod lock;
mod merge;
mod plan;
mod status;
#[doc(hidden)]
pub mod strategy;
#[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
mod streams;
mod work;
mod write;

pub use attention::Attention;
pub use attn_spec::*;
pub use executor::Executor;
#[cfg(feature = "cudarc")]
pub use executor::driver::Loan;
#[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
#[doc(hidden)]
pub use executor::driver::OwnStream;
#[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
pub use executor::driver::{DeviceBuffer, Driver};
#[doc(hidden)]
pub use executor::dry::DryRun;
pub use gpu::Gpu;
pub use plan::Plan;

/// Your own score and mask function, for [`Attention::with_score`].
///
/// This is CubeCL code, so unlike the rest of the library it follows CubeCL's version.
pub mod score {
    pub use attn_kernels::{Pair, Score, Span, TileScore, View};
    pub use cubecl;

    /// All that an implementation needs in scope, including what `#[cube]` expands to.
    pub mod prelude {
        pub use attn_kernels::{Pair, PairExpand, Score, Span, SpanExpand, TileScore, View, ViewExpand};
        pub use cubecl::{self, prelude::*};
    }
}

#[cfg(all(doctest, feature = "cuda"))]
#[doc = include_str!("../../../README.md")]
struct ReadmeExamples;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/serving.md")]
struct ServingExamples;

#[cfg(all(doctest, feature = "cudarc"))]
#[doc = include_str!("../../../docs/embedding.md")]
struct EmbeddingExamples;
