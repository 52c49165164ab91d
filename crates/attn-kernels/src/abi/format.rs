//! The encoding and layout of stored rows.

use attn_spec::DType;

/// How a cache stores its rows. A thread moves one piece of a row: 16 bytes, or 8 of an unaligned fp8 cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    /// The encoding.
    pub dtype: DType,
    /// The values in a piece.
    pub piece_values: u32,
    /// In the shuffled layout: the tokens in a page, and the values in a row's latent and rope parts.
    pub shuffled: Option<(u32, [u32; 2])>,
    /// In the grouped layout: whether these are the latents, whose scales follow them; and the pieces before them in their row.
    pub has_group_scales: bool,
    /// See `has_group_scales`.
    pub first_piece: u32,
}

impl Format {
    /// The plain layout, in pieces of 16 bytes.
    pub fn new(dtype: DType) -> Self {
        let piece_values = if dtype == DType::Nvfp4 { 32 } else { 16 / dtype.bytes() as u32 };
        Self { dtype, piece_values, shuffled: None, has_group_scales: false, first_piece: 0 }
    }

    /// The same, in pieces of at most eight values.
    pub fn in_eights(self) -> Self {
        Self { piece_values: self.piece_values.min(8), ..self }
    }

    /// The bytes in a piece.
    pub fn piece_bytes(self) -> usize {
        if self.dtype == DType::Nvfp4 { 16 } else { self.piece_values as usize * self.dtype.bytes() }
    }

    /// What a cache spends on so many values.
    pub fn bytes(self, values: u32) -> u32 {
        values * self.piece_bytes() as u32 / self.piece_values
    }

    /// Whether pieces must be expanded before the tensor cores can read them.
    pub(crate) fn is_narrow(self) -> bool {
        self.dtype.bytes() == 1
    }

    /// Whether a piece comes with a word of scales.
    pub fn has_scales(self) -> bool {
        self.dtype == DType::Nvfp4 || self.has_group_scales
    }

    /// Whether the scales of every even piece share a word with those of the next.
    pub(crate) fn has_paired_scales(self) -> bool {
        self.shuffled.is_some_and(|(_, sizes)| sizes.iter().all(|size| *size > self.piece_values))
    }
}
