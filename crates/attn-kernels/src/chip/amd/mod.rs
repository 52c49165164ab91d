//! What AMD's chips have in common, and those with MFMA. A warp of `size` rows multiplies blocks of `size` x `size`.
//!
//! Both products are computed transposed, so a lane's scores are already the operand that the second needs.

pub mod convert;
pub mod values;

use super::native::{native, preamble};
use super::{arch::Arch, block::Block};
use crate::abi::{Chunk, Tiles};
use crate::layout::{Fragment, RegisterTile, Smem, Tile, lane};
use attn_spec::DType;
use cubecl::prelude::*;

const SIMDS: u32 = 4;
/// The MFMAs by which operands are read ahead, to cover the latency of LDS. Those of 16 rows are half as long.
pub fn lead(size: u32) -> u32 {
    if size == 32 { 3 } else { 5 }
}

pub const AMD: Arch = Arch {
    has_wide_addresses: true,
    is_ieee: true,
    shares_writes_among_blocks: true,
    has_independent_warps: true,
    has_scalar_registers: true,
    has_column_warps: true,
    holds_queries: true,
    comparison_chains: 1,
    resident_threads: 512,
    fragment: |tiles, _| fragment(tiles),
    ..Arch::PLAIN
};

/// A lane holds one row, in runs of four columns.
pub fn fragment(tiles: Tiles) -> Fragment {
    Fragment { lanes: 64, rows: 1, run: 4, partners: 64 / tiles.warp_rows, partner_stride: tiles.warp_rows }
}

pub fn element_type(dtype: DType) -> &'static str {
    if dtype == DType::BF16 { "__bf16" } else { "_Float16" }
}

/// An instruction, which takes so many `words` of each operand from a lane.
#[derive(Clone, Copy)]
pub struct Mfma {
    pub size: u32,
    pub words: u32,
    pub dtype: DType,
}

native! {
    /// Adds `A B` to the `nth` block of `acc`. The operands start at `a[a_at]` and `b[b_at]`.
    pub Cpp fn mfma(acc: &mut Array<f32>, a: &Array<u32>, b: &Array<u32>; nth: u32, a_at: u32, b_at: u32, op: Mfma) {
        let Mfma { size, words, dtype } = op;
        let (element, name) = match (words, dtype) {
            (2, DType::BF16) => ("short", "bf16_1k".into()),
            (2, _) => (element_type(dtype), dtype.to_string()),
            _ => (element_type(dtype), format!("_{dtype}")),
        };
        let (elements, registers) = (2 * words, size * size / 64);
        let (depth, at) = (elements * 64 / size, nth * registers);
        format!(
            "{{ {element} __attribute__((ext_vector_type({elements}))) a, b; float __attribute__((ext_vector_type({registers}))) c; \
             __builtin_memcpy(&a, &$a[{a_at}], sizeof a); __builtin_memcpy(&b, &$b[{b_at}], sizeof b); __builtin_memcpy(&c, &$acc[{at}], sizeof c); \
             c = __builtin_amdgcn_mfma_f32_{size}x{size}x{depth}{name}(a, b, c, 0, 0, 0); __builtin_memcpy(&$acc[{at}], &c, sizeof c); }}"
        )
    }

    /// Reads the chunk that lies so many `ahead` of a `byte` of a `tile` into `to[at..]`.
    Cpp fn read(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, tile: u32, byte: u32; ahead: u32, at: u32) {
        format!("__builtin_memcpy(&$to[{at}], __builtin_assume_aligned((char*)$chunks + $tile + $byte + {}, 16), 16);", 16 * ahead)
    }

    pub Cpp fn permute(byte: u32, word: u32) -> u32 { "$out = __builtin_amdgcn_ds_bpermute($byte, $word);" }

    /// The first lane's `x`, in a scalar register. A load at such an index does not wait for the copies ahead of it.
    pub Cpp fn uniform(x: u32) -> u32 { "$out = __builtin_amdgcn_readfirstlane($x);" }

    Cpp fn any(flag: u32) -> u32 { "$out = __builtin_amdgcn_ballot_w64($flag != 0) != 0;" }

    /// The same scalar, of which the compiler then knows nothing.
    pub Cpp fn opaque(x: u32) -> u32 { "$out = __builtin_amdgcn_readfirstlane($x); asm volatile(\"\" : \"+s\"($out));" }

    /// A branch of its own is how the hint survives being stored in a variable.
    pub Cpp fn expect_zero(flag: u32) -> u32 { "$out = 0; if (__builtin_expect($flag != 0, 0)) { $out = 1; asm volatile(\"\"); }" }

    /// The compiler moves no instruction across this, or only MFMAs. Left to itself, it reads each operand only when it is needed.
    pub Cpp fn keep_order(; but_for_mfmas: bool) { format!("__builtin_amdgcn_sched_barrier({});", 8 * u32::from(but_for_mfmas)) }

    pub PureCpp fn exp2(x: f32) -> f32 { "$out = __builtin_amdgcn_exp2f($x);" }

    /// Two 16-bit elements.
    pub PureCpp fn round_pair(low: f32, high: f32; dtype: DType) -> u32 {
        let element = element_type(dtype);
        format!("{{ {element} __attribute__((ext_vector_type(2))) two = {{({element})$low, ({element})$high}}; __builtin_memcpy(&$out, &two, 4); }}")
    }
}

/// Budgets registers for the blocks that a compute unit with `lds_bytes` is planned to hold.
pub fn declare_occupancy(scope: &Scope, block: Block, lds_bytes: u32) {
    let waves_per_simd =
        (block.resident_blocks(lds_bytes) * block.threads()).div_ceil(SIMDS * block.warps.fragment.lanes);
    let bounds = format!("amdgpu_flat_work_group_size(1, n), amdgpu_waves_per_eu({waves_per_simd})");
    preamble(
        scope,
        &format!("#undef __launch_bounds__\n#define __launch_bounds__(n) __attribute__(({bounds}))"),
    );
}

#[cube]
pub fn may_hold_in_warp(condition: bool) -> bool {
    expect_zero(any(condition as u32)) != 0
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, _smem: &Smem) -> u32 {
    permute(((UNIT_POS_X % 64) ^ mask) * 4, word)
}

/// The (row, chunk) of Q or K that a lane reads whole, at a `step` along the head.
#[cube]
pub fn row_read(lane: u32, #[comptime] step: u32, #[comptime] size: u32) -> (u32, u32) {
    (lane % size, lane / size + step * (64 / size))
}

/// `qk` with instructions that take `words` of a chunk each. Any order along the head will do, if Q and K share it.
#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &Smem,
    #[comptime] adds: bool,
    #[comptime] words: u32,
    #[comptime] block: Block,
) {
    let (queries, keys, size) = comptime![(q.ty, k.ty, block.warps.rows)];
    let op = comptime![Mfma { size, words, dtype: keys.dtype }];
    let blocks = comptime![scores.per_row as u32 * 64 / (size * size)];
    let (count, lead) = comptime![(queries.columns.div_ceil(512 / size) * blocks, lead(size))];
    let (tile, relative) = located(k);
    let mut operands = Array::<u32>::new(4 * count as usize);
    if !adds {
        scores.clear();
    }
    #[unroll]
    for n in 0..count + lead {
        if n < count {
            let (row, chunk) = row_read(lane(block.warps), n / blocks % (size / 8), size);
            let ahead = keys.ahead(n / blocks / (size / 8), n % blocks * size);
            read(&mut operands, &smem.chunks, tile, 16 * relative.chunk(row, chunk), ahead, 4 * n);
            keep_order(n < lead);
        }
        if n >= lead {
            let held = comptime![(n - lead) / blocks];
            let mut b = Array::<u32>::new(4usize);
            #[unroll]
            for i in 0..4usize {
                b[i] = smem.queries[q.held_chunk(held, 64 / size) + i];
            }
            #[unroll]
            for part in 0..4 / words {
                mfma(
                    &mut scores.data,
                    &operands,
                    &b,
                    (n - lead) % blocks,
                    4 * (n - lead) + part * words,
                    part * words,
                    op,
                );
            }
        }
    }
}

/// A tile's first byte as a scalar, and the tile as if it started at 0. A lane's places in it then need no more
/// than a sum to follow it from stage to stage.
#[cube]
pub fn located(tile: &Tile) -> (u32, Tile) {
    (uniform(16 * tile.start), Tile { start: 0u32, ty: comptime![tile.ty] })
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::abi::Format;
    use crate::layout::{Landing, Operand, Swizzle, TileType};
    use std::collections::HashSet;

    pub fn tile(swizzle: Swizzle) -> Tile {
        let ty = TileType {
            operand: Operand::Keys,
            dtype: DType::BF16,
            rows: 256,
            columns: 576,
            padding: None,
            panels: 9,
            spread: 1,
            swizzle,
            stored: Format::new(DType::BF16),
            landing: Landing::Ready,
            loaders: 256,
            row_loaders: 8,
            is_held: false,
        };
        Tile { start: 0, ty }
    }

    /// Whether reads of `width` bytes at these places touch each of the `banks` exactly once.
    pub fn fill_all_banks(bytes: impl Iterator<Item = u32>, width: u32, banks: u32) -> bool {
        bytes
            .flat_map(|byte| (0..width / 4).map(move |word| (byte / 4 + word) % banks))
            .collect::<HashSet<_>>()
            .len()
            == banks as usize
    }
}
