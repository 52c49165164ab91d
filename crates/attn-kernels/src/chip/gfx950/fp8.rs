//! The two products in e4m3: 32 x 32 x 64, on tiles that lie as they are stored.
//!
//! Warps of 16 rows have none. A read of V for 16 x 16 x 128 would take keys 16 apart, which share their banks.

use crate::abi::{Chunk, Tiles};
use crate::chip::amd::row_read;
use crate::chip::{arch::Fp8Products, block::Block, native::native};
use crate::layout::{Landing, RegisterTile, Smem, Tile, lane, warp_column};
use attn_spec::Config;
use cubecl::prelude::*;

/// The rows and columns of an MFMA, its depth, and the words of an operand in a lane.
const SIZE: u32 = 32;
const DEPTH: u32 = 64;
const WORDS: u32 = 8;

pub const PRODUCTS: Fp8Products = Fp8Products {
    suit: |tiles| tiles.warp_rows == SIZE && tiles.keys.is_multiple_of(DEPTH),
    values: Landing::Ready,
    have_bank: false,
    probs: probs::expand,
};

pub fn ideal(config: &Config, rows: usize) -> Tiles {
    let base = Tiles { warp_rows: SIZE, keys: DEPTH, stages: 2, ..Tiles::LEAST };
    match (rows, config.head_size.max(config.value_size)) {
        (..=16, _) => Tiles { rows: 32, column_warps: 2, ..base },
        (..=64, ..=128) => Tiles { rows: 64, ..base },
        (..=64, _) => Tiles { rows: 64, column_warps: 2, ..base },
        (_, ..=128) => Tiles { rows: 256, keys: 128, ..base },
        // These stages leave no room for a second block, which would halve the registers.
        _ => Tiles { rows: 128, stages: 4, ..base },
    }
}

native! {
    /// Adds `A B` to the `nth` block of `acc`. The zeros choose e4m3, and the form that has no scales.
    Cpp fn mfma(acc: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; nth: u32, b_at: u32) {
        let at = nth * SIZE * SIZE / 64;
        format!(
            "{{ int __attribute__((ext_vector_type(8))) a, b; float __attribute__((ext_vector_type(16))) c; \
             __builtin_memcpy(&a, &$a[0], sizeof a); __builtin_memcpy(&b, &$b[{b_at}], sizeof b); __builtin_memcpy(&c, &$acc[{at}], sizeof c); \
             c = __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, c, 0, 0, 0, 0, 0, 0); __builtin_memcpy(&$acc[{at}], &c, sizeof c); }}"
        )
    }

    /// Sixteen lanes each name eight elements of an 8 x 16 block, and each receives one of its columns.
    Cpp fn read_transposed(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, byte: u32; at: u32) {
        format!(
            "{{ typedef int two __attribute__((ext_vector_type(2))); \
             two x = __builtin_amdgcn_ds_read_tr8_b64_v2i32((__attribute__((address_space(3))) two*)((char*)$chunks + $byte)); \
             __builtin_memcpy(&$to[{at}], &x, 8); }}"
        )
    }

    /// It does not saturate. Each instruction keeps half of its register, and to start from `a`'s saves clearing one.
    PureCpp fn round_four(a: f32, b: f32, c: f32, d: f32) -> u32 {
        "$out = __builtin_amdgcn_cvt_pk_fp8_f32($c, $d, __builtin_amdgcn_cvt_pk_fp8_f32($a, $b, __builtin_bit_cast(int, $a), false), true);"
    }
}

#[cube]
fn probs(scores: &RegisterTile, #[comptime] n: usize) -> u32 {
    round_four(scores.data[4 * n], scores.data[4 * n + 1], scores.data[4 * n + 2], scores.data[4 * n + 3])
}

/// For held queries. An operand is two of a lane's chunks.
#[cube]
pub fn qk(scores: &mut RegisterTile, q: &Tile, k: &Tile, smem: &Smem, #[comptime] block: Block) {
    let keys = comptime![k.ty];
    let mut a = Array::<u32>::new(WORDS as usize);
    scores.clear();
    #[unroll]
    for step in 0..keys.columns.div_ceil(DEPTH) {
        let mut b = Array::<u32>::new(WORDS as usize);
        #[unroll]
        for i in 0..WORDS as usize {
            b[i] = smem.queries[q.held_chunk(2 * step, 64 / SIZE) + i];
        }
        #[unroll]
        for nth in 0..comptime![scores.per_row as u32 * 64 / (SIZE * SIZE)] {
            #[unroll]
            for half in 0..2u32 {
                let (row, chunk) = row_read(lane(block.warps), step % 2 * 2 + half, SIZE);
                let words = smem.chunks[(k.chunk(row, chunk) + keys.ahead(step / 2, nth * SIZE)) as usize];
                #[unroll]
                for i in 0..4usize {
                    a[4 * half as usize + i] = words.extract(i);
                }
            }
            mfma(&mut scores.data, &a, &b, nth, 0u32);
        }
    }
}

/// The (key, column) of V from which a lane names eight elements, in a read of 16 keys and a `block` of columns.
///
/// A lane's probabilities for those keys are two runs of four, eight apart.
#[cube]
fn value_read(lane: u32, #[comptime] block: u32) -> (u32, u32) {
    (lane / SIZE * 4 + lane % 16 / 8 * 8 + lane % 8 / 2, lane % SIZE / 16 * 16 + lane % 2 * 8 + block * SIZE)
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let values = comptime![v.ty];
    let mut columns = Array::<u32>::new(WORDS as usize);
    #[unroll]
    for step in 0..values.rows / DEPTH {
        #[unroll]
        for nth in 0..block.warps.columns / SIZE {
            let (key, column) = value_read(lane(block.warps), nth);
            let first = v.chunk(key, (warp_column(block.warps) + column) / 16) * 16 + column % 16;
            #[unroll]
            for read in 0..DEPTH / 16 {
                let byte = first + values.ahead(0, step * DEPTH + read * 16) * 16;
                read_transposed(&mut columns, &smem.chunks, byte, 2 * read);
            }
            mfma(&mut acc.data, &columns, probs, nth, WORDS * step);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chip::amd::tests::*;
    use crate::layout::Swizzle;

    /// An 8-byte read is served half a wave at a time. K is read as in 16 bits, which `lanes.rs` tests.
    fn value_reads_are_free(tile: Tile) -> bool {
        (0..256 / SIZE).all(|block| {
            let byte = |lane| {
                let (key, column) = value_read(lane, block);
                16 * tile.chunk(key, column / 16) + column % 16
            };
            fill_all_banks((0..32).map(byte), 8, 64) && fill_all_banks((32..64).map(byte), 8, 64)
        })
    }

    #[test]
    fn no_read_of_the_values_has_a_bank_conflict() {
        assert!(value_reads_are_free(tile(crate::chip::gfx950::ARCHS[0].swizzle)));
        assert!(!value_reads_are_free(tile(Swizzle::Banks32)));
    }
}
