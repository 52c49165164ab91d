//! The two products: 16 x 16 x 32 for warps of 16 rows, and 32 x 32 x 16 for warps of 32.

use super::lanes::{row_read, transposed_read};
use crate::abi::Chunk;
use crate::chip::{block::Block, native::native};
use crate::layout::{RegisterTile, Smem, Tile, lane, warp_column, warp_row};
use attn_spec::DType;
use cubecl::prelude::*;

pub fn element_type(dtype: DType) -> &'static str {
    if dtype == DType::BF16 { "__bf16" } else { "_Float16" }
}

native! {
    /// Adds `A B` to the `nth` columns of `acc`. A lane holds eight elements of each operand, B's from `b[b_at]`.
    Cpp fn mfma(acc: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; nth: u32, b_at: u32, size: u32, dtype: DType) {
        let (element, depth, registers) = (element_type(dtype), 512 / size, size * size / 64);
        let at = nth * registers;
        format!(
            "{{ {element} __attribute__((ext_vector_type(8))) a, b; float __attribute__((ext_vector_type({registers}))) c; \
             __builtin_memcpy(&a, &$a[0], 16); __builtin_memcpy(&b, &$b[{b_at}], 16); __builtin_memcpy(&c, &$acc[{at}], sizeof c); \
             c = __builtin_amdgcn_mfma_f32_{size}x{size}x{depth}_{dtype}(a, b, c, 0, 0, 0); __builtin_memcpy(&$acc[{at}], &c, sizeof c); }}"
        )
    }

    /// Sixteen lanes each name four elements of a 4 x 16 block, and each receives one of its columns.
    Cpp fn read_transposed(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, byte: u32; at: u32) {
        format!(
            "{{ typedef short four __attribute__((ext_vector_type(4))); \
             four x = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) four*)((char*)$chunks + $byte)); \
             __builtin_memcpy(&$to[{at}], &x, 8); }}"
        )
    }
}

#[cube]
fn read(to: &mut Array<u32>, smem: &Smem, at: u32) {
    let chunk = smem.chunks[at as usize];
    #[unroll]
    for i in 0..4usize {
        to[i] = chunk.extract(i);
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
    let (queries, keys, size) = comptime![(q.ty, k.ty, block.warps.rows)];
    let mut a = Array::<u32>::new(4usize);
    let mut b = Array::<u32>::new(4usize);
    if !adds {
        scores.clear();
    }
    #[unroll]
    for step in 0..queries.columns.div_ceil(512 / size) {
        let (row, chunk) = row_read(lane(block.warps), step % (size / 8), size);
        let panel = step / (size / 8);
        read(&mut b, smem, q.chunk(warp_row(block.warps) + row, chunk) + queries.ahead(panel, 0));
        let first = k.chunk(row, chunk);
        #[unroll]
        for nth in 0..keys.rows / size {
            read(&mut a, smem, first + keys.ahead(panel, nth * size));
            mfma(&mut scores.data, &a, &b, nth, 0u32, size, keys.dtype);
        }
    }
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, size) = comptime![(v.ty, block.warps.rows)];
    let depth = 512 / size;
    let mut columns = Array::<u32>::new(4usize);
    #[unroll]
    for step in 0..values.rows / depth {
        #[unroll]
        for nth in 0..block.warps.columns / size {
            #[unroll]
            for half in 0..2u32 {
                let (key, column) = transposed_read(lane(block.warps), half, nth, size);
                let first = v.chunk(key, (warp_column(block.warps) + column) / 8);
                let byte = first * 16 + column % 8 * 2 + values.ahead(0, step * depth) * 16;
                read_transposed(&mut columns, &smem.chunks, byte, 2 * half);
            }
            mfma(&mut acc.data, &columns, probs, nth, 4 * step, size, values.dtype);
        }
    }
}
