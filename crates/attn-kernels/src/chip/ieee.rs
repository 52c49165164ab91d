//! The arithmetic that decides a cache's bytes, as IEEE 754 defines it: in integers where a chip does not promise that.

use super::arch::Arch;
use cubecl::prelude::*;

const SIZE: u32 = 0x7fff_ffff;
const INFINITY: u32 = 0x7f80_0000;

/// (24 bits of which the highest is set, their biased exponent), for a finite size above 0.
#[cube]
fn unpack(size: u32) -> (u32, i32) {
    let field = size >> 23;
    let digits = size - ((field.max(1) - 1) << 23);
    let shift = digits.max(1).leading_zeros() - 8;
    (digits << shift, field.max(1) as i32 - shift as i32)
}

/// The size nearest `digits / 2^25` at a biased `exponent`. The digits are below 2^27, and odd unless they are exact.
#[cube]
fn pack(digits: u32, exponent: i32) -> u32 {
    let exponent = exponent + (digits >> 26) as i32;
    let dropped = (2 + (digits >> 26) + (1 - exponent).max(0) as u32).min(30);
    let rounded = (digits + (1u32 << (dropped - 1)) - 1 + ((digits >> dropped) & 1)) >> dropped;
    ((((exponent.max(1) - 1) as u32) << 23) + rounded).min(INFINITY)
}

/// `finite` with the sign of the product of `a` and `b`, unless one of them is NaN, or the result `grows` or `shrinks`
/// without end.
#[cube]
fn signed(finite: u32, a: f32, b: f32, grows: bool, shrinks: bool) -> f32 {
    let (a, b) = (u32::reinterpret(a), u32::reinterpret(b));
    let size = select(grows, INFINITY, select(shrinks, 0u32, finite));
    let is_nan = (a & SIZE).max(b & SIZE) > INFINITY || (grows && shrinks);
    f32::reinterpret(select(is_nan, SIZE, size | ((a ^ b) & !SIZE)))
}

#[cube]
pub fn product(a: f32, b: f32, #[comptime] arch: Arch) -> f32 {
    if arch.is_ieee {
        a * b
    } else {
        let sizes = (u32::reinterpret(a) & SIZE, u32::reinterpret(b) & SIZE);
        let (x, y) = (unpack(sizes.0), unpack(sizes.1));
        let low = (x.0 % 4096) * (y.0 % 4096);
        let middle = (x.0 / 4096) * (y.0 % 4096) + (x.0 % 4096) * (y.0 / 4096) + low / 4096;
        let digits = (x.0 / 4096) * (y.0 / 4096) * 8 + middle / 512;
        let finite = pack(digits | ((middle % 512) | (low % 4096)).min(1), x.1 + y.1 - 127);
        signed(finite, a, b, sizes.0.max(sizes.1) == INFINITY, sizes.0.min(sizes.1) == 0)
    }
}

#[cube]
pub fn quotient(a: f32, b: f32, #[comptime] arch: Arch) -> f32 {
    if arch.is_ieee {
        a / b
    } else {
        let sizes = (u32::reinterpret(a) & SIZE, u32::reinterpret(b) & SIZE);
        let (x, y) = (unpack(sizes.0), unpack(sizes.1));
        let (divisor, mut rest, mut digits) = (y.0.max(1), x.0 * 4, 0u32);
        #[unroll]
        for _ in 0..4u32 {
            digits = digits * 256 + rest / divisor;
            rest = rest % divisor * 256;
        }
        let finite = pack(digits | rest.min(1), x.1 - y.1 + 126);
        signed(finite, a, b, sizes.0 == INFINITY || sizes.1 == 0, sizes.0 == 0 || sizes.1 == INFINITY)
    }
}

/// The larger of `size` and the size of `x`, or `size` if `x` is NaN.
#[cube]
pub fn larger_size(size: f32, x: f32, #[comptime] arch: Arch) -> f32 {
    if arch.is_ieee {
        size.max(x.abs())
    } else {
        let bits = u32::reinterpret(x) & SIZE;
        f32::reinterpret(u32::reinterpret(size).max(select(bits > INFINITY, 0u32, bits)))
    }
}
