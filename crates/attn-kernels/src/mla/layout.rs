//! Where a token's bytes lie in an MLA cache. A slab holds one block of one head.

use crate::arch::Arch;
use attn_spec::{CacheFormat, DType};
use cubecl::prelude::*;
use serde::Serialize;

/// The compile-time parameters of the MLA cache write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct MlaBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The type of the new tokens.
    pub input_type: DType,
    /// The cache's encoding.
    pub format: CacheFormat,
    /// Tokens in a block: 1 in the plain layout.
    pub block_size: u32,
    /// Elements in the latent part.
    pub latent_size: u32,
    /// Elements in the rope part.
    pub rope_size: u32,
}

impl MlaBlueprint {
    /// The threads in a block.
    pub const THREADS: u32 = 256;

    /// The tokens whose threads are interleaved. In a shuffled block, consecutive slots' pieces are adjacent.
    pub fn interleave(self) -> u32 {
        self.block_size.min(4)
    }

    /// The 16-byte pieces that a token's data takes for one head: a thread writes one.
    pub fn pieces(self) -> u32 {
        (self.latent_size + self.rope_size) / self.piece_values()
    }

    pub(super) fn piece_values(self) -> u32 {
        match self.format {
            CacheFormat::Nvfp4 => 32,
            format => 16 / format.dtype().bytes() as u32,
        }
    }

    pub(super) fn latent(self) -> Part {
        Part { first_byte: 0, pieces: self.latent_size / self.piece_values(), block_size: self.block_size }
    }

    pub(super) fn rope(self) -> Part {
        let token_bytes = self.format.row_len(self.latent_size as usize) * self.format.dtype().bytes();
        let first_byte = self.block_size * token_bytes as u32;
        Part { first_byte, pieces: self.rope_size / self.piece_values(), block_size: self.block_size }
    }
}

/// The latent or rope part of a slab: all its tokens' data, then in NVFP4 two scale bytes for each piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    first_byte: u32,
    pub pieces: u32,
    block_size: u32,
}

/// The chunk of the slab that holds a piece of the token at `position`. Sixteen tokens are interleaved.
#[cube]
pub fn data_chunk(position: u32, piece: u32, #[comptime] part: Part) -> u32 {
    let tokens = part.block_size.min(16);
    (position / tokens * part.pieces + piece) * tokens + position % tokens + part.first_byte / 16
}

/// The pair of bytes in the slab that holds a piece's two scales. 128 tokens are interleaved, as 32 by 4.
#[cube]
pub fn scale_pair(position: u32, piece: u32, #[comptime] part: Part) -> u32 {
    let first = part.first_byte / 2 + part.block_size * part.pieces * 8;
    let width = part.pieces.min(8);
    let lane = position % 32 * 4 + position % 128 / 32;
    position / 128 * (128 * part.pieces) + (piece / width * 128 + lane) * width + piece % width + first
}
