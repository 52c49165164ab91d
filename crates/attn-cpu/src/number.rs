//! Elements to and from f32, and functions of it, in forms that the compiler vectorises.

use crate::slice::{Host, byte_at};
use attn_spec::{DType, Scale};
use half::{bf16, f16};
use pulp::Simd;
use std::f32::consts::LOG2_E;

/// A float of `exponent` and `mantissa` bits that has no more than 16 in all, from the low bits of `code`.
/// Codes from `first_special` are not finite.
#[inline(always)]
fn widen(code: u32, exponent: u32, mantissa: u32, first_special: u32) -> f32 {
    let (magnitude, rebias) = (code & ((1 << (exponent + mantissa)) - 1), 128 - (1 << (exponent - 1)));
    let normal = (magnitude << (23 - mantissa)) + (rebias << 23);
    let subnormal = (magnitude as i32 as f32 * f32::from_bits((rebias + 1 - mantissa) << 23)).to_bits();
    let finite = if magnitude < 1 << mantissa { subnormal } else { normal };
    let unsigned = if magnitude < first_special { finite } else { normal | 0x7f80_0000 };
    f32::from_bits(unsigned | code >> (exponent + mantissa) << 31)
}

#[inline(always)]
pub fn from_f16(code: u16) -> f32 {
    widen(code.into(), 5, 10, 0x7c00)
}

#[inline(always)]
pub fn from_e2m1(code: u8) -> f32 {
    widen(u32::from(code & 15), 2, 1, 8)
}

/// The code of a small float nearest `x`, the even one on a tie, and no more than `largest`.
fn narrow(x: f32, exponent: u32, mantissa: u32, largest: u32) -> u8 {
    let (size, rebias, dropped) = (x.abs().to_bits(), 128 - (1 << (exponent - 1)), 23 - mantissa);
    let code = if size < (rebias + 1) << 23 {
        (x.abs() / f32::from_bits((rebias + 1 - mantissa) << 23)).round_ties_even() as u32
    } else {
        ((size + (size >> dropped & 1) + (1 << (dropped - 1)) - 1) >> dropped) - (rebias << mantissa)
    };
    (code.min(largest) | x.to_bits() >> 31 << (exponent + mantissa)) as u8
}

/// The cache format stores the `0 * inf` of a group of zeros as code 4.
pub fn to_e2m1(x: f32) -> u8 {
    if x.is_nan() { 4 } else { narrow(x, 2, 1, 7) }
}

#[inline(always)]
fn decode_each<const N: usize>(bytes: &[u8], values: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
    for (value, element) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = decode(*element);
    }
}

/// Fills `values` from the elements at the start of `bytes`.
#[inline(always)]
pub fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    let half = u16::from_le_bytes;
    match dtype {
        DType::BF16 => decode_each(bytes, values, |bytes| f32::from_bits(u32::from(half(bytes)) << 16)),
        DType::F16 => decode_each(bytes, values, |bytes| from_f16(half(bytes))),
        DType::E4M3 => decode_each(bytes, values, |[code]| widen(code.into(), 4, 3, 0x7f)),
        DType::E5M2 => decode_each(bytes, values, |[code]| widen(code.into(), 5, 2, 0x7c)),
        _ => decode_each(bytes, values, f32::from_le_bytes),
    }
}

/// The element at the start of `bytes`.
#[inline(always)]
pub fn decode_one(dtype: DType, bytes: &[u8]) -> f32 {
    let mut value = [0.0];
    decode(dtype, &bytes[..dtype.bytes()], &mut value);
    value[0]
}

pub fn float_at(tensor: &Host, at: &[usize]) -> f32 {
    decode_one(tensor.dtype, &tensor.buffer[byte_at(tensor, at)..])
}

/// An element of a list by head, or of such a list for each request.
pub fn float_of_head(tensor: &Host, request: usize, head: usize) -> f32 {
    float_at(tensor, &[request, head][2 - tensor.shape.len()..])
}

/// A batch of padding alone may have scales for no request.
pub fn scale_at(scale: &Scale<&[u8]>, request: usize, kv_head: usize) -> f32 {
    let on_device = scale.device().filter(|scales| !scales.is_empty());
    on_device.map(|scales| float_of_head(scales, request, kv_head)).or(scale.host()).unwrap_or(1.0)
}

#[inline(always)]
fn encode_each<const N: usize>(values: &[f32], bytes: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    for (element, value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *element = encode(*value);
    }
}

/// Writes `values` at the start of `bytes`, rounded to nearest even. fp8 saturates.
#[inline(always)]
pub fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    let fp8 = |x: f32, exponent, largest| {
        [if x.is_nan() { 0x7f } else { narrow(x, exponent, 7 - exponent, largest) }]
    };
    match dtype {
        DType::BF16 => encode_each(values, bytes, |x| bf16::from_f32(x).to_le_bytes()),
        DType::F16 => encode_each(values, bytes, |x| f16::from_f32(x).to_le_bytes()),
        DType::E4M3 => encode_each(values, bytes, |x| fp8(x, 4, 0x7e)),
        DType::E5M2 => encode_each(values, bytes, |x| fp8(x, 5, 0x7b)),
        _ => encode_each(values, bytes, f32::to_le_bytes),
    }
}

/// 2 to the power of `x + SHIFT`, for `x` up to 126, within 3e-7. It is exact where `x` is 0, and 0 below 2^-100, which
/// keeps slow subnormal numbers out of the products.
#[inline(always)]
pub fn exp2_each<S: Simd, const SHIFT: i32>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this leaves the nearest whole number, with f32's bias, in the last bits.
    let rounder = simd.splat_f32s((12_582_912 + 127 + SHIFT) as f32);
    let rounded = simd.add_f32s(x, rounder);
    let rest = simd.sub_f32s(x, simd.sub_f32s(rounded, rounder));
    let mut power = simd.splat_f32s(1.540_353e-4);
    for term in [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0] {
        power = simd.mul_add_e_f32s(power, rest, simd.splat_f32s(term));
    }
    let whole = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let vanishes = simd.less_than_f32s(x, simd.splat_f32s((-100 - SHIFT) as f32));
    simd.select_f32s(vanishes, simd.splat_f32s(0.0), simd.mul_f32s(power, simd.transmute_f32s_u32s(whole)))
}

#[inline(always)]
fn exp2(x: f32) -> f32 {
    exp2_each::<_, 0>(pulp::Scalar, x)
}

/// `cap * tanh(score / cap)`.
#[inline(always)]
pub fn soft_cap(score: f32, cap: f32) -> f32 {
    let x = score * cap.recip();
    let small = exp2(x.abs() * (-2.0 * LOG2_E));
    let far = ((1.0 - small) / (1.0 + small) * cap).copysign(x);
    // Near zero that difference cancels, and the series is exact to f32 even where `x` has vanished.
    let square = x * x;
    if square < 0.01 { score + score * square * (square * (2.0 / 15.0) - 1.0 / 3.0) } else { far }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp2_and_tanh_are_as_exact_as_they_say() {
        for x in (-99_999..20_000).map(|i| i as f32 * 1e-3) {
            assert!((f64::from(exp2(x)) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "exp2({x})");
            assert!((f64::from(soft_cap(x, 1.0)) - f64::from(x).tanh()).abs() < 3e-7, "tanh({x})");
        }
        assert_eq!([0.0, -101.0, -1e30, f32::NEG_INFINITY].map(exp2), [1.0, 0.0, 0.0, 0.0]);
    }

    #[test]
    fn every_f16_widens_exactly() {
        for half in (0..=u16::MAX).map(f16::from_bits) {
            let widened = decode_one(DType::F16, &half.to_le_bytes());
            assert!(widened.to_bits() == half.to_f32().to_bits() || (widened.is_nan() && half.is_nan()));
        }
    }
}
