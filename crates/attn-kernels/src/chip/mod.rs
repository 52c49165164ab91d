//! All chip-specific code: a folder for each chip, with its description, instructions and table of tiles.

mod amd;
mod arch;
mod block;
mod coopmat;
mod dispatch;
mod gfx942;
mod gfx950;
mod hopper;
pub mod ieee;
mod native;
mod nvidia;
mod portable;
mod rdna;
mod sm80;

pub use {arch::*, block::*, dispatch::*};

// For chips with `producers` or `has_pdl`.
pub use hopper::{
    expanded_together, pdl::*, ring::*, roles::*, wgmma::WARPGROUP_ROWS, wgmma::await_products, wgmma::pin,
};
// For chips that `staggers`.
pub use {amd::opaque, gfx950::take_precedence};
// For chips with `matrices`.
pub use coopmat::product;
// For `fp8_products` that have a bank, or transpose their values.
pub use hopper::{f16_to_f32, fp8::transpose};
// For chips that `copies_anywhere`, `shares_lookups`, `has_prefetch` or `compares_three_integers`.
pub use nvidia::{broadcast, copy_to_word, copy_word, max_by_bits, peek, prefetch, sync_warp, uniform};
