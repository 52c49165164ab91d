//! How a page's tokens lie in memory.

use crate::error::require;
use crate::{DType, Mistake, Result, Tensor};
use serde::{Deserialize, Serialize};

const MAX_PART_SIZE: usize = 1 << 12;
const MAX_SHUFFLED_PAGE: usize = 1 << 16;

/// How a cache arranges a page's tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CacheLayout {
    /// Each token's row lies where the strides say.
    #[default]
    Plain,
    /// For MLA: one head's rows of a page are contiguous, and interleaved in pieces of 16 bytes.
    Shuffled,
}

impl CacheLayout {
    pub(crate) fn check(self, name: &str, dtype: DType, page_size: usize) -> Result<()> {
        if self == Self::Plain {
            return require(dtype != DType::Nvfp4, name, "plain", "shuffled, the only layout of NVFP4");
        }
        require(dtype != DType::F32, name, "shuffled", "plain, the only layout of f32")?;
        let unit = if dtype == DType::Nvfp4 { 128 } else { 16 };
        let holds = (1..=MAX_SHUFFLED_PAGE).contains(&page_size) && page_size.is_multiple_of(unit);
        require(
            holds,
            "page_size",
            page_size,
            format_args!("a multiple of {unit}, up to {MAX_SHUFFLED_PAGE}"),
        )
    }

    /// For a cache whose shape has been checked.
    pub(crate) fn check_strides<B>(self, name: &str, cache: &Tensor<B>) -> Result<()> {
        let Tensor { shape, strides, .. } = cache;
        let holds = self == Self::Plain || (strides[1], strides[3]) == (shape[3], 1);
        let accepted = format_args!("[_, {}, _, 1] in the shuffled layout", shape[shape.len() - 1]);
        Mistake::Layout.unless(holds, name, format_args!("strides {strides:?}"), accepted)
    }
}

/// The latent or rope part of an MLA token.
pub(crate) fn require_part_size(name: &str, size: usize) -> Result<()> {
    let holds = size.is_power_of_two() && (32..=MAX_PART_SIZE).contains(&size);
    require(holds, name, size, format_args!("a power of two from 32 to {MAX_PART_SIZE}"))
}
