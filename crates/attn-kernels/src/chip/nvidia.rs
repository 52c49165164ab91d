//! What every NVIDIA chip from sm_80 has in common.

use super::arch::Arch;
use super::block::Block;
use super::native::{native, preamble, vector};
use crate::abi::number::{self, element};
use crate::abi::{Chunk, Tiles};
use crate::layout::{Fragment, Smem};
use attn_spec::DType;
use cubecl::{intrinsic, prelude::*};

/// The accumulator of `mma.sync` and `wgmma`: a quad of lanes shares every eighth row.
pub fn fragment(tiles: Tiles) -> Fragment {
    Fragment { lanes: 32, rows: tiles.warp_rows as usize / 8, run: 2, partners: 4, partner_stride: 1 }
}

native! {
    PureCpp fn shared_base(chunks: &Shared<[Chunk]>) -> u32 { "$out = __cvta_generic_to_shared($chunks);" }

    PureCpp fn shared_words(words: &Shared<[u32]>) -> u32 { "$out = __cvta_generic_to_shared($words);" }

    Cpp fn address<T>(buffer: &[T], at: usize) -> u64 { "$out = reinterpret_cast<uint64_t>($buffer + $at);" }

    Cpp fn half_address(buffer: &mut [Atomic<u32>], at: usize) -> u64 {
        "$out = reinterpret_cast<uint64_t>($buffer) + 2 * $at;"
    }

    Ptx fn store_u16(to: u64, half: u32) { "st.global.u16 [$to], $half;" }

    /// ptxas would pool a warp's `atom.add`s, and wait for the result at once to share it out.
    Ptx fn increment_at(counter: u64; ordered: bool) -> u32 {
        format!("atom.inc.{}.gpu.global.u32 $out, [$counter], -1;", if ordered { "acq_rel" } else { "relaxed" })
    }

    /// Copies `size` bytes, or zeros if `read` is 0. Only whole chunks can bypass L1.
    Ptx fn copy_async(to: u32, from: u64, read: u32; size: usize) {
        format!("cp.async.{}.shared.global.L2::128B [$to], [$from], {size}, $read;", if size == 16 { "cg" } else { "ca" })
    }

    Ptx fn prefetch_lines(from: u64; bytes: u32) {
        String::from_iter((0..bytes).step_by(128).map(|at| format!("prefetch.global.L2 [$from + {at}];")))
    }

    Ptx fn load_vector(to: &mut Array<u32>, from: u64; first: usize, count: usize) {
        format!("ld.global.nc.v{count}.u32 {}, [$from + {}];", vector("=to", first..first + count), 4 * first)
    }

    Ptx fn load_past_cache(from: u64) -> u32 { "ld.relaxed.gpu.global.u32 $out, [$from];" }

    Ptx fn any(flag: u32) -> u32 {
        "{ .reg .pred p; setp.ne.u32 p, $flag, 0; vote.sync.any.pred p, p, -1; selp.u32 $out, 1, 0, p; }"
    }

    /// Adding minus zero changes nothing, and sm_80 has no plain product of bf16.
    PurePtx fn multiply_pairs(a: u32, b: u32; dtype: DType) -> u32 {
        format!("{{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.{dtype}x2 $out, $a, $b, z; }}")
    }

    pub Ptx fn sync_warp() { "bar.warp.sync -1;" }

    pub Ptx fn commit_copies() { "cp.async.commit_group;" }

    Ptx fn await_groups(; pending: u32) { format!("cp.async.wait_group {pending};") }

    /// CubeCL's own shuffle first asks which lanes are active; here all are.
    Ptx fn butterfly(word: u32; mask: u32) -> u32 { format!("shfl.sync.bfly.b32 $out, $word, {mask}, 31, -1;") }

    /// The word of the `lane` in each aligned run of `lanes`.
    pub Ptx fn broadcast(word: u32, lane: u32; lanes: u32) -> u32 {
        format!("shfl.sync.idx.b32 $out, $word, $lane, {}, -1;", (32 - lanes) << 8 | 31)
    }

    pub PurePtx fn uniform(x: u32) -> u32 { "shfl.sync.idx.b32 $out, $x, 0, 31, -1;" }

    /// The one whose bits are the greatest as a signed integer.
    pub PurePtx fn max_by_bits(a: f32, b: f32, c: f32) -> f32 {
        "{ .reg .b32 a, b, c; mov.b32 a, $a; mov.b32 b, $b; mov.b32 c, $c; max.s32 a, a, b; max.s32 a, a, c; mov.b32 $out, a; }"
    }

    /// CubeCL's own addition would not say which memory it is in.
    pub Cpp fn tally(counts: &mut Shared<[Atomic<u32>]>, at: u32) { "atomicAdd(&(*$counts)[$at], 1u);" }

    pub PurePtx fn exp2(x: f32) -> f32 { "ex2.approx.ftz.f32 $out, $x;" }

    pub PurePtx fn log2(x: f32) -> f32 { "lg2.approx.ftz.f32 $out, $x;" }

    /// An exact division calls a subroutine, whose registers a consumer cannot spare.
    pub PurePtx fn reciprocal(x: f32) -> f32 { "rcp.approx.ftz.f32 $out, $x;" }

    PurePtx fn round_pair(low: f32, high: f32; dtype: DType) -> u32 {
        if dtype.is_fp8() {
            format!("{{ .reg .b16 h; cvt.rn.satfinite.{dtype}x2.f32 h, $high, $low; cvt.u32.u16 $out, h; }}")
        } else {
            format!("cvt.rn.{dtype}x2.f32 $out, $high, $low;")
        }
    }

    PurePtx fn fp8_to_f16(word: u32; half: u32, from: DType) -> u32 {
        format!("{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $word; cvt.rn.f16x2.{from}x2 $out, h{half}; }}")
    }

    pub PurePtx fn f16_to_f32(word: u32) -> f32 { "{ .reg .b16 h; cvt.u16.u32 h, $word; cvt.f32.f16 $out, h; }" }
}

/// Gives a kernel the second launch bound, which CubeCL does not print.
fn leave_registers_for(scope: &Scope, blocks: u32) {
    let bounds = format!("__attribute__((launch_bounds(n, {blocks})))");
    preamble(scope, &format!("#undef __launch_bounds__\n#define __launch_bounds__(n) {bounds}"))
}

/// Otherwise ptxas spills to fit more blocks, and ignores `setmaxnreg`.
#[cube]
pub fn allow_all_registers() {
    intrinsic!(|scope| leave_registers_for(scope, 1))
}

/// A lone warpgroup waits for each of its products, so it needs two other blocks beside it.
#[cube]
pub fn declare_attention(#[comptime] block: Block) {
    if comptime![
        block.arch.tiling.product_warps > 1 && block.threads() == 32 * block.arch.tiling.product_warps
    ] {
        intrinsic!(|scope| leave_registers_for(scope, 3))
    }
}

#[cube]
pub fn may_hold_in_warp(condition: bool) -> bool {
    any(condition as u32) != 0
}

#[cube]
pub fn exchange(word: u32, #[comptime] mask: u32, _smem: &Smem) -> u32 {
    butterfly(word, mask)
}

/// The shared-memory address of a chunk.
#[cube]
pub fn shared_address(smem: &Smem, chunk: u32) -> u32 {
    shared_base(&smem.chunks) + chunk * 16
}

#[cube]
pub fn start_copy<T: CubePrimitive>(smem: &Smem, to: u32, source: &[T], at: usize, live: bool) {
    let size = T::size().comptime();
    copy_async(shared_address(smem, to), address::<T>(source, at), select(live, size as u32, 0u32), size);
}

#[cube]
pub fn await_copies(_all_stages_in_flight: bool, #[comptime] block: Block) {
    await_groups((block.tiles.stages - 1) * (1 + block.has_values() as u32));
}

#[cube]
pub fn load_words(to: &mut Array<u32>, words: &[u32], at: usize) {
    let count = to.len().comptime();
    #[unroll]
    for nth in 0..count.div_ceil(4) {
        load_vector(to, address::<u32>(words, at), 4 * nth, comptime![count.min(4)]);
    }
}

/// Starts a copy of `words[at]`, or of zero, to the start of a chunk.
#[cube]
pub fn copy_word(smem: &Smem, to: u32, words: &[u32], at: usize, live: bool) {
    copy_async(shared_address(smem, to), address::<u32>(words, at), select(live, 4u32, 0u32), 4usize);
}

/// The same, to one of the block's words.
#[cube]
pub fn copy_to_word(smem: &Smem, to: u32, words: &[u32], at: usize, live: bool) {
    copy_async(
        shared_words(&smem.words) + 4 * to,
        address::<u32>(words, at),
        select(live, 4u32, 0u32),
        4usize,
    );
}

/// Asks the L2 cache for `bytes` from `source[at]`.
#[cube]
pub fn prefetch<T: CubePrimitive>(source: &[T], at: usize, #[comptime] bytes: u32) {
    prefetch_lines(address::<T>(source, at), bytes);
}

/// Reads a word that may yet change, and leaves no copy in L1 for a later load to find.
#[cube]
pub fn peek(words: &[u32], at: usize) -> u32 {
    load_past_cache(address::<u32>(words, at))
}

#[cube]
pub fn increment(counters: &mut [Atomic<u32>], at: usize, #[comptime] ordered: bool) -> u32 {
    increment_at(half_address(counters, 2 * at), ordered)
}

#[cube]
pub fn pair(low: f32, high: f32, #[comptime] dtype: DType, #[comptime] arch: Arch) -> u32 {
    let is_native = arch.converts_fp8 || !dtype.is_fp8();
    if is_native { round_pair(low, high, dtype) } else { number::pair(low, high, dtype) }
}

#[cube]
pub fn widen(
    word: u32,
    #[comptime] half: u32,
    #[comptime] from: DType,
    #[comptime] to: DType,
    #[comptime] arch: Arch,
) -> u32 {
    if arch.converts_fp8 {
        let halves = fp8_to_f16(word, half, from);
        if to == DType::F16 { halves } else { round_pair(f16_to_f32(halves), f16_to_f32(halves >> 16), to) }
    } else {
        round_pair(element(word, 2 * half, from), element(word, 2 * half + 1, from), to)
    }
}

/// A code's bits, put at the bottom of the exponent, are its value over a power of two.
#[cube]
pub fn widen_fp4(
    word: u32,
    #[comptime] byte: u32,
    scale: u32,
    #[comptime] to: DType,
    #[comptime] arch: Arch,
) -> u32 {
    let (codes, scales) = ((word >> (8 * byte)) & 0xff, widen(scale * 0x101, 0u32, DType::E4M3, to, arch));
    let (shift, power) =
        comptime![if to == DType::F16 { (9u32, 0x7400_7400u32) } else { (6u32, 0x7e80_7e80u32) }];
    let tiny = ((codes * (0x1001u32 << shift)) & (0x7_0007u32 << shift))
        | ((codes * 0x100_1000u32) & 0x8000_8000u32);
    multiply_pairs(multiply_pairs(tiny, power, to), scales, to)
}

#[cube]
pub fn store_half(words: &mut [Atomic<u32>], at: usize, half: u32) {
    store_u16(half_address(words, at), half);
}
