//! AMD RDNA 3 and 4: waves of 32, and WMMA. A multiprocessor is a work-group processor, as HIP counts them.

mod tiles;
mod wmma;

use super::native::native;
use super::{amd, arch::Arch, block::Block, portable};
use crate::layout::{Fragment, Smem, Swizzle};
pub use amd::convert::{pair, widen, widen_fp4};
pub use amd::{exp2, uniform};
use attn_spec::{Chip, Target};
use cubecl::{intrinsic, prelude::*};
pub use portable::{allow_all_registers, await_copies, commit_copies, increment, load_words, log2};
pub use portable::{reciprocal, store_half, sync_workers};
pub use wmma::{pv, qk};

const RDNA4: Arch = Arch {
    name: "rdna4",
    target: Target::Rdna,
    tiling: &tiles::TILING,
    holds_queries: false,
    holds_copies: |_, _| true,
    divides_scores: true,
    rounds_bf16_slowly: true,
    shared_memories: 2,
    fragment: |_, _| Fragment { lanes: 32, rows: 1, run: 8, partners: 2, partner_stride: 16 },
    acc_order: Some(amd::values::acc_order),
    ..amd::AMD
};
const RDNA3: Arch = Arch {
    name: "rdna3",
    suits: |chip| matches!(chip, Chip::Amd(name) if name.starts_with("gfx11")),
    swizzle: Swizzle::Banks32InTurns,
    ..RDNA4
};
pub const ARCHS: &[Arch] = &[RDNA3, RDNA4];

const LDS_BYTES: u32 = 64 << 10;

native! {
    Cpp fn any(flag: u32) -> u32 { "$out = __builtin_amdgcn_ballot_w32($flag != 0) != 0;" }

    /// The word of the lane 16 away.
    Cpp fn swap_halves(word: u32) -> u32 {
        "$out = __builtin_amdgcn_permlanex16($word, $word, 0x76543210, 0xfedcba98, false, false);"
    }
}

#[cube]
#[allow(unused_variables)]
pub fn declare_attention(#[comptime] block: Block) {
    intrinsic!(|scope| amd::declare_occupancy(scope, block, LDS_BYTES))
}

#[cube]
pub fn start_copy<T: CubePrimitive>(smem: &mut Smem, to: u32, source: &[T], at: usize, live: bool) {
    portable::start_copy::<T>(smem, to + UNIT_POS_X % 32, source, at, live);
}

#[cube]
pub fn may_hold_in_warp(condition: bool) -> bool {
    amd::expect_zero(any(condition as u32)) != 0
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, _smem: &Smem) -> u32 {
    if mask == 16 { swap_halves(word) } else { amd::permute(((UNIT_POS_X % 32) ^ mask) * 4, word) }
}
