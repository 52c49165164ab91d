//! A block's shared memory, and the registers that extend it.

use super::tile::{Stages, TileType};
use crate::abi::{Chunk, declare::reborrow};
use cubecl::{cmma::Matrix, prelude::*};

// What the operands of opaque matrices are made of, in each product.
define_scalar!(pub KeyElement);
define_scalar!(pub ValueElement);

/// Hands out the chunks of [`Smem`]. Tiles must come first, where the swizzle starts.
#[derive(Default)]
pub struct Allocator {
    pub end: u32,
}

impl Allocator {
    pub fn chunks(&mut self, count: u32) -> u32 {
        self.end += count;
        self.end - count
    }

    pub fn stages(&mut self, ty: TileType, count: u32) -> Stages {
        Stages { ty, count, first: self.chunks(count * ty.size()) }
    }
}

#[derive(CubeType)]
pub struct Smem {
    pub chunks: Shared<[Chunk]>,
    pub words: Shared<[u32]>,
    /// A lane's own part of the tiles that are held. Only constants may index these.
    pub queries: Array<u32>,
    pub pieces: Array<u32>,
    /// The queries and `acc`, where those are opaque matrices.
    pub query_matrices: Sequence<Matrix<KeyElement>>,
    pub sums: Sequence<Matrix<f32>>,
    /// The warp's first thread, in a scalar register, where there are any.
    pub first_lane: u32,
    /// The rows of the item in hand, where warps are not independent. All threads have read this together.
    pub item_rows: u32,
}

reborrow!(SmemExpand);

#[cube]
impl Smem {
    pub fn new(
        #[comptime] chunks: u32,
        #[comptime] words: u32,
        #[comptime] held: (u32, u32),
        first_lane: u32,
    ) -> Smem {
        // The swizzle repeats every 1024 bytes, and hardware may derive it from the address.
        let chunks = Shared::<[Chunk]>::new_aligned_slice(chunks as usize, 1024usize);
        Smem {
            chunks,
            words: Shared::<[u32]>::new_slice(words as usize),
            queries: Array::<u32>::new(comptime![held.0 as usize]),
            pieces: Array::<u32>::new(comptime![held.1 as usize]),
            query_matrices: Sequence::<Matrix<KeyElement>>::new(),
            sums: Sequence::<Matrix<f32>>::new(),
            first_lane,
            item_rows: 0u32,
        }
    }
}
