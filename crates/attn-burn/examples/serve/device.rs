//! The back ends that were built.

use anyhow::{Result, bail};
use burn::prelude::*;

/// The device, and the type of its queries and cache.
pub fn open(name: &str) -> Result<(Device, attn_burn::DType)> {
    Ok(match name {
        "wgpu" => (Device::wgpu(DeviceKind::DefaultDevice), attn_burn::DType::F32),
        #[cfg(feature = "cuda")]
        "cuda" => (Device::cuda(0), attn_burn::DType::BF16),
        #[cfg(feature = "rocm")]
        "rocm" => (Device::rocm(0), attn_burn::DType::BF16),
        _ => bail!("--device {name}: use wgpu, or build with the feature cuda or rocm"),
    })
}
