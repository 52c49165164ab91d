//! The two products: 16 x 16 x 32 for warps of 16 rows, and 32 x 32 x 16 for warps of 32.

use super::element_type;
use super::layout::{row_read, transposed_read};
use crate::arch::fragment::{lane, warp_column, warp_row};
use crate::arch::native::native;
use crate::arch::tile::{Smem, chunk_at};
use crate::blueprint::Blueprint;
use crate::signature::Chunk;
use attn_spec::DType;
use cubecl::prelude::*;

native! {
    /// Adds `A B` to a `block` of the sums. A lane holds eight elements of each operand, B's from `b[b_at]`.
    Cpp fn mfma(sums: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; block: u32, b_at: u32, size: u32, dtype: DType) {
        let (element, depth, registers) = (element_type(dtype), 512 / size, size * size / 64);
        let at = block * registers;
        format!(
            "{{ {element} __attribute__((ext_vector_type(8))) a, b; float __attribute__((ext_vector_type({registers}))) c; \
             __builtin_memcpy(&a, &$a[0], 16); __builtin_memcpy(&b, &$b[{b_at}], 16); __builtin_memcpy(&c, &$sums[{at}], sizeof c); \
             c = __builtin_amdgcn_mfma_f32_{size}x{size}x{depth}_{dtype}(a, b, c, 0, 0, 0); __builtin_memcpy(&$sums[{at}], &c, sizeof c); }}"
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
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    let size = bp.tiles.warp_rows;
    let mut keys = Array::<u32>::new(4usize);
    let mut queries = Array::<u32>::new(4usize);
    #[unroll]
    for i in 0..scores.len() {
        scores[i] = 0.0;
    }
    #[unroll]
    for step in 0..bp.head_size.div_ceil(512 / size) {
        // Panels and blocks of keys repeat the swizzle, so they are constant offsets.
        let (row, chunk) = row_read(lane(bp), step % (size / 8), size);
        let panel = step / (size / 8);
        read(
            &mut queries,
            smem,
            chunk_at(q, warp_row(bp) + row, chunk, bp.queries()) + panel * bp.queries().panel_size(),
        );
        let first = chunk_at(k, row, chunk, bp.keys());
        #[unroll]
        for block in 0..bp.tiles.keys / size {
            read(&mut keys, smem, first + (panel * bp.keys().panel_size() + block * size * 8));
            mfma(scores, &keys, &queries, block, 0u32, size, bp.keys().dtype);
        }
    }
}

#[cube]
pub fn values(sums: &mut Array<f32>, weights: &Array<u32>, smem: &Smem, v: u32, #[comptime] bp: Blueprint) {
    let size = bp.tiles.warp_rows;
    let depth = 512 / size;
    let mut columns = Array::<u32>::new(4usize);
    #[unroll]
    for step in 0..bp.tiles.keys / depth {
        #[unroll]
        for block in 0..bp.warp_columns() / size {
            #[unroll]
            for half in 0..2u32 {
                let (key, column) = transposed_read(lane(bp), half, block, size);
                let first = chunk_at(v, key, (warp_column(bp) + column) / 8, bp.values());
                read_transposed(
                    &mut columns,
                    &smem.chunks,
                    first * 16 + column % 8 * 2 + step * depth * 128,
                    2 * half,
                );
            }
            mfma(sums, &columns, weights, block, 4 * step, size, bp.values().dtype);
        }
    }
}
