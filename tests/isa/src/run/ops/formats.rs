//! The formats of floats. Those of eight bits and fewer are OCP's.

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F32,
    F16,
    Bf16,
    E4m3,
    E5m2,
    E2m1,
}

/// The size of a finite number, from its code without the sign.
fn size(code: u32, mantissa_bits: u32, bias: i32) -> f32 {
    let (exponent, mantissa) = (code >> mantissa_bits, code & ((1 << mantissa_bits) - 1));
    let significand = mantissa | u32::from(exponent > 0) << mantissa_bits;
    significand as f32 * power_of_two((127 + exponent.max(1) as i32 - bias) as u32 - mantissa_bits)
}

/// The value of an e8m0 scale, which is also the exponent of an f32.
pub fn power_of_two(code: u32) -> f32 {
    match code & 255 {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        code => f32::from_bits(code << 23),
    }
}

impl Format {
    /// As mnemonics name it.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "f32" => Self::F32,
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "fp8" => Self::E4m3,
            "bf8" => Self::E5m2,
            "fp4" => Self::E2m1,
            _ => return None,
        })
    }

    pub fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4m3 | Self::E5m2 => 8,
            Self::E2m1 => 4,
        }
    }

    /// The `nth` of the numbers packed in `bits`, from the lowest.
    pub fn element(self, bits: u64, nth: usize) -> f32 {
        let code = (bits >> (nth * self.bits())) as u32;
        let signed = |size: f32| if code >> (self.bits() - 1) & 1 == 1 { -size } else { size };
        match self {
            Self::F32 => f32::from_bits(code),
            Self::Bf16 => f32::from_bits(code << 16),
            Self::F16 => f16::from_bits(code as u16).to_f32(),
            Self::E5m2 => f16::from_bits((code << 8) as u16).to_f32(),
            Self::E4m3 if code & 127 == 127 => f32::NAN,
            Self::E4m3 => signed(size(code & 127, 3, 7)),
            Self::E2m1 => signed(size(code & 7, 1, 1)),
        }
    }

    /// Rounds to nearest even. Too large a number becomes NaN in e4m3, infinity in e5m2, and the largest in e2m1.
    pub fn encode(self, x: f32) -> u32 {
        let (mantissa_bits, bias, last, nan) = match self {
            Self::F32 => return x.to_bits(),
            Self::F16 => return f16::from_f32(x).to_bits().into(),
            Self::Bf16 => return bf16::from_f32(x).to_bits().into(),
            Self::E4m3 => (3, 7, 127, 127),
            Self::E5m2 => (2, 15, 124, 126),
            Self::E2m1 => (1, 1, 7, 7),
        };
        let rounds_to = |code: &u32| {
            let middle = (size(*code, mantissa_bits, bias) + size(code + 1, mantissa_bits, bias)) / 2.0;
            x.abs() < middle || (x.abs() == middle && code.is_multiple_of(2))
        };
        let code = if x.is_nan() { nan } else { (0..last).find(rounds_to).unwrap_or(last) };
        code | u32::from(x.is_sign_negative()) << (self.bits() - 1)
    }
}
