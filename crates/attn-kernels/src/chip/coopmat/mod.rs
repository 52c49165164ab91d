//! Cooperative matrices, through CubeCL's `cmma`. Which lane holds which element is the driver's secret, so scores and
//! probabilities pass through shared memory, and `acc` stays in matrices until it is rescaled or finished.
//!
//! A warp is the narrowest subgroup that the device may choose. One that is twice as wide multiplies for two warps.

mod metal;
mod panel;
mod products;
mod tiles;

use super::arch::Arch;
use super::portable::{self, WGPU};
use crate::abi::Tiles;
use crate::layout::{Fragment, Smem, Swizzle};
use attn_spec::{DType, Matrices, Target};
use cubecl::prelude::*;
pub use portable::{allow_all_registers, await_copies, commit_copies, declare_attention, exp2, increment};
pub use portable::{load_words, log2, pair, reciprocal, start_copy, store_half, sync_workers};
pub use portable::{widen, widen_fp4};
pub use products::{hold_matrices, product, pv, qk, scale_sums, start_item, take_sums};

const COOPMAT: Arch = Arch {
    name: "coopmat",
    target: Target::Coopmat,
    multiplies_f32: false,
    has_independent_warps: true,
    has_column_warps: true,
    holds_queries: true,
    holds_copies: |_, _| true,
    resident_threads: 512,
    shared_memories: 1,
    swizzle: Swizzle::Padded,
    scratch: |_, warps, _| (warps.down * warps.across * warps.rows * panel::PITCH, 0),
    ..WGPU
};
pub const ARCHS: &[Arch] = &[COOPMAT];

pub fn arch(matrices: Matrices) -> Option<Arch> {
    let sized = match matrices.lanes {
        [8, 8] => sized::<8, 1>(),
        [16, 32] => sized::<16, 2>(),
        [32, 32] => sized::<32, 1>(),
        [32, 64] => sized::<32, 2>(),
        _ => return None,
    };
    Some(Arch { matrices: Some(matrices), ..sized })
}

/// For warps of so many `LANES`, of which a subgroup may have so many `WARPS`.
fn sized<const LANES: u32, const WARPS: u32>() -> Arch {
    let fragment = |Tiles { warp_rows, .. }, _| Fragment {
        lanes: LANES,
        rows: 1,
        run: 8,
        partners: LANES / warp_rows,
        partner_stride: warp_rows,
    };
    Arch { tiling: const { &tiles::tiling::<LANES, WARPS>() }, fragment, ..COOPMAT }
}

#[cube]
pub fn may_hold_in_warp(condition: bool) -> bool {
    plane_any(condition)
}

/// That of the subgroup's first warp.
#[cube]
pub fn uniform(x: u32) -> u32 {
    plane_broadcast(x, 0u32)
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, _smem: &Smem) -> u32 {
    portable::exchange_in_subgroup(word, mask)
}

/// Rounding that is good enough for probabilities, but not for stored numbers: to f16 the driver's own, and to bf16, which
/// NVIDIA's would truncate, with ties upwards.
#[cube]
pub fn rough_pair(low: f32, high: f32, #[comptime] dtype: DType) -> u32 {
    if dtype == DType::BF16 {
        ((u32::reinterpret(low) + 0x8000) >> 16) | ((u32::reinterpret(high) + 0x8000) & 0xffff_0000u32)
    } else {
        u32::reinterpret(Vector::<half::f16, Const<2>>::cast_from(crate::abi::two(low, high)))
    }
}
