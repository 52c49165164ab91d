//! The types that the narrow products widen in registers.

use crate::isa::{Kernels, Lanes, lanes};
use crate::widen::{E4M3_FACTOR, e4m3_to_f16, e5m2_to_f16};
use bytemuck::{cast_slice, pod_read_unaligned};
use pulp::Simd;

pub trait Element {
    const BYTES: usize;
    /// What widened numbers must still be multiplied by.
    const FACTOR: f32 = 1.0;
    /// Whether the two vectors have the even elements and the odd ones, rather than the first and the last.
    const ALTERNATES: bool = false;

    /// Two vectors, from the bytes of so many elements.
    fn widen<K: Kernels>(kernels: K, bytes: &[u8]) -> [Lanes<K>; 2];
}

pub struct F32;
pub struct BF16;
pub struct F16;
pub struct E4M3;
pub struct E5M2;

impl Element for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn widen<K: Kernels>(_: K, bytes: &[u8]) -> [Lanes<K>; 2] {
        pod_read_unaligned(bytes)
    }
}

impl Element for BF16 {
    const BYTES: usize = 2;
    const ALTERNATES: bool = true;

    #[inline(always)]
    fn widen<K: Kernels>(kernels: K, bytes: &[u8]) -> [Lanes<K>; 2] {
        let (simd, words) = (kernels.simd(), pod_read_unaligned(bytes));
        let even = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
        let odd = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
        [simd.transmute_f32s_u32s(even), simd.transmute_f32s_u32s(odd)]
    }
}

impl Element for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn widen<K: Kernels>(kernels: K, bytes: &[u8]) -> [Lanes<K>; 2] {
        through_f16(kernels, bytes, u16::from_le_bytes)
    }
}

impl Element for E4M3 {
    const BYTES: usize = 1;
    const FACTOR: f32 = E4M3_FACTOR;

    #[inline(always)]
    fn widen<K: Kernels>(kernels: K, bytes: &[u8]) -> [Lanes<K>; 2] {
        through_f16(kernels, bytes, e4m3_to_f16)
    }
}

impl Element for E5M2 {
    const BYTES: usize = 1;

    #[inline(always)]
    fn widen<K: Kernels>(kernels: K, bytes: &[u8]) -> [Lanes<K>; 2] {
        through_f16(kernels, bytes, e5m2_to_f16)
    }
}

/// There is room for the widest vectors, and the compiler drops what shorter ones leave unused.
#[inline(always)]
fn through_f16<K: Kernels, const N: usize>(
    kernels: K,
    bytes: &[u8],
    to_f16: impl Fn([u8; N]) -> u16,
) -> [Lanes<K>; 2] {
    let (mut codes, count) = ([[0; 16]; 2], 2 * lanes::<K>());
    for (code, element) in codes.as_flattened_mut().iter_mut().zip(&bytes.as_chunks().0[..count]) {
        *code = to_f16(*element);
    }
    let numbers = [kernels.widen_f16(codes[0]), kernels.widen_f16(codes[1])];
    pod_read_unaligned(cast_slice(&numbers.as_flattened()[..count]))
}
