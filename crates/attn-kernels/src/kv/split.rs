//! f32 for tensor cores that lack it: a number is the sum of a high and a low bf16, which hold 16 of its bits.
//!
//! A product is then three: high by high, and each low part by the other's high one.

use crate::abi::number::element;
use crate::abi::{Chunk, chunk_of, float_of};
use crate::chip::{self, Arch, Block};
use crate::layout::{Smem, Tile};
use attn_spec::DType;
use cubecl::prelude::*;

/// Keeps the largest f32 from rounding up to infinity.
const SHRINK: f32 = 1.0 - 1.0 / 512.0;
/// The eights of numbers that a thread reads together.
const BATCH: u32 = 2;

/// The (high, low) parts of two numbers.
#[cube]
pub fn split_pair(
    first: f32,
    second: f32,
    #[comptime] may_be_huge: bool,
    #[comptime] arch: Arch,
) -> (u32, u32) {
    let high = if may_be_huge {
        chip::pair(first * SHRINK, second * SHRINK, DType::BF16, arch)
    } else {
        chip::pair(first, second, DType::BF16, arch)
    };
    let rests = (first - element(high, 0u32, DType::BF16), second - element(high, 1u32, DType::BF16));
    (high, chip::pair(rests.0, rests.1, DType::BF16, arch))
}

/// Eight neighbouring threads share the 64 numbers of a row in two panels.
#[cube]
pub fn split_tile(tile: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let ty = comptime![tile.ty];
    let (pass_rows, pairs) = (ty.loaders / 8, ty.panels / 2);
    let (first_row, eight) = (UNIT_POS_X % ty.loaders / 8, UNIT_POS_X % 8);
    // Those in the second panel read their chunks in the other order, so that no banks conflict.
    let swaps = eight >= 4;
    for pass in 0..ty.rows.div_ceil(pass_rows) {
        let row = first_row + pass * pass_rows;
        let exists = if ty.rows % pass_rows == 0 { true.runtime() } else { row < ty.rows };
        let (from, to) = (tile.chunk(row.min(ty.rows - 1), 2 * eight + swaps as u32), tile.chunk(row, eight));
        #[unroll]
        for batch in 0..pairs.div_ceil(BATCH) {
            let (first, end) = (batch * BATCH, pairs.min((batch + 1) * BATCH));
            let mut stored = Array::<Chunk>::new(2 * BATCH as usize);
            #[unroll]
            for n in 0..2 * (end - first) {
                stored[n as usize] =
                    smem.chunks[(from ^ (n % 2)) as usize + ty.ahead(2 * (first + n / 2), 0) as usize];
            }
            if block.arch.producers > 0 {
                chip::sync_warp();
            } else {
                sync_cube();
            }
            #[unroll]
            for pair in first..end {
                let (one, other) =
                    (stored[2 * (pair - first) as usize], stored[2 * (pair - first) as usize + 1]);
                let mut parts = Array::<u32>::new(8usize);
                #[unroll]
                for i in 0..4usize {
                    let four = if i < 2 { select(swaps, other, one) } else { select(swaps, one, other) };
                    let both = split_pair(
                        float_of(four, 2 * i % 4),
                        float_of(four, 2 * i % 4 + 1),
                        true,
                        block.arch,
                    );
                    parts[i] = both.0;
                    parts[i + 4] = both.1;
                }
                if exists {
                    smem.chunks[to as usize + ty.ahead(2 * pair, 0) as usize] = chunk_of(&parts, 0usize);
                    smem.chunks[to as usize + ty.ahead(2 * pair + 1, 0) as usize] = chunk_of(&parts, 4usize);
                }
            }
        }
    }
}
