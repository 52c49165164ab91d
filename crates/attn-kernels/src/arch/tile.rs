//! A block's shared memory, and where a tile's elements lie in it.

use super::{Arch, gfx950};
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

/// A row's chunk `c` lies at place `c ^ swizzle` of its panel, which keeps reads free of bank conflicts.
#[cube]
pub fn swizzle(row: u32, #[comptime] arch: Arch) -> u32 {
    if arch == Arch::Gfx950 { gfx950::layout::swizzle(row) } else { row % 8 }
}

/// Where elements `8 * chunk ..` of a row lie.
#[cube]
pub fn chunk_at(tile: u32, row: u32, chunk: u32, #[comptime] stages: Stages) -> u32 {
    tile + ((chunk % 8) ^ swizzle(row, stages.arch)) + row * 8 + chunk / 8 * stages.panel_size()
}
