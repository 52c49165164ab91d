//! Attention for LLM inference on Burn's tensors.
//!
//! [`attention`] takes the place of Burn's own. For serving, each layer has a [`PagedCache`], and each step its
//! [`Requests`]:
//!
//! ```no_run
//! use attn_burn::{Config, DType, PagedCache, Requests};
//! use burn::prelude::*;
//!
//! # fn step(device: &Device, q: Tensor<3>, k: Tensor<3>, v: Tensor<3>) -> attn_burn::Result<()> {
//! let config = Config::new(DType::BF16, 32, 8, 128).with_page_size(16).with_causal(true);
//! let mut cache = PagedCache::new(&config, 1024, device)?;
//!
//! // One request decodes its 20th token, in pages 7 and 2. Another starts with 3 tokens, in page 5.
//! let slots = Tensor::from_data([2 * 16 + 3, 5 * 16, 5 * 16 + 1, 5 * 16 + 2], device);
//! let (starts, lens) = (Tensor::from_data([0, 1, 4], device), Tensor::from_data([20, 3], device));
//! let requests = Requests::new(4, starts, Tensor::from_data([[7, 2], [5, -1]], device), lens)?;
//! let plan = requests.plan(&config)?;
//!
//! cache.append(k, v, slots)?;
//! let out = cache.attend(&plan, q)?;
//! # Ok(()) }
//! ```
//!
//! Turn on `cuda`, `rocm` or `wgpu`; without one the crate is empty. The default feature `fusion` must be on if
//! Burn's is. Tensors are read where they lie, padded rows and all. One is copied only if it must change type, or
//! if its rows are not aligned runs.

#![cfg(any(feature = "cuda", feature = "rocm", feature = "wgpu"))]

mod bridge;
mod cache;
mod call;
mod dense;
mod lock;
mod merge;
mod order;
mod queue;
mod requests;
mod view;

pub use attn_launch::{
    Batch, CacheLayout, Config, DType, Error, Keys, Lack, LseBase, Mistake, Norm, Operands, Pairing, Queries,
    Result, Rope, Slots, Status, Write, score,
};
pub use cache::PagedCache;
pub use dense::{attention, try_attention, try_attention_in};
pub use merge::merge;
pub use requests::{Plan, Requests};
pub use view::{Buffer, Numbers, View, mask_hiding, mask_showing, view};

/// Waits for this thread's calls on a device, and gives the faults that its kernels met since this was
/// last asked. No later call then gives those as an error.
pub fn take_status(device: &burn::prelude::Device) -> Result<Status> {
    let bridge = bridge::Bridge::of(device)?;
    let waited = bridge.wait();
    bridge.require_no_failure().and(waited)?;
    bridge.gpu.take_status()
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/burn.md")]
struct ManualExamples;
