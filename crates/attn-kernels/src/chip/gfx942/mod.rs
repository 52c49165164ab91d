//! AMD gfx942: waves of 64, and MFMA. It has little LDS and many registers, so those hold the queries and all loads
//! in flight.

mod mfma;
mod tiles;

use super::{amd, arch::Arch, block::Block, portable};
pub use amd::convert::{pair, widen, widen_fp4};
pub use amd::{exchange, exp2, may_hold_in_warp, uniform};
use attn_spec::Target;
use cubecl::{intrinsic, prelude::*};
pub use mfma::{pv, qk};
pub use portable::{allow_all_registers, await_copies, commit_copies, increment, load_words, log2};
pub use portable::{reciprocal, start_copy, store_half, sync_workers};

pub const ARCHS: &[Arch] = &[Arch {
    name: "gfx942",
    target: Target::Gfx942,
    tiling: &tiles::TILING,
    holds_copies: |_, _| true,
    rounds_bf16_slowly: true,
    acc_order: Some(amd::values::acc_order),
    ..amd::AMD
}];

const LDS_BYTES: u32 = 64 << 10;

#[cube]
#[allow(unused_variables)]
pub fn declare_attention(#[comptime] block: Block) {
    intrinsic!(|scope| amd::declare_occupancy(scope, block, LDS_BYTES))
}
