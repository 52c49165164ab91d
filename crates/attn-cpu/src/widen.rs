//! A cache's rows as f32, by the instructions at hand.

use crate::isa::Kernels;
use crate::number::decode;
use attn_spec::DType;

/// Decodes whole sixteens of elements as f16 codes times `factor`, and gives how many that is.
#[inline(always)]
fn decode_through_f16<const N: usize>(
    kernels: impl Kernels,
    bytes: &[u8],
    values: &mut [f32],
    factor: f32,
    to_f16: impl Fn([u8; N]) -> u16,
) -> usize {
    let sixteens = bytes.as_chunks().0.as_chunks::<16>().0;
    for (values, elements) in values.as_chunks_mut::<16>().0.iter_mut().zip(sixteens) {
        let mut codes = [0; 16];
        for (code, element) in codes.iter_mut().zip(elements) {
            *code = to_f16(*element);
        }
        for (value, widened) in values.iter_mut().zip(kernels.widen_f16(codes)) {
            *value = widened * factor;
        }
    }
    values.len() / 16 * 16
}

#[inline(always)]
pub fn e5m2_to_f16([code]: [u8; 1]) -> u16 {
    u16::from(code) << 8
}

pub const E4M3_FACTOR: f32 = 256.0;

/// The f16 that is smaller by that factor, subnormal numbers included.
#[inline(always)]
pub fn e4m3_to_f16([code]: [u8; 1]) -> u16 {
    let half = (i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbf80;
    // Only NaN's code carries into the exponent's top bit.
    half | (half + 0x80) & 0x4000
}

/// [`decode`] for the rows of a cache. Processors widen f16 in one instruction, and every fp8 fits in that.
#[inline(always)]
pub fn decode_row(kernels: impl Kernels, dtype: DType, bytes: &[u8], values: &mut [f32]) {
    let done = match dtype {
        DType::F16 => decode_through_f16(kernels, bytes, values, 1.0, u16::from_le_bytes),
        DType::E5M2 => decode_through_f16(kernels, bytes, values, 1.0, e5m2_to_f16),
        DType::E4M3 => decode_through_f16(kernels, bytes, values, E4M3_FACTOR, e4m3_to_f16),
        _ => 0,
    };
    decode(dtype, &bytes[done * dtype.bytes()..], &mut values[done..]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::{Isa, Task};
    use crate::number::decode_one;
    use strum::VariantArray;

    #[test]
    fn a_row_widens_every_code_as_it_does_alone() {
        struct Row<'a>(DType, &'a [u8]);
        impl Task for Row<'_> {
            type Output = Vec<f32>;
            fn run<K: Kernels>(self, kernels: K) -> Vec<f32> {
                let mut values = vec![0.0; self.1.len() / self.0.bytes()];
                decode_row(kernels, self.0, self.1, &mut values);
                values
            }
        }
        // The last three codes leave a part of a sixteen.
        let bytes = Vec::from_iter((0..=u16::MAX).chain(0x3c3c..0x3c3f).flat_map(u16::to_le_bytes));
        for dtype in [DType::F16, DType::E4M3, DType::E5M2] {
            for isa in Isa::VARIANTS.iter().filter(|isa| isa.is_available()) {
                let row = isa.run(Row(dtype, &bytes)).unwrap();
                for (value, code) in row.into_iter().zip(bytes.chunks(dtype.bytes())) {
                    let alone = decode_one(dtype, code);
                    let is_same = value.to_bits() == alone.to_bits() || (value.is_nan() && alone.is_nan());
                    assert!(is_same, "{isa} makes {value} of {dtype:?} {code:x?}");
                }
            }
        }
    }
}
