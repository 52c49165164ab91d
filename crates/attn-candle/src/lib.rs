//! Attention on candle's tensors, in place: with `attn-cpu` on the CPU, and with the feature `cuda` on candle's own
//! stream.
//!
//! ```
//! use attn_candle::{Config, DType, Ops};
//! use candle_core::{Device, Tensor};
//!
//! let q = Tensor::randn(0f32, 1.0, (1, 10, 8, 64), &Device::Cpu)?;
//! let keys = Tensor::randn(0f32, 1.0, (1, 10, 2, 64), &Device::Cpu)?;
//! let config = Config::new(DType::F32, 8, 2, 64).with_causal(true);
//! let out = Ops::new(&Device::Cpu)?.dense(&config, &q, &keys, &keys)?;
//! assert_eq!(out.dims(), q.dims());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! To serve a model, make an [`Attention`] once and a [`Plan`] each step. `?` works between [`Error`] and candle's, both ways.
//! This crate follows candle's version.

mod attention;
#[cfg(feature = "cuda")]
mod cuda;
pub mod flash;
mod ops;
mod pool;
mod storages;
mod views;

pub use attention::{Attention, Plan};
#[cfg(feature = "cuda")]
pub use attn_launch::score;
pub use attn_spec::*;
pub use ops::Ops;
pub use views::{mask_hiding, mask_showing, view, view_as};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct ManualExamples;
