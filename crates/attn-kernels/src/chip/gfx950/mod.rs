//! AMD gfx950: waves of 64, MFMA, and loads that go straight from global memory to LDS.

mod fp8;
mod lanes;
mod mfma;
mod tiles;

use super::native::{native, preamble};
use super::{amd, arch::Arch, block::Block, portable};
use crate::abi::{Chunk, number};
use crate::layout::{Landing, Smem, Swizzle, ThreadMap};
use amd::round_pair;
pub use amd::{exp2, may_hold_in_warp, uniform};
use attn_spec::{DType, Target};
use cubecl::{intrinsic, prelude::*};
pub use mfma::{pv, qk};
pub use portable::{allow_all_registers, commit_copies, increment, load_words, log2};
pub use portable::{reciprocal, store_half, sync_workers};

pub const ARCHS: &[Arch] = &[Arch {
    name: "gfx950",
    target: Target::Gfx950,
    tiling: &tiles::TILING,
    fp8_products: Some(fp8::PRODUCTS),
    converts_fp8: true,
    divides_scores: true,
    staggers: true,
    holds_copies: |landing, _| landing == Landing::Expanded,
    swizzle: Swizzle::Banks64,
    ..amd::AMD
}];

const LDS_BYTES: u32 = 160 << 10;
/// The largest count that `s_waitcnt` can name.
const MAX_VMCNT: u32 = 63;

native! {
    /// Each lane's 16 bytes land after those of the lane before, from the wave's `byte`. A lane that is
    /// not `live` loads zeros instead of sitting out, so that every wave issues the same number of loads.
    ///
    /// This is assembly because, after the builtin, the compiler waits for the load before any read of LDS.
    Cpp fn load_to_lds<T>(chunks: &Shared<[Chunk]>, byte: u32, source: &[T], at: usize, live: u32) {
        "{ const void* from = $live ? (const void*)($source + $at) : attn_zeros; \
         unsigned to = __builtin_amdgcn_readfirstlane((unsigned)(size_t)(__attribute__((address_space(3))) char*)$chunks + $byte); \
         asm volatile(\"s_nop 0\\n global_load_lds_dwordx4 %1, off\" :: \"{m0}\"(to), \"v\"(from) : \"memory\"); }"
    }

    Cpp fn await_loads(; pending: u32) { format!("asm volatile(\"s_waitcnt vmcnt({pending})\" ::: \"memory\");") }

    /// Whether this wave goes first when it and another of its SIMD can both issue. No instruction is moved across this.
    pub Cpp fn take_precedence(; takes: bool) { format!("__builtin_amdgcn_sched_barrier(0); __builtin_amdgcn_s_setprio({}); __builtin_amdgcn_sched_barrier(0);", u32::from(takes)) }

    /// The word of the lane 16 or 32 away. A swap of two copies leaves that in one of them, and the lane's own in the other.
    Cpp fn swap_lanes(word: u32; distance: u32) -> u32 {
        format!("{{ auto two = __builtin_amdgcn_permlane{distance}_swap($word, $word, false, false); $out = two[0] ^ two[1] ^ $word; }}")
    }

    PureCpp fn e4m3_pair(low: f32, high: f32) -> u32 {
        // The instruction turns overflow into NaN, and the clamp turns NaN into -448.
        let [low, high] = ["$low", "$high"].map(|x| format!("__builtin_amdgcn_fmed3f({x}, 448.0f, -448.0f)"));
        format!(
            "{{ unsigned nans = ($low != $low ? 0xffu : 0) | ($high != $high ? 0xff00u : 0); \
             $out = (__builtin_amdgcn_cvt_pk_fp8_f32({low}, {high}, 0, false) & ~nans) | (nans & 0x7f7f); }}"
        )
    }

    /// The e2m1 code numbered `index` in a word.
    PureCpp fn fp4(word: u32; index: u32) -> f32 {
        format!("$out = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4($word, 1.0f, {})[{}];", index / 2, index % 2)
    }

    PureCpp fn widen_fp8(word: u32; half: u32, from: DType, to: DType) -> u32 {
        let from = if from == DType::E4M3 { "fp8" } else { "bf8" };
        format!("$out = __builtin_bit_cast(unsigned, __builtin_amdgcn_cvt_scalef32_pk_{to}_{from}($word, 1.0f, {}));", half == 1)
    }
}

/// Declares the zeros that stand in for unreadable rows, and budgets registers for the planned occupancy.
#[cube]
#[allow(unused_variables)]
pub fn declare_attention(#[comptime] block: Block) {
    intrinsic!(|scope| {
        preamble(scope, "alignas(16) static __device__ const unsigned attn_zeros[4] = {};");
        amd::declare_occupancy(scope, block, LDS_BYTES);
    })
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &Smem) -> u32 {
    if mask == 16 || mask == 32 { swap_lanes(word, mask) } else { amd::exchange(word, mask, smem) }
}

#[cube]
pub fn start_copy<T: CubePrimitive>(smem: &Smem, to: u32, source: &[T], at: usize, live: bool) {
    load_to_lds::<T>(&smem.chunks, to * 16, source, at, live as u32);
}

/// The loads that every wave issues for the tiles in flight. Any other load only makes a wait safer.
fn loads_in_flight(block: Block) -> u32 {
    let loads: u32 = block.copied_tiles().into_iter().map(|ty| ThreadMap::copying(ty).whole_accesses()).sum();
    ((block.tiles.stages - 1) * loads).min(MAX_VMCNT)
}

/// The chip counts loads, not groups of them, so near the end of an item it must wait for all.
#[cube]
pub fn await_copies(all_stages_in_flight: bool, #[comptime] block: Block) {
    if all_stages_in_flight {
        await_loads(comptime![loads_in_flight(block)]);
    } else {
        await_loads(0u32);
    }
}

#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] _arch: Arch) -> u32 {
    match dtype {
        DType::E5M2 => number::pair(low, high, dtype),
        DType::E4M3 => e4m3_pair(low, high),
        _ => round_pair(low, high, dtype),
    }
}

#[cube]
pub fn widen(
    word: u32,
    #[comptime] half: u32,
    #[comptime] from: DType,
    #[comptime] to: DType,
    #[comptime] _arch: Arch,
) -> u32 {
    widen_fp8(word, half, from, to)
}

#[cube]
pub fn widen_fp4(
    word: u32,
    #[comptime] byte: u32,
    scale: u32,
    #[comptime] to: DType,
    #[comptime] _arch: Arch,
) -> u32 {
    let scale = number::element(scale, 0u32, DType::E4M3);
    round_pair(fp4(word, 2 * byte) * scale, fp4(word, 2 * byte + 1) * scale, to)
}
