//! Plain CubeCL, which needs only what WGSL promises: no narrow types or 64-bit integers. A "warp" is only a numbering, and
//! lanes meet through shared memory, unless they lie in one subgroup.

mod products;
mod tiles;

use super::arch::Arch;
use super::block::Block;
use crate::abi::Chunk;
use crate::abi::number::{self, Narrow, decode, element};
use crate::layout::{Smem, Swizzle};
use attn_spec::{Chip, DType};
use cubecl::prelude::*;
pub use products::{pv, qk};

const PORTABLE: Arch = Arch {
    name: "portable",
    tiling: &tiles::TILING,
    multiplies_f32: true,
    rounds_bf16_slowly: true,
    may_cut_loops: true,
    swizzle: Swizzle::Banks32InRuns,
    fragment: tiles::fragment,
    // A word for each lane to exchange, then from a whole chunk the probabilities that partners share.
    scratch: |tiles, warps, keys| (0, 3 + warps.threads() + 4 * tiles.rows * keys.chunks(tiles.keys)),
    ..Arch::PLAIN
};
/// wgpu does not tell how much shared memory a multiprocessor has. Too many blocks cost less than too few.
pub const WGPU: Arch = Arch {
    name: "wgpu",
    suits: |chip| *chip == Chip::Other,
    has_few_bindings: true,
    holds_copies: |_, pieces| pieces <= 8,
    may_unroll_loops: true,
    lands_together: true,
    looks_ahead: true,
    resident_threads: 768,
    shared_memories: 2,
    ..PORTABLE
};
pub const ARCHS: &[Arch] = &[WGPU, PORTABLE];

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
pub fn exchange_in_subgroup(word: u32, #[comptime] mask: u32) -> u32 {
    plane_shuffle_xor(word, mask)
}

/// The greatest that so many neighbouring lanes have, in two barriers.
#[cube]
pub fn highest_of(own: f32, #[comptime] lanes: u32, smem: &mut Smem) -> f32 {
    smem.words[1 + UNIT_POS_X as usize] = u32::reinterpret(own);
    sync_cube();
    let first = 1 + (UNIT_POS_X / lanes * lanes) as usize;
    let mut highest = f32::reinterpret(smem.words[first]);
    #[unroll]
    for lane in 1..lanes as usize {
        highest = highest.max(f32::reinterpret(smem.words[first + lane]));
    }
    sync_cube();
    highest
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
