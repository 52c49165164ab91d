//! Elements to and from f64.

use attn_spec::{DType, Offset, Scale, Tensor};
use half::{bf16, f16};
use std::sync::LazyLock;

/// The magnitudes of the finite e4m3 codes, in code order.
static E4M3: LazyLock<Vec<f64>> = LazyLock::new(|| {
    let magnitude =
        |c: i32| if c < 8 { f64::from(c) / 512.0 } else { f64::from(8 + c % 8) * 2f64.powi(c / 8 - 10) };
    (0..127).map(magnitude).collect()
});
static E5M2: LazyLock<Vec<f64>> =
    LazyLock::new(|| (0..124).map(|c| f16::from_bits(c << 8).to_f64()).collect());

/// The index of the entry of a rising table nearest `x`; the even one on a tie.
pub(crate) fn nearest(table: &[f64], x: f64) -> u8 {
    let above = table.partition_point(|entry| *entry < x).clamp(1, table.len() - 1);
    let middle = (table[above - 1] + table[above]) / 2.0;
    let down = x < middle || (x == middle && above % 2 == 1);
    (above - usize::from(down)) as u8
}

/// The value of the element at the start of `bytes`.
pub fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    fn first<const N: usize>(bytes: &[u8]) -> [u8; N] {
        std::array::from_fn(|i| bytes[i])
    }
    match dtype {
        DType::BF16 => bf16::from_le_bytes(first(bytes)).to_f32().into(),
        DType::F16 => f16::from_le_bytes(first(bytes)).to_f32().into(),
        DType::F32 => f32::from_le_bytes(first(bytes)).into(),
        DType::E4M3 => {
            let magnitude = E4M3.get(usize::from(bytes[0] & 127)).copied().unwrap_or(f64::NAN);
            if bytes[0] > 127 { -magnitude } else { magnitude }
        }
        DType::E5M2 => f16::from_le_bytes([0, bytes[0]]).to_f64(),
        DType::I32 => i32::from_le_bytes(first(bytes)).into(),
        DType::I64 => i64::from_le_bytes(first(bytes)) as f64,
        _ => bytes[0].into(),
    }
}

/// Writes the element nearest `x` at the start of `bytes`. fp8 saturates.
pub fn encode(dtype: DType, x: f64, bytes: &mut [u8]) {
    let fp8 = |table: &[f64]| {
        if x.is_nan() { 127 } else { nearest(table, x.abs()) | u8::from(x.is_sign_negative()) << 7 }
    };
    let element = &mut bytes[..dtype.bytes()];
    match dtype {
        DType::BF16 => element.copy_from_slice(&bf16::from_f32(x as f32).to_le_bytes()),
        DType::F16 => element.copy_from_slice(&f16::from_f32(x as f32).to_le_bytes()),
        DType::F32 => element.copy_from_slice(&(x as f32).to_le_bytes()),
        DType::E4M3 => element[0] = fp8(&E4M3),
        DType::E5M2 => element[0] = fp8(&E5M2),
        DType::I32 => element.copy_from_slice(&(x as i32).to_le_bytes()),
        DType::I64 => element.copy_from_slice(&(x as i64).to_le_bytes()),
        _ => element[0] = x as u8,
    }
}

/// Where in its buffer the element at `at` starts. Axes left out of `at` count as 0.
pub fn byte_offset<B>(tensor: &Tensor<B>, at: &[usize]) -> usize {
    let element: usize = at.iter().zip(&tensor.strides).map(|(at, stride)| at * stride).sum();
    (tensor.offset + element) * tensor.dtype.bytes()
}

/// The element at `at`.
pub fn element(tensor: &Tensor<&[u8]>, at: &[usize]) -> f64 {
    decode(tensor.dtype, &tensor.buffer[byte_offset(tensor, at)..])
}

/// An element of a list by head, or of such a list for each request. An axis of length 1 is broadcast.
pub(crate) fn by_head(tensor: &Tensor<&[u8]>, request: usize, head: usize) -> f64 {
    match tensor.shape[..] {
        [requests, heads] => element(tensor, &[request % requests, head % heads]),
        _ => element(tensor, &[head % tensor.len()]),
    }
}

pub(crate) fn scale_of(scale: &Scale<&[u8]>, request: usize, kv_head: usize) -> f32 {
    // A batch of no requests may still have padding.
    let scales = scale.device().filter(|scales| !scales.is_empty());
    scales.map(|scales| by_head(scales, request, kv_head) as f32).or(scale.host()).unwrap_or(1.0)
}

pub(crate) fn offset_of(offset: &Offset<&[u8]>, request: usize) -> i64 {
    offset.device().map(|offsets| element(offsets, &[request]) as i64).or(offset.host()).unwrap_or(0)
}

/// The elements along the last axis, at `at` on the others.
pub(crate) fn last_axis<'a>(tensor: &Tensor<&'a [u8]>, at: &[usize]) -> impl Iterator<Item = f64> + use<'a> {
    let (start, dtype, buffer) = (byte_offset(tensor, at), tensor.dtype, tensor.buffer);
    let step = tensor.strides[at.len()].saturating_mul(dtype.bytes());
    (0..tensor.shape[at.len()]).map(move |i| decode(dtype, &buffer[start + i * step..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_is_the_ocp_variant() {
        assert_eq!(decode(DType::E4M3, &[0x40]), 2.0);
        assert_eq!(decode(DType::E4M3, &[0x7e]), 448.0);
        assert_eq!(decode(DType::E4M3, &[0x80]).to_bits(), (-0f64).to_bits());
        assert!(decode(DType::E4M3, &[0x7f]).is_nan());
    }

    #[test]
    fn every_finite_fp8_code_survives_a_round_trip() {
        for (dtype, code) in
            [DType::E4M3, DType::E5M2].into_iter().flat_map(|t| (0..=255).map(move |c| (t, c)))
        {
            let (value, mut again) = (decode(dtype, &[code]), [0]);
            encode(dtype, value, &mut again);
            assert!(!value.is_finite() || again == [code], "{dtype} {code:#x}");
        }
    }
}
