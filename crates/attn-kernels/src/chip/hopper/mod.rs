//! sm_90a: asynchronous products and copies, and the barriers between producer and consumer warpgroups.

pub mod fp8;
pub mod pdl;
pub mod ring;
pub mod roles;
mod tiles;
pub mod wgmma;

pub use super::nvidia::*;
use super::{arch::Arch, sm80::SM80};
use attn_spec::Target;
pub use roles::sync_consumers as sync_workers;
pub use tiles::expanded_together;
pub use wgmma::{pv, qk};

pub const ARCHS: &[Arch] = &[Arch {
    name: "hopper",
    target: Target::Hopper,
    tiling: &tiles::TILING,
    converts_fp8: true,
    compares_three_integers: true,
    fp8_products: Some(fp8::PRODUCTS),
    has_tma: true,
    has_pdl: true,
    producers: roles::WARPGROUP,
    column_step: wgmma::PANEL_COLUMNS,
    scratch: |tiles, _, _| (ring::barrier_chunks(tiles), 0),
    ..SM80
}];
