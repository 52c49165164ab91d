//! Where a token's bytes lie in a cache: one description for the writer and the reader.

use attn_spec::DType;
use cubecl::prelude::*;
use serde::Serialize;

/// How a cache stores its rows. A thread moves one piece of a row: 16 bytes, or 8 of an unaligned fp8 cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Format {
    /// The encoding.
    pub dtype: DType,
    /// The values in a piece.
    pub piece_values: u32,
    /// In the shuffled layout: the tokens in a page, and the values in a row's latent and rope parts.
    pub shuffled: Option<(u32, [u32; 2])>,
}

impl Format {
    /// The plain layout, in pieces of 16 bytes.
    pub fn new(dtype: DType) -> Self {
        let piece_values = if dtype == DType::Nvfp4 { 32 } else { 16 / dtype.bytes() as u32 };
        Self { dtype, piece_values, shuffled: None }
    }

    /// The bytes in a piece.
    pub fn piece_bytes(self) -> usize {
        if self.dtype == DType::Nvfp4 { 16 } else { self.piece_values as usize * self.dtype.bytes() }
    }

    /// Whether pieces must be expanded before the tensor cores can read them.
    pub(crate) fn is_narrow(self) -> bool {
        self.dtype.bytes() == 1
    }

    /// The chunks of shared memory that a piece fills.
    pub(crate) fn piece_chunks(self) -> u32 {
        self.piece_values.div_ceil(8)
    }

    /// Whether the scales of every even piece share a word with those of the next.
    pub(crate) fn has_paired_scales(self) -> bool {
        self.shuffled.is_some_and(|(_, sizes)| sizes.iter().all(|size| *size > self.piece_values))
    }

    fn part(self, index: usize) -> Part {
        let (page_size, sizes) = self.shuffled.expect("only a shuffled row has parts");
        let earlier_bytes = self.dtype.row_len(sizes[0] as usize * index) * self.dtype.bytes();
        Part {
            first_byte: page_size * earlier_bytes as u32,
            pieces: sizes[index] / self.piece_values,
            page_size,
        }
    }
}

/// The latent or rope part of a slab, which holds one head of one shuffled page: all its tokens' data, then
/// in NVFP4 two scale bytes for each piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Part {
    first_byte: u32,
    pieces: u32,
    page_size: u32,
}

/// Sixteen tokens' data is interleaved, and the scales of 128, as 32 by 4.
#[cube]
fn locate_in(slot: u32, piece: u32, #[comptime] part: Part) -> (u32, u32) {
    let data = (slot / 16 * part.pieces + piece) * 16 + slot % 16 + part.first_byte / 16;
    let width = part.pieces.min(8);
    let lane = slot % 32 * 4 + slot % 128 / 32;
    let scales = slot / 128 * (128 * part.pieces) + (piece / width * 128 + lane) * width + piece % width;
    (data, scales + (part.first_byte / 2 + part.page_size * part.pieces * 8))
}

/// Where a piece of the token at `slot` of a page lies, counted in pieces, and its NVFP4 scales, counted in
/// pairs of bytes. `start` is where the strides point: the token's row, or its slab.
#[cube]
pub fn locate(start: usize, slot: u32, piece: u32, #[comptime] format: Format) -> (usize, usize) {
    if format.shuffled.is_some() {
        let latent_pieces = format.part(0usize).pieces;
        let latent = locate_in(slot, piece, format.part(0usize));
        let rope = locate_in(slot, piece - latent_pieces, format.part(1usize));
        let in_latent = piece < latent_pieces;
        (
            start + select(in_latent, latent.0, rope.0) as usize,
            start * 8 + select(in_latent, latent.1, rope.1) as usize,
        )
    } else {
        (start + piece as usize, start)
    }
}
