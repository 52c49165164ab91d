//! What every NVIDIA chip from sm_80 has in common.

use super::fragment::Fragment;
use super::native::{native, preamble};
use super::tile::Smem;
use crate::signature::Chunk;
use attn_spec::DType;
use cubecl::{intrinsic, prelude::*};

/// The accumulator of `mma.sync` and `wgmma`: a quad of lanes shares every eighth row.
pub fn fragment(warp_rows: u32) -> Fragment {
    Fragment { lanes: 32, rows: warp_rows as usize / 8, run: 2, partners: 4, partner_stride: 1 }
}

native! {
    PureCpp fn shared_base(chunks: &Shared<[Chunk]>) -> u32 { "$out = __cvta_generic_to_shared($chunks);" }

    Cpp fn address<T>(buffer: &[T], at: usize) -> u64 { "$out = reinterpret_cast<uint64_t>($buffer + $at);" }

    Cpp fn half_address(buffer: &mut [Atomic<u32>], at: usize) -> u64 {
        "$out = reinterpret_cast<uint64_t>($buffer) + 2 * $at;"
    }

    Ptx fn store_u16(to: u64, half: u32) { "st.global.u16 [$to], $half;" }

    /// Reads `bytes` and fills the rest of the chunk with zeros.
    Ptx fn copy_async(to: u32, from: u64, bytes: u32) { "cp.async.cg.shared.global.L2::128B [$to], [$from], 16, $bytes;" }

    pub Ptx fn commit_copies() { "cp.async.commit_group;" }

    pub Ptx fn await_copies(; pending: u32) { format!("cp.async.wait_group {pending};") }

    /// CubeCL's own shuffle first asks which lanes are active; here all are.
    pub Ptx fn exchange(word: u32; mask: u32) -> u32 { format!("shfl.sync.bfly.b32 $out, $word, {mask}, 31, -1;") }

    pub PurePtx fn exp2(x: f32) -> f32 { "ex2.approx.ftz.f32 $out, $x;" }

    pub PurePtx fn pair(low: f32, high: f32; dtype: DType) -> u32 {
        if dtype.is_fp8() {
            format!("{{ .reg .b16 h; cvt.rn.satfinite.{dtype}x2.f32 h, $high, $low; cvt.u32.u16 $out, h; }}")
        } else {
            format!("cvt.rn.{dtype}x2.f32 $out, $high, $low;")
        }
    }

    PurePtx fn fp8_to_f16(word: u32; from: DType) -> u32 {
        format!("{{ .reg .b16 h; cvt.u16.u32 h, $word; cvt.rn.f16x2.{from}x2 $out, h; }}")
    }

    PurePtx fn f16_to_f32(word: u32) -> f32 { "{ .reg .b16 h; cvt.u16.u32 h, $word; cvt.f32.f16 $out, h; }" }
}

/// Without a second launch bound, which CubeCL does not print, ptxas spills to fit more blocks and ignores
/// `setmaxnreg`.
#[cube]
pub fn allow_all_registers() {
    intrinsic!(|scope| {
        preamble(
            scope,
            "#undef __launch_bounds__\n#define __launch_bounds__(n) __attribute__((launch_bounds(n, 1)))",
        )
    })
}

/// The shared-memory address of a chunk.
#[cube]
pub fn shared_address(smem: &Smem, chunk: u32) -> u32 {
    shared_base(&smem.chunks) + chunk * 16
}

#[cube]
pub fn copy<N: Size>(smem: &Smem, to: u32, source: &[Vector<u32, N>], at: usize, live: bool) {
    copy_async(shared_address(smem, to), address::<Vector<u32, N>>(source, at), select(live, 16u32, 0u32));
}

#[cube]
pub fn widen(word: u32, #[comptime] from: DType, #[comptime] to: DType) -> u32 {
    let halves = fp8_to_f16(word, from);
    if to == DType::F16 { halves } else { pair(f16_to_f32(halves), f16_to_f32(halves >> 16), to) }
}

#[cube]
pub fn store_half(words: &mut [Atomic<u32>], at: usize, half: u32) {
    store_u16(half_address(words, at), half);
}
