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
    /// For MLA in e4m3, as in DeepSeek V3.2: a row's bytes are a latent of 512 codes, an f32 scale for each 128 of those, and
    /// the rope part in bf16. That makes 656 with a rope part of 64. A latent value is its code times its scale, rounded to bf16.
    Grouped,
}

/// The values in a latent of the grouped layout, and those that share a scale.
pub const GROUPED_LATENT: usize = 512;
/// See [`GROUPED_LATENT`].
pub const GROUP_VALUES: usize = 128;

impl CacheLayout {
    /// The elements of `dtype` that a row of `values` takes.
    pub const fn row_len(self, dtype: DType, values: usize) -> usize {
        match self {
            Self::Grouped => {
                GROUPED_LATENT
                    + 4 * (GROUPED_LATENT / GROUP_VALUES)
                    + 2 * values.saturating_sub(GROUPED_LATENT)
            }
            _ => dtype.row_len(values),
        }
    }

    pub(crate) fn check(self, name: &str, dtype: DType, page_size: usize) -> Result<()> {
        if self == Self::Grouped {
            return Mistake::Type.unless(
                dtype == DType::E4M3,
                name,
                format_args!("grouped, in {dtype}"),
                "e4m3",
            );
        }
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
        if self == Self::Grouped {
            let stepped =
                shape.iter().zip(strides).rev().skip(1).filter(|axis| *axis.0 > 1).map(|axis| axis.1);
            let holds =
                strides.last() == Some(&1) && stepped.chain([&cache.offset]).all(|bytes| bytes % 16 == 0);
            let given = format_args!("strides {strides:?} from {}", cache.offset);
            return Mistake::Layout.unless(
                holds,
                name,
                given,
                "rows that start at multiples of 16 in the grouped layout",
            );
        }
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

/// The two parts of a token of the grouped layout.
pub(crate) fn require_grouped_sizes(names: [&str; 2], [latent, rope]: [usize; 2]) -> Result<()> {
    require(
        latent == GROUPED_LATENT,
        names[0],
        latent,
        format_args!("{GROUPED_LATENT} in the grouped layout"),
    )?;
    require(rope > 0 && rope.is_multiple_of(8), names[1], rope, "a multiple of 8 in the grouped layout")
}
