//! Plain CubeCL, which relies only on what WGSL promises: no subgroups, narrow types or 64-bit integers. A "warp" is only
//! a numbering, and lanes meet through shared memory.

mod products;

use super::arch::{Arch, Tiling, column_warps};
use super::block::Block;
use crate::abi::number::{self, Narrow, decode, element};
use crate::abi::{Chunk, Tiles};
use crate::layout::{Fragment, Smem, Swizzle};
use attn_spec::{Config, DType, Target};
use cubecl::prelude::*;
pub use products::{pv, qk};

pub const ARCHS: &[Arch] = &[Arch {
    name: "portable",
    target: Target::Portable,
    suits: |_| true,
    tiling: &Tiling { ideal, last_resorts, warp_rows: &[4, 8, 16], ..Tiling::PLAIN },
    has_wide_addresses: false,
    is_ieee: false,
    shares_writes_among_blocks: false,
    multiplies_f32: true,
    fp8_products: None,
    converts_fp8: false,
    rounds_bf16_slowly: false,
    comparison_chains: 4,
    compares_three_integers: false,
    has_independent_warps: false,
    has_scalar_registers: false,
    divides_scores: false,
    staggers: false,
    may_cut_loops: true,
    copies_anywhere: false,
    holds_queries: false,
    holds_copies: |_| false,
    looks_ahead: false,
    has_tma: false,
    has_pdl: false,
    producers: 0,
    resident_threads: 256,
    shared_memories: 1,
    column_step: 32,
    swizzle: Swizzle::Banks32,
    fragment,
    acc_order: None,
    // Partners share their probabilities in the chunks, and exchange through the words.
    scratch: |tiles, warps, keys| (tiles.rows * warps.across * keys.chunks(tiles.keys), warps.threads()),
}];

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    if rows <= 16 || config.value_size > 256 {
        Tiles { rows: 16, keys: 32, column_warps: column_warps(config), ..Tiles::LEAST }
    } else {
        Tiles { rows: 64, keys: 32, ..Tiles::LEAST }
    }
}

/// For wide heads in the 16 or 32 KiB of a small GPU.
fn last_resorts(config: &Config) -> Vec<Tiles> {
    let tiles = |(rows, keys)| Tiles { rows, warp_rows: rows, keys, ..ideal(config, 1, 0) };
    [(16, 16), (16, 8), (8, 8), (4, 8)].map(tiles).into()
}

/// Four lanes share a row, or fewer where a tile has no eight keys for each.
fn fragment(tiles: Tiles) -> Fragment {
    let partners = (tiles.keys / 8).min(4);
    Fragment { lanes: tiles.warp_rows * partners, rows: 1, run: 8, partners, partner_stride: 1 }
}

/// Once a thread has used up Mesa's software Vulkan's allowance of iterations, each of its loops runs only once. This
/// one should run twice: a grid's third axis is always 1, but is no constant.
#[cube]
pub fn cuts_loops() -> bool {
    let mut laps = 1u32;
    for _ in 0..2 * CUBE_COUNT_Z {
        laps *= 3;
    }
    laps != 9
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &mut Smem) -> u32 {
    smem.words[1 + UNIT_POS_X as usize] = word;
    sync_cube();
    let theirs = smem.words[1 + (UNIT_POS_X ^ mask) as usize];
    sync_cube();
    theirs
}

#[cube]
pub fn start_copy<T: CubePrimitive>(smem: &mut Smem, to: u32, source: &[T], at: usize, live: bool) {
    smem.chunks[to as usize] = select(live, Chunk::reinterpret(source[at]), Chunk::new(0u32));
}

#[cube]
pub fn load_words(to: &mut Array<u32>, words: &[u32], at: usize) {
    #[unroll]
    for i in 0..to.len() {
        to[i] = words[at + i];
    }
}

#[cube]
pub fn commit_copies() {}

#[cube]
pub fn await_copies(_all_stages_in_flight: bool, #[comptime] _block: Block) {}

#[cube]
pub fn allow_all_registers() {}

#[cube]
pub fn declare_attention(#[comptime] _block: Block) {}

#[cube]
pub fn may_hold_in_warp(_condition: bool) -> bool {
    true.runtime()
}

#[cube]
pub fn uniform(x: u32) -> u32 {
    x
}

#[cube]
pub fn sync_workers(#[comptime] _block: Block) {
    sync_storage();
}

#[cube]
pub fn increment(words: &mut [Atomic<u32>], at: usize, #[comptime] _ordered: bool) -> u32 {
    words[at].fetch_add(1u32)
}

#[cube]
pub fn store_half(words: &mut [Atomic<u32>], at: usize, half: u32) {
    let shift = (at % 2) as u32 * 16;
    words[at / 2].fetch_and(0xffff_0000u32 >> shift);
    words[at / 2].fetch_or(half << shift);
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    (x * std::f32::consts::LN_2).exp()
}

#[cube]
pub fn log2(x: f32) -> f32 {
    x.ln() * std::f32::consts::LOG2_E
}

#[cube]
pub fn reciprocal(x: f32) -> f32 {
    1.0 / x
}

#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] _arch: Arch) -> u32 {
    number::pair(low, high, dtype)
}

#[cube]
pub fn widen(
    word: u32,
    #[comptime] half: u32,
    #[comptime] from: DType,
    #[comptime] to: DType,
    #[comptime] _arch: Arch,
) -> u32 {
    number::pair(element(word, 2 * half, from), element(word, 2 * half + 1, from), to)
}

#[cube]
pub fn widen_fp4(
    word: u32,
    #[comptime] byte: u32,
    scale: u32,
    #[comptime] to: DType,
    #[comptime] _arch: Arch,
) -> u32 {
    let scale = element(scale, 0u32, DType::E4M3);
    let low = decode(word >> (8 * byte), Narrow::E2M1) * scale;
    number::pair(low, decode(word >> (8 * byte + 4), Narrow::E2M1) * scale, to)
}
