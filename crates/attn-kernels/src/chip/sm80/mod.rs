//! NVIDIA from sm_80: `mma.sync`, `ldmatrix` and `cp.async`.

mod mma;
mod tiles;

pub use super::nvidia::*;
use super::{arch::Arch, block::Block};
use crate::layout::Swizzle;
use attn_spec::{Chip, Target};
use cubecl::prelude::*;
pub use mma::{pv, qk};

pub const SM80: Arch = Arch {
    name: "sm80",
    target: Target::Sm80,
    suits: |_| true,
    tiling: &tiles::TILING,
    has_wide_addresses: true,
    has_few_bindings: false,
    is_ieee: true,
    shares_writes_among_blocks: true,
    multiplies_f32: false,
    fp8_products: None,
    converts_fp8: false,
    rounds_bf16_slowly: false,
    comparison_chains: 4,
    compares_three_integers: false,
    has_independent_warps: true,
    has_scalar_registers: false,
    has_column_warps: true,
    divides_scores: false,
    staggers: false,
    may_cut_loops: false,
    copies_anywhere: true,
    holds_queries: false,
    holds_copies: |_| false,
    looks_ahead: true,
    has_tma: false,
    has_pdl: false,
    producers: 0,
    resident_threads: 256,
    shared_memories: 1,
    column_step: 32,
    swizzle: Swizzle::Banks32,
    fragment: |tiles, _| fragment(tiles),
    acc_order: None,
    scratch: |_, _, _| (0, 0),
};

pub const ARCHS: &[Arch] = &[
    Arch { name: "sm89", suits: |chip| matches!(chip, Chip::Nvidia(89..)), converts_fp8: true, ..SM80 },
    SM80,
];

#[cube]
pub fn sync_workers(#[comptime] _block: Block) {
    sync_cube();
}
