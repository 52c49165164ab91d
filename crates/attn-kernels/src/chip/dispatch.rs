//! The list of chips, and what each must supply. A call goes to the function of the same name in the chip's folder.

#![allow(unused_variables, reason = "only the expanded form of an intrinsic uses its arguments")]

use super::arch::Arch;
use super::block::Block;
use super::{amd, coopmat, gfx942, gfx950, hopper, nvidia, portable, rdna, sm80};
use crate::abi::number::{element, finite_bf16_pair};
use crate::abi::{Chunk, report};
use crate::layout::{Fragment, RegisterTile, Smem, Tile};
use attn_spec::{DType, DeviceInfo, Matrices, Status, Target};
use cubecl::{intrinsic, prelude::*};

macro_rules! chips {
    ($($chip:ident),*) => {
        const ARCHS: &[&[Arch]] = &[$($chip::ARCHS),*];

        macro_rules! on {
            ($arch:expr, $function:ident $arguments:tt) => {
                $(if $chip::ARCHS[0].target == $arch.target { $chip::$function::expand $arguments } else)* { unreachable!() }
            };
        }
    };
}
chips!(hopper, sm80, gfx950, gfx942, rdna, coopmat, portable);

impl Arch {
    /// The instructions of `target` on a device that supports it.
    pub fn of(device: &DeviceInfo, target: Target) -> Self {
        if let (Target::Coopmat, Some(matrices)) = (target, device.matrices) {
            return Self::with_matrices(matrices).expect("a device is described with usable matrices");
        }
        let mut all = ARCHS.iter().copied().flatten();
        let arch = all.find(|arch| arch.target == target && (arch.suits)(&device.chip));
        Self { subgroup_lanes: device.subgroup_lanes, ..*arch.expect("every target has a folder") }
    }

    /// Those of a device's cooperative matrices, if the kernels can use its subgroups.
    pub fn with_matrices(matrices: Matrices) -> Option<Self> {
        coopmat::arch(matrices)
    }
}

fn is_nvidia(arch: Arch) -> bool {
    [Target::Hopper, Target::Sm80].contains(&arch.target)
}

/// `scores = Q K^T`, or `+=` if it `adds`, for this warp's rows. A chip with producers only starts it.
#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &mut Smem,
    #[comptime] adds: bool,
    #[comptime] block: Block,
) {
    intrinsic!(|scope| on!(block.arch, qk(scope, scores, q, k, smem, adds, block)))
}

/// `acc += P V` for this warp's rows and columns, likewise. A word of `probs` holds two neighbouring registers of the
/// scores, or in f32 one, or in e4m3 [four](fp8_probs).
#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    intrinsic!(|scope| on!(block.arch, pv(scope, acc, probs, v, smem, block)))
}

/// The `n`th word of a lane's probabilities in e4m3, in the order that `pv` takes them.
#[cube]
pub fn fp8_probs(scores: &RegisterTile, #[comptime] n: usize, #[comptime] arch: Arch) -> u32 {
    intrinsic!(|scope| (arch.fp8_products.expect("the blueprint is valid").probs)(scope, scores, n))
}

/// Starts a copy of `source[at]`, or of zeros, to shared memory. `at` must be in range either way,
/// and neighbouring lanes must copy to neighbouring chunks. With scalar registers, `to` is the first lane's.
#[cube]
pub fn start_copy<T: CubePrimitive>(
    smem: &mut Smem,
    to: u32,
    source: &[T],
    at: usize,
    live: bool,
    #[comptime] arch: Arch,
) {
    intrinsic!(|scope| on!(arch, start_copy(scope, smem, to, source, at, live)))
}

/// Fills `to` with the two, four or eight words from `words[at]`, whose address is a multiple of their size or of 16.
#[cube]
pub fn load_words(to: &mut Array<u32>, words: &[u32], at: usize, #[comptime] arch: Arch) {
    intrinsic!(|scope| on!(arch, load_words(scope, to, words, at)))
}

/// Closes a group of copies.
#[cube]
pub fn commit_copies(#[comptime] arch: Arch) {
    intrinsic!(|scope| on!(arch, commit_copies(scope)))
}

/// Waits for this thread's part of the oldest tile, leaving in flight the key and value tiles of all other stages. Where an
/// item has run out of tiles, some of those groups are empty.
#[cube]
pub fn await_copies(all_stages_in_flight: bool, #[comptime] block: Block) {
    intrinsic!(|scope| on!(block.arch, await_copies(scope, all_stages_in_flight, block)))
}

/// Declares what holds the queries and `acc`, where lanes do not.
#[cube]
pub fn hold_matrices(smem: &mut Smem, #[comptime] block: Block) {
    if block.arch.matrices.is_some() {
        coopmat::hold_matrices(smem, block);
    }
}

/// Passes the queries on to that, and clears its sums.
#[cube]
pub fn start_item(smem: &mut Smem, #[comptime] block: Block) {
    if block.arch.matrices.is_some() {
        coopmat::start_item(smem, block);
    }
}

/// Multiplies each of a lane's rows of the sums, wherever they are.
#[cube]
pub fn scale_sums(acc: &mut RegisterTile, factors: &Array<f32>, smem: &mut Smem, #[comptime] block: Block) {
    if block.arch.matrices.is_some() {
        coopmat::scale_sums(factors[0], smem, block);
    } else {
        acc.scale_rows(factors);
    }
}

/// Leaves the sums in `acc`, in its fragment's order.
#[cube]
pub fn take_sums(acc: &mut RegisterTile, smem: &mut Smem, #[comptime] block: Block) {
    if block.arch.matrices.is_some() {
        coopmat::take_sums(acc, smem, block);
    }
    if let Some(order) = comptime![block.arch.acc_order] {
        acc.reorder(order, block.warps);
    }
}

/// Two probabilities as a word of 16-bit elements. A NaN may become anything: it is already in its row's sum.
#[cube]
pub fn pair_of_probs(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] arch: Arch) -> u32 {
    if arch.matrices.is_some() {
        coopmat::rough_pair(low, high, dtype)
    } else if dtype == DType::BF16 && arch.rounds_bf16_slowly {
        finite_bf16_pair(low, high)
    } else {
        pair(low, high, dtype, arch)
    }
}

/// Tells the compiler not to trade registers for more resident blocks.
#[cube]
pub fn allow_all_registers(#[comptime] arch: Arch) {
    intrinsic!(|scope| on!(arch, allow_all_registers(scope)))
}

/// Says what else the chip's compiler must know ahead of the attention kernel.
#[cube]
pub fn declare_attention(#[comptime] block: Block) {
    intrinsic!(|scope| on!(block.arch, declare_attention(scope, block)))
}

/// All that a block has.
#[cube]
pub fn shared_memory(#[comptime] block: Block) -> Smem {
    let first_lane =
        if block.arch.has_scalar_registers { same_for_warp(UNIT_POS_X, block.arch) } else { 0u32.runtime() };
    Smem::new(block.chunks, block.words, block.held_words(), first_lane)
}

/// True if `condition` holds in any lane of the warp. Without a quick vote it is always true.
#[cube]
pub fn may_hold_in_warp(condition: bool, #[comptime] arch: Arch) -> bool {
    intrinsic!(|scope| on!(arch, may_hold_in_warp(scope, condition)))
}

/// Tells the compiler that a whole warp has the same `x`, which can then steer branches and live in a scalar register.
/// Warps that multiply together may all get the first one's.
#[cube]
pub fn same_for_warp(x: u32, #[comptime] arch: Arch) -> u32 {
    intrinsic!(|scope| on!(arch, uniform(scope, x)))
}

/// The word of the lane whose number differs in the bits of `mask`. Every worker must call this together.
#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, smem: &mut Smem, #[comptime] arch: Arch) -> u32 {
    if mask < arch.subgroup_lanes {
        portable::exchange_in_subgroup(word, mask)
    } else {
        intrinsic!(|scope| on!(arch, exchange(scope, word, mask, smem)))
    }
}

/// The same for a number.
#[cube]
pub fn partner(own: f32, #[comptime] mask: u32, smem: &mut Smem, #[comptime] arch: Arch) -> f32 {
    f32::reinterpret(exchange(u32::reinterpret(own), mask, smem, arch))
}

/// The greatest number among the partners of a row. Every worker must call this together.
#[cube]
pub fn highest_of_partners(
    own: f32,
    #[comptime] fragment: Fragment,
    smem: &mut Smem,
    #[comptime] arch: Arch,
) -> f32 {
    let mut highest = own;
    if arch.has_independent_warps || fragment.partners <= arch.subgroup_lanes {
        #[unroll]
        for level in 0..fragment.partners.ilog2() {
            let theirs = partner(highest, fragment.partner_stride << level, smem, arch);
            highest = highest.max(theirs);
        }
    } else {
        highest = portable::highest_of(own, fragment.partners, smem);
    }
    highest
}

/// A barrier for the workers. With an `ordered` [`increment`] between two, it orders their global accesses for other blocks.
#[cube]
pub fn sync_workers(#[comptime] block: Block) {
    intrinsic!(|scope| on!(block.arch, sync_workers(scope, block)))
}

/// Adds one to a counter, and gives its earlier value.
#[cube]
pub fn increment(
    words: &mut [Atomic<u32>],
    at: usize,
    #[comptime] ordered: bool,
    #[comptime] arch: Arch,
) -> u32 {
    intrinsic!(|scope| on!(arch, increment(scope, words, at, ordered)))
}

/// Adds one to a counter in shared memory.
#[cube]
pub fn tally(counts: &mut Shared<[Atomic<u32>]>, at: u32, #[comptime] arch: Arch) {
    if comptime![is_nvidia(arch)] {
        nvidia::tally(counts, at);
    } else {
        counts[at as usize].fetch_add(1u32);
    }
}

/// Writes half number `at` of a buffer and leaves the other half of its word alone.
#[cube]
pub fn store_half(words: &mut [Atomic<u32>], at: usize, half: u32, #[comptime] arch: Arch) {
    intrinsic!(|scope| on!(arch, store_half(scope, words, at, half)))
}

#[cube]
pub fn exp2(x: f32, #[comptime] arch: Arch) -> f32 {
    intrinsic!(|scope| on!(arch, exp2(scope, x)))
}

#[cube]
pub fn log2(x: f32, #[comptime] arch: Arch) -> f32 {
    intrinsic!(|scope| on!(arch, log2(scope, x)))
}

#[cube]
pub fn reciprocal(x: f32, #[comptime] arch: Arch) -> f32 {
    intrinsic!(|scope| on!(arch, reciprocal(scope, x)))
}

/// Two `dtype` elements in the low bits of a word, rounded to nearest even. fp8 saturates.
#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] arch: Arch) -> u32 {
    intrinsic!(|scope| on!(arch, pair(scope, low, high, dtype, arch)))
}

/// The two fp8 elements in a `half` of `word`, as 16-bit ones.
#[cube]
pub fn widen(
    word: u32,
    #[comptime] half: u32,
    #[comptime] from: DType,
    #[comptime] to: DType,
    #[comptime] arch: Arch,
) -> u32 {
    intrinsic!(|scope| on!(arch, widen(scope, word, half, from, to, arch)))
}

/// The two e4m3 elements in a `half` of `word`, times `scale` and rounded to bf16.
#[cube]
pub fn widen_scaled(word: u32, #[comptime] half: u32, scale: f32, #[comptime] arch: Arch) -> u32 {
    let (low, high) = if comptime![arch.converts_fp8 && is_nvidia(arch)] {
        let halves = widen(word, half, DType::E4M3, DType::F16, arch);
        (nvidia::f16_to_f32(halves), nvidia::f16_to_f32(halves >> 16))
    } else if arch.converts_fp8 {
        let halves = widen(word, half, DType::E4M3, DType::BF16, arch);
        (element(halves, 0u32, DType::BF16), element(halves, 1u32, DType::BF16))
    } else {
        (element(word, 2 * half, DType::E4M3), element(word, 2 * half + 1, DType::E4M3))
    };
    pair(low * scale, high * scale, DType::BF16, arch)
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
    intrinsic!(|scope| on!(arch, widen_fp4(scope, word, byte, scale, to, arch)))
}

/// `condition`, which seldom holds. Where the warp decides such branches, one that is not taken is quicker.
#[cube]
pub fn seldom(condition: bool, #[comptime] arch: Arch) -> bool {
    if arch.has_scalar_registers { amd::expect_zero(condition as u32) != 0 } else { condition }
}

/// A chunk that a whole warp has, in scalar registers if there are any.
#[cube]
pub fn in_scalars(four: Chunk, #[comptime] arch: Arch) -> Chunk {
    let mut scalars = four;
    if arch.has_scalar_registers {
        #[unroll]
        for i in 0..4usize {
            scalars.insert(i, same_for_warp(four.extract(i), arch));
        }
    }
    scalars
}

/// A chunk that all threads read together.
#[cube]
pub fn read_together(smem: &Smem, at: usize, #[comptime] arch: Arch) -> Chunk {
    if arch.has_independent_warps {
        in_scalars(smem.chunks[at], arch)
    } else {
        workgroup_uniform_load(&smem.chunks[at])
    }
}

/// One, as the step of a long loop. NVIDIA's Vulkan driver makes less and faster code of a loop that it cannot count.
#[cube]
pub fn uncounted_step(#[comptime] arch: Arch) -> u32 {
    // No grid has a third axis, which the driver cannot know.
    if arch.may_unroll_loops { CUBE_COUNT_Z } else { 1u32.runtime() }
}

/// For the end of a kernel whose loops may be long.
#[cube]
pub fn report_cut_loops(status: &[Atomic<u32>], #[comptime] arch: Arch) {
    if arch.may_cut_loops {
        if portable::cuts_loops() {
            report(status, Status::CUT_SHORT);
        }
    }
}
