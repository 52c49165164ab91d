//! The two products on MFMA, 16 x 16 x 32 at a time.
//!
//! Both are computed transposed, so that a lane's scores are already the operand that the second needs.

use super::fragment::{Fragment, lane, warp_column, warp_row};
use super::native::native;
use super::tile::{Smem, chunk_at};
use crate::blueprint::Blueprint;
use crate::signature::Chunk;
use attn_spec::DType;
use cubecl::prelude::*;

pub const FRAGMENT: Fragment = Fragment { lanes: 64, rows: 1, run: 4, partners: 4, partner_stride: 16 };

native! {
    /// `sums[at..] += A B`, with eight elements of each operand in a lane.
    Cpp fn mfma(sums: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; at: usize, b_at: usize, dtype: DType) {
        let element = if dtype == DType::BF16 { "__bf16" } else { "_Float16" };
        format!(
            "{{ {element} __attribute__((ext_vector_type(8))) a, b; float __attribute__((ext_vector_type(4))) c; \
             __builtin_memcpy(&a, &$a[0], 16); __builtin_memcpy(&b, &$b[{b_at}], 16); __builtin_memcpy(&c, &$sums[{at}], 16); \
             c = __builtin_amdgcn_mfma_f32_16x16x32_{dtype}(a, b, c, 0, 0, 0); __builtin_memcpy(&$sums[{at}], &c, 16); }}"
        )
    }

    /// Sixteen lanes each name four elements of a 4 x 16 block, and each receives one of its columns.
    Cpp fn read_transposed(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, byte: u32; at: usize) {
        format!(
            "{{ typedef short four __attribute__((ext_vector_type(4))); \
             four x = __builtin_amdgcn_ds_read_tr16_b64_v4i16((__attribute__((address_space(3))) four*)((char*)$chunks + $byte)); \
             __builtin_memcpy(&$to[{at}], &x, 8); }}"
        )
    }

    Cpp fn permute(byte: u32, word: u32) -> u32 { "$out = __builtin_amdgcn_ds_bpermute($byte, $word);" }

    pub PureCpp fn exp2(x: f32) -> f32 { "$out = __builtin_amdgcn_exp2f($x);" }
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32) -> u32 {
    permute(((UNIT_POS_X % 64) ^ mask) * 4, word)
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
    let lane = lane(bp);
    let mut keys = Array::<u32>::new(4usize);
    let mut queries = Array::<u32>::new(4usize);
    #[unroll]
    for i in 0..scores.len() {
        scores[i] = 0.0;
    }
    #[unroll]
    for step in 0..bp.head_size.div_ceil(32) {
        let chunk = lane / 16 + step * 4;
        read(&mut queries, smem, chunk_at(q, warp_row(bp) + lane % 16, chunk, bp.queries()));
        #[unroll]
        for block in 0..bp.tiles.keys / 16 {
            read(&mut keys, smem, chunk_at(k, lane % 16 + block * 16, chunk, bp.keys()));
            mfma(scores, &keys, &queries, 4 * block as usize, 0usize, bp.compute_type());
        }
    }
}

#[cube]
pub fn values(sums: &mut Array<f32>, weights: &Array<u32>, smem: &Smem, v: u32, #[comptime] bp: Blueprint) {
    let lane = lane(bp);
    let mut columns = Array::<u32>::new(4usize);
    #[unroll]
    for step in 0..bp.tiles.keys / 32 {
        #[unroll]
        for block in 0..bp.warp_columns() / 16 {
            // A lane's eight weights are two runs of four keys, 16 apart, so V is read in that order.
            #[unroll]
            for half in 0..2u32 {
                let key = lane / 4 + (step * 32 + half * 16);
                let at = chunk_at(v, key, warp_column(bp) / 8 + lane % 4 / 2 + block * 2, bp.values());
                read_transposed(&mut columns, &smem.chunks, at * 16 + lane % 2 * 8, 2 * half as usize);
            }
            mfma(sums, &columns, weights, 4 * block as usize, 4 * step as usize, bp.compute_type());
        }
    }
}
