//! A block's shared memory, and where a tile's elements lie in it.

use crate::blueprint::{Blueprint, Stages};
use crate::signature::{Chunk, reborrow};
use cubecl::prelude::*;

/// Laid out by the [`Blueprint`].
#[derive(CubeType)]
pub struct Smem {
    pub chunks: Shared<[Chunk]>,
    pub words: Shared<[u32]>,
}

reborrow!(SmemExpand);

#[cube]
impl Smem {
    pub fn new(#[comptime] bp: Blueprint) -> Smem {
        // The swizzle repeats every 1024 bytes, and Hopper's hardware derives it from the address.
        let chunks = Shared::<[Chunk]>::new_aligned_slice(bp.shared_chunks() as usize, 1024usize);
        Smem { chunks, words: Shared::<[u32]>::new_slice(bp.shared_words() as usize) }
    }
}

/// The stage that the `step`th tile of an operand occupies.
#[cube]
pub fn stage_of(step: u32, #[comptime] stages: Stages) -> u32 {
    step % stages.count * stages.size() + stages.first
}

/// Where elements `8 * chunk ..` of a row lie. Eight rows' copies of one chunk fall in different banks.
#[cube]
pub fn chunk_at(tile: u32, row: u32, chunk: u32, #[comptime] stages: Stages) -> u32 {
    tile + ((chunk % 8) ^ (row % 8)) + row * 8 + chunk / 8 * stages.panel_size()
}
