//! The two products, in blocks of 16 x 16 x 16. Both are computed transposed, as with MFMA.
//!
//! On RDNA 4 each half of a wave gives eight elements of the depth, and gets eight neighbouring rows of the result. On RDNA 3
//! both give all sixteen, and get every other row.
//!
//! Left to itself, the compiler reads the operands of many steps at once, puts off the products, and spills.

use super::{RDNA3, swap_halves};
use crate::chip::amd::convert::halves;
use crate::chip::amd::values::{first_column, read_words, width};
use crate::chip::{amd::keep_order, arch::Arch, block::Block, native::native};
use crate::layout::{RegisterTile, Smem, Tile, lane_row, part, warp_column};
use attn_spec::DType;
use cubecl::prelude::*;

/// The eights of the depth that a lane gives.
fn eights(arch: Arch) -> u32 {
    if arch == RDNA3 { 2 } else { 1 }
}

native! {
    /// Adds `A B` to the `nth` block of `acc`.
    Cpp fn wmma(acc: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; nth: u32, dtype: DType, arch: Arch) {
        let (element, elements) = (if dtype == DType::BF16 { "short" } else { "_Float16" }, 8 * eights(arch));
        let (suffix, at) = (if arch == RDNA3 { "" } else { "_gfx12" }, 8 * nth);
        format!(
            "{{ {element} __attribute__((ext_vector_type({elements}))) a, b; float __attribute__((ext_vector_type(8))) c; \
             __builtin_memcpy(&a, &$a[0], sizeof a); __builtin_memcpy(&b, &$b[0], sizeof b); __builtin_memcpy(&c, &$acc[{at}], sizeof c); \
             c = __builtin_amdgcn_wmma_f32_16x16x16_{dtype}_w32{suffix}(a, b, c); asm volatile(\"\" : \"+v\"(c)); \
             __builtin_memcpy(&$acc[{at}], &c, sizeof c); }}"
        )
    }
}

/// The (partner, register) that gets the row of A which this lane gives.
#[cube]
fn receiver(#[comptime] arch: Arch) -> (u32, u32) {
    let row = UNIT_POS_X % 16;
    let in_turns = comptime![arch == RDNA3];
    (if in_turns { row % 2 } else { row / 8 }, if in_turns { row / 2 } else { row % 8 })
}

/// The first of the eights in a step of the depth that this lane gives.
#[cube]
fn first_eight(#[comptime] block: Block) -> u32 {
    if comptime![block.arch == RDNA3] { 0u32.runtime() } else { part(block.warps) }
}

/// This lane's words of a row of Q or K, which lies so many `later_rows` after `row`.
#[cube]
fn read_step(
    tile: &Tile,
    row: u32,
    #[comptime] later_rows: u32,
    #[comptime] step: u32,
    smem: &Smem,
    #[comptime] block: Block,
) -> Array<u32> {
    let (eights, ahead) = comptime![(eights(block.arch), tile.ty.ahead(step / 4, later_rows) as usize)];
    let mut words = Array::<u32>::new(4 * eights as usize);
    #[unroll]
    for n in 0..eights {
        let chunk = tile.chunk(row, first_eight(block) + comptime![step % 4 * 2 + n]) as usize;
        read_words(&mut words, &smem.chunks, chunk + ahead, 0u32, 4 * n, 4u32);
    }
    words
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
    let (partner, register) = receiver(block.arch);
    if !adds {
        scores.clear();
    }
    #[unroll]
    for step in 0..comptime![q.ty.columns.div_ceil(16)] {
        let queries = read_step(q, lane_row(0usize, block.warps), 0u32, step, smem, block);
        #[unroll]
        for nth in 0..comptime![scores.per_row as u32 / 8] {
            let keys = read_step(k, 8 * partner + register, 16 * nth, step, smem, block);
            wmma(&mut scores.data, &keys, &queries, nth, comptime![k.ty.dtype], block.arch);
        }
        keep_order(false);
    }
}

/// The probabilities that this lane gives for a step of 16 keys.
#[cube]
fn probs_of(probs: &Array<u32>, #[comptime] step: u32, #[comptime] block: Block) -> Array<u32> {
    let mut words = Array::<u32>::new(comptime![4 * eights(block.arch) as usize]);
    #[unroll]
    for i in 0..4usize {
        let own = probs[4 * step as usize + i];
        if comptime![block.arch == RDNA3] {
            let (other, is_first) = (swap_halves(own), part(block.warps) == 0);
            words[i] = select(is_first, own, other);
            words[i + 4] = select(is_first, other, own);
        } else {
            words[i] = own;
        }
    }
    words
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, warps, keys) = comptime![(v.ty, block.warps, 8 * eights(block.arch))];
    let (partner, register) = receiver(block.arch);
    let mut rows = Array::<u32>::new(2 * keys as usize);
    let mut column = Array::<u32>::new(keys as usize / 2);
    #[unroll]
    for step in 0..values.rows / 16 {
        let weights = probs_of(probs, step, block);
        #[unroll]
        for group in 0..warps.columns.div_ceil(64) {
            let (width, ahead) = comptime![(width(warps, group), values.ahead(group, 16 * step) as usize)];
            let at = warp_column(warps) + first_column(partner, register, width, warps.fragment);
            #[unroll]
            for key in 0..keys {
                let chunk = v.chunk(8 * first_eight(block) + key, at / 8) as usize;
                read_words(&mut rows, &smem.chunks, chunk + ahead, at % 8 / 2, 2 * key, width / 2);
            }
            #[unroll]
            for nth in 0..width {
                #[unroll]
                for pair in 0..keys as usize / 2 {
                    let word = 4 * pair + nth as usize / 2;
                    column[pair] = halves(rows[word], rows[word + 2], nth % 2);
                }
                wmma(&mut acc.data, &column, &weights, 4 * group + nth, values.dtype, block.arch);
            }
            keep_order(false);
        }
    }
}
