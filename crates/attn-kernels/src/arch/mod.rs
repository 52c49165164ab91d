//! The boundary behind which all chip-specific code lies.
//!
//! A chip supplies a [`Fragment`] layout, the two products, copies into shared memory and a few scalar
//! instructions. The functions here choose among them at compile time.

pub mod fragment;
mod gfx950;
pub mod hopper;
pub mod ieee;
mod native;
mod nvidia;
mod portable;
mod sm80;
pub mod tile;

use crate::blueprint::{Blueprint, Tiles};
use crate::number;
use crate::signature::{Chunk, report};
use attn_spec::{DType, Status};
use cubecl::prelude::*;
pub use fragment::Fragment;
pub use nvidia::{broadcast, copy_word, sync_warp};
use serde::Serialize;
use tile::Smem;

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Arch {
    /// sm_90a: `wgmma` and TMA.
    Hopper,
    /// `mma.sync`, `ldmatrix` and `cp.async`.
    Sm80,
    /// [`Arch::Sm80`] with fp8 conversions.
    Sm89,
    /// MFMA on waves of 64.
    Gfx950,
    /// Plain CubeCL: no subgroups, narrow types or 64-bit integers.
    Portable,
}

impl Arch {
    fn is_nvidia(self) -> bool {
        matches!(self, Self::Hopper | Self::Sm80 | Self::Sm89)
    }

    fn is_nvidia_with_fp8(self) -> bool {
        matches!(self, Self::Hopper | Self::Sm89)
    }

    /// Whether buffers are indexed with 64 bits.
    pub fn has_wide_addresses(self) -> bool {
        self != Self::Portable
    }

    /// Whether f32 has infinities and subnormal numbers, and divides exactly. WGSL promises none of that.
    pub fn is_ieee(self) -> bool {
        self != Self::Portable
    }

    /// Whether a block can read what another has written in the same launch.
    pub fn shares_writes_among_blocks(self) -> bool {
        self != Self::Portable
    }

    /// Whether an asynchronous copy can put any lane's piece anywhere in shared memory.
    pub(crate) fn copies_anywhere(self) -> bool {
        self.is_nvidia()
    }

    /// Whether page ids are loaded a tile ahead, and shared among lanes. A load returns only after the copies
    /// that were issued before it, so one that is needed at once would leave no copy in flight.
    pub(crate) fn looks_ahead(self) -> bool {
        self.is_nvidia()
    }

    /// Whether the attention kernel may start while the kernel before it ends.
    pub(crate) fn starts_early(self) -> bool {
        self == Self::Hopper
    }

    /// Whether a warp can skip work that the others do. Portable lanes meet at the block's barriers.
    pub(crate) fn has_independent_warps(self) -> bool {
        self != Self::Portable
    }

    /// The threads of a block that only copy.
    pub(crate) fn producers(self) -> u32 {
        if self == Self::Hopper { hopper::WARPGROUP } else { 0 }
    }

    /// The threads that a multiprocessor holds when each has 256 registers.
    pub(crate) fn resident_threads(self) -> u32 {
        if self == Self::Gfx950 { 512 } else { 256 }
    }

    /// What the value columns of a warp are a multiple of.
    pub(crate) fn column_step(self) -> u32 {
        if self == Self::Hopper { crate::blueprint::PANEL } else { 32 }
    }

    pub(crate) fn fragment(self, tiles: Tiles) -> Fragment {
        match self {
            Self::Hopper | Self::Sm80 | Self::Sm89 => nvidia::fragment(tiles.warp_rows),
            Self::Gfx950 => gfx950::layout::fragment(tiles.warp_rows),
            Self::Portable => portable::fragment(tiles),
        }
    }

    pub(crate) fn scratch_chunks(self, bp: Blueprint) -> u32 {
        match self {
            Self::Hopper => hopper::barrier_chunks(bp),
            Self::Portable => portable::weight_chunks(bp),
            _ => 0,
        }
    }

    pub(crate) fn scratch_words(self, bp: Blueprint) -> u32 {
        if self == Self::Portable { bp.workers() } else { 0 }
    }
}

/// Tells the compiler not to trade registers for more resident blocks.
#[cube]
pub fn allow_all_registers(#[comptime] arch: Arch) {
    if arch.is_nvidia() {
        nvidia::allow_all_registers();
    }
}

/// Says what the chip's compiler must know ahead of the attention kernel.
#[cube]
pub fn declare_attention(#[comptime] bp: Blueprint) {
    allow_all_registers(bp.arch);
    if bp.arch == Arch::Gfx950 {
        gfx950::declare_attention(bp);
    }
}

/// Lets an attention kernel that follows start early.
#[cube]
pub fn admit_next_kernel(#[comptime] arch: Arch) {
    if arch.starts_early() {
        hopper::admit_next_kernel();
    }
}

/// Ends a thread whose writes an attention kernel may read before it waits.
#[cube]
pub fn flush_writes(#[comptime] arch: Arch) {
    if arch.starts_early() {
        hopper::flush_writes();
    }
}

/// True if `condition` holds in any lane of the warp. Without a quick vote it is always true.
#[cube]
pub fn may_hold_in_warp(condition: bool, #[comptime] arch: Arch) -> bool {
    if arch.is_nvidia() { nvidia::any(condition as u32) != 0 } else { true.runtime() }
}

/// `scores = Q K^T` for this warp's rows. On Hopper the product is only started.
#[cube]
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    match bp.arch {
        Arch::Hopper => hopper::scores(scores, smem, q, k, bp),
        Arch::Sm80 | Arch::Sm89 => sm80::scores(scores, smem, q, k, bp),
        Arch::Gfx950 => gfx950::scores(scores, smem, q, k, bp),
        Arch::Portable => portable::scores(scores, smem, q, k, bp),
    }
}

/// `sums += weights V` for this warp's rows and columns. On Hopper the product is only started.
///
/// A word of `weights` holds two neighbouring registers of the scores, or in f32 one.
#[cube]
pub fn values(
    sums: &mut Array<f32>,
    weights: &Array<u32>,
    smem: &mut Smem,
    v: u32,
    #[comptime] bp: Blueprint,
) {
    match bp.arch {
        Arch::Hopper => hopper::values(sums, weights, smem, v, bp),
        Arch::Sm80 | Arch::Sm89 => sm80::values(sums, weights, smem, v, bp),
        Arch::Gfx950 => gfx950::values(sums, weights, smem, v, bp),
        Arch::Portable => portable::values(sums, weights, smem, v, bp),
    }
}

/// Starts a copy of `source[at]`, or of zeros, to shared memory. `at` must be in range either way,
/// and neighbouring lanes must copy to neighbouring chunks.
#[cube]
pub fn copy<N: Size>(
    smem: &mut Smem,
    to: u32,
    source: &[Vector<u32, N>],
    at: usize,
    live: bool,
    #[comptime] arch: Arch,
) {
    if arch.is_nvidia() {
        nvidia::copy::<N>(smem, to, source, at, live);
    } else if arch == Arch::Gfx950 {
        gfx950::copy::<N>(smem, to, source, at, live);
    } else {
        smem.chunks[to as usize] = select(live, Chunk::reinterpret(source[at]), Chunk::new(0u32));
    }
}

/// Closes a group of copies.
#[cube]
pub fn commit_copies(#[comptime] arch: Arch) {
    if arch.is_nvidia() {
        nvidia::commit_copies();
    }
}

/// Waits for this thread's part of the oldest tile, leaving in flight the key and value tiles of all other stages. Where an
/// item has run out of tiles, some of those groups are empty.
#[cube]
pub fn await_copies(all_stages_in_flight: bool, #[comptime] bp: Blueprint) {
    if bp.arch.is_nvidia() {
        nvidia::await_copies((bp.tiles.stages - 1) * (2 - bp.values_in_keys as u32));
    } else if bp.arch == Arch::Gfx950 {
        gfx950::await_copies(all_stages_in_flight, bp);
    }
}

/// Tells the compiler that a whole warp has the same `x`, which can then steer branches and live in a scalar
/// register. On gfx950 a load at such an index does not wait for the copies ahead of it.
#[cube]
pub fn same_for_warp(x: u32, #[comptime] arch: Arch) -> u32 {
    match arch {
        Arch::Hopper | Arch::Sm80 | Arch::Sm89 => nvidia::uniform(x),
        Arch::Gfx950 => gfx950::uniform(x),
        Arch::Portable => x,
    }
}

/// A barrier for the workers. With an `ordered` [`increment`] between two, it orders their global accesses for other blocks.
#[cube]
pub fn sync_workers(#[comptime] bp: Blueprint) {
    match bp.arch {
        Arch::Hopper => hopper::sync_workers(bp),
        Arch::Sm80 | Arch::Sm89 => sync_cube(),
        _ => sync_storage(),
    }
}

/// Adds one to a counter, and gives its earlier value.
#[cube]
pub fn increment(
    counters: &mut [Atomic<u32>],
    at: usize,
    #[comptime] ordered: bool,
    #[comptime] arch: Arch,
) -> u32 {
    if arch.is_nvidia() { nvidia::increment(counters, at, ordered) } else { counters[at].fetch_add(1u32) }
}

/// The word of the lane whose number differs in the bits of `mask`. Every worker must call this together.
#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &mut Smem, #[comptime] arch: Arch) -> u32 {
    match arch {
        Arch::Hopper | Arch::Sm80 | Arch::Sm89 => nvidia::exchange(word, mask),
        Arch::Gfx950 => gfx950::exchange(word, mask),
        Arch::Portable => portable::exchange(word, mask, smem),
    }
}

/// A chunk that all threads read together. WGSL lets only such a value decide which barriers they reach.
#[cube]
pub fn read_together(smem: &Smem, at: usize, #[comptime] arch: Arch) -> Chunk {
    if arch == Arch::Portable { workgroup_uniform_load(&smem.chunks[at]) } else { smem.chunks[at] }
}

/// For the end of a kernel whose loops may be long.
#[cube]
pub fn report_cut_loops(status: &[Atomic<u32>], #[comptime] arch: Arch) {
    if arch == Arch::Portable {
        if portable::cuts_loops() {
            report(status, Status::CUT_SHORT);
        }
    }
}

#[cube]
pub fn exp2(x: f32, #[comptime] arch: Arch) -> f32 {
    match arch {
        Arch::Hopper | Arch::Sm80 | Arch::Sm89 => nvidia::exp2(x),
        Arch::Gfx950 => gfx950::exp2(x),
        Arch::Portable => (x * std::f32::consts::LN_2).exp(),
    }
}

#[cube]
pub fn log2(x: f32, #[comptime] arch: Arch) -> f32 {
    if arch.is_nvidia() { nvidia::log2(x) } else { x.ln() * std::f32::consts::LOG2_E }
}

#[cube]
pub fn reciprocal(x: f32, #[comptime] arch: Arch) -> f32 {
    if arch.is_nvidia() { nvidia::reciprocal(x) } else { 1.0 / x }
}

/// Two `dtype` elements in the low bits of a word, rounded to nearest even. fp8 saturates.
#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] arch: Arch) -> u32 {
    if arch.is_nvidia_with_fp8() || (arch.is_nvidia() && !dtype.is_fp8()) {
        nvidia::pair(low, high, dtype)
    } else if arch == Arch::Gfx950 && dtype != DType::E5M2 {
        gfx950::pair(low, high, dtype)
    } else {
        number::pair(low, high, dtype)
    }
}

/// The two fp8 elements in the low half of `word`, as 16-bit ones.
#[cube]
pub fn widen(word: u32, #[comptime] from: DType, #[comptime] to: DType, #[comptime] arch: Arch) -> u32 {
    if arch.is_nvidia_with_fp8() {
        nvidia::widen(word, from, to)
    } else if arch == Arch::Gfx950 {
        gfx950::widen(word, from, to)
    } else {
        pair(number::element(word, 0u32, from), number::element(word, 1u32, from), to, arch)
    }
}

/// The two e2m1 codes in a `byte` of `word`, times the e4m3 `scale`, as 16-bit elements.
#[cube]
pub fn widen_fp4(
    word: u32,
    #[comptime] byte: u32,
    scale: u32,
    #[comptime] to: DType,
    #[comptime] arch: Arch,
) -> u32 {
    if arch.is_nvidia() {
        nvidia::widen_fp4((word >> (8 * byte)) & 0xff, widen(scale * 0x101, DType::E4M3, to, arch), to)
    } else {
        let scale = number::element(scale, 0u32, DType::E4M3);
        pair(fp4(word, 2 * byte, arch) * scale, fp4(word, 2 * byte + 1, arch) * scale, to, arch)
    }
}

#[cube]
fn fp4(word: u32, #[comptime] index: u32, #[comptime] arch: Arch) -> f32 {
    if arch == Arch::Gfx950 {
        gfx950::fp4(word, index)
    } else {
        number::decode(word >> (4 * index), number::Narrow::E2M1)
    }
}

/// Writes half number `at` of a buffer and leaves the other half of its word alone.
#[cube]
pub fn store_half(words: &mut [Atomic<u32>], at: usize, half: u32, #[comptime] arch: Arch) {
    if arch.is_nvidia() {
        nvidia::store_half(words, at, half);
    } else {
        let shift = (at % 2) as u32 * 16;
        words[at / 2].fetch_and(0xffff_0000u32 >> shift);
        words[at / 2].fetch_or(half << shift);
    }
}
