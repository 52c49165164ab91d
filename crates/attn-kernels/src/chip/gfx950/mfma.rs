//! The two products: 16 x 16 x 32 for warps of 16 rows, and 32 x 32 x 16 for warps of 32.

use super::{fp8, lanes::transposed_read};
use crate::abi::Chunk;
use crate::chip::amd::{self, Mfma, keep_order, lead, located, mfma};
use crate::chip::{block::Block, native::native};
use crate::layout::{RegisterTile, Smem, Tile, lane, warp_column};
use cubecl::prelude::*;

/// The words of an operand in a lane.
const WORDS: u32 = 4;

native! {
    /// Sixteen lanes each name four elements of a 4 x 16 block, and each receives one of its columns.
    Cpp fn read_transposed(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, tile: u32, byte: u32; ahead: u32, at: u32) {
        format!(
            "{{ typedef short four __attribute__((ext_vector_type(4))); \
             four x = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) four*)((char*)$chunks + $tile + $byte + 16 * {ahead})); \
             __builtin_memcpy(&$to[{at}], &x, 8); }}"
        )
    }
}

#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &Smem,
    #[comptime] adds: bool,
    #[comptime] block: Block,
) {
    if comptime![k.ty.dtype.is_fp8()] {
        fp8::qk(scores, q, k, smem, block);
    } else {
        amd::qk(scores, q, k, smem, adds, WORDS, block);
    }
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    if comptime![v.ty.dtype.is_fp8()] {
        fp8::pv(acc, probs, v, smem, block);
    } else {
        wide_pv(acc, probs, v, smem, block);
    }
}

#[cube]
fn wide_pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, size) = comptime![(v.ty, block.warps.rows)];
    let (op, depth) = comptime![(Mfma { size, words: WORDS, dtype: values.dtype }, 512 / size)];
    let (blocks, in_panel) = (block.warps.columns / size, 64 / size);
    let (count, lead) = comptime![(values.rows / depth * blocks, lead(size))];
    let (tile, relative) = located(v);
    let mut operands = Array::<u32>::new(4 * count as usize);
    #[unroll]
    for n in 0..count + lead {
        if n < count {
            #[unroll]
            for half in 0..2u32 {
                let (key, column) = transposed_read(lane(block.warps), half, n % blocks % in_panel, size);
                let byte = 16 * relative.chunk(key, (warp_column(block.warps) + column) / 8) + column % 8 * 2;
                let ahead = values.ahead(n % blocks / in_panel, n / blocks * depth);
                read_transposed(&mut operands, &smem.chunks, tile, byte, ahead, 4 * n + 2 * half);
            }
            keep_order(n < lead);
        }
        if n >= lead {
            mfma(
                &mut acc.data,
                &operands,
                probs,
                (n - lead) % blocks,
                4 * (n - lead),
                (n - lead) / blocks * WORDS,
                op,
            );
        }
    }
}
