//! NVIDIA from sm_80: `mma.sync`, `ldmatrix` and `cp.async`.

mod mma;
mod tiles;

pub use super::nvidia::*;
use super::{arch::Arch, block::Block};
use attn_spec::{Chip, Target};
use cubecl::prelude::*;
pub use mma::{pv, qk};

pub const SM80: Arch = Arch {
    name: "sm80",
    target: Target::Sm80,
    tiling: &tiles::TILING,
    has_wide_addresses: true,
    is_ieee: true,
    shares_writes_among_blocks: true,
    has_independent_warps: true,
    has_column_warps: true,
    copies_anywhere: true,
    looks_ahead: true,
    shares_lookups: true,
    has_prefetch: true,
    fragment: |tiles, _| fragment(tiles),
    ..Arch::PLAIN
};

pub const ARCHS: &[Arch] = &[
    Arch { name: "sm89", suits: |chip| matches!(chip, Chip::Nvidia(89..)), converts_fp8: true, ..SM80 },
    SM80,
];

#[cube]
pub fn sync_workers(#[comptime] _block: Block) {
    sync_cube();
}
