//! Vector arithmetic.

use super::decoder::{Action, Decoder};
use super::lanewise;
use super::selectors::{Dpp, Field, Source};
use crate::run::wave::lanes;

fn i24(x: u32) -> i64 {
    ((x << 8) as i32 >> 8).into()
}

fn u24(x: u32) -> u64 {
    (x & 0xff_ffff).into()
}

fn ones(bits: u32) -> u32 {
    (1 << (bits & 31)) - 1
}

fn median<T: Ord + Copy>(a: T, b: T, c: T) -> T {
    a.min(b).max(a.max(b).min(c))
}

/// Each byte of `selectors` picks a byte of `high` and `low`, a sign, or a constant.
fn permuted(high: u32, low: u32, selectors: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes(selectors.to_le_bytes().map(|selector| match usize::from(selector) {
        n @ 0..8 => bytes[n],
        n @ 8..12 => (bytes[2 * (n - 8) + 1] as i8 >> 7) as u8,
        12 => 0,
        _ => 0xff,
    }))
}

fn integer(it: &Decoder) -> Option<fn(u32, u32, u32) -> u32> {
    Some(match it.name {
        "mov_b32" | "accvgpr_read_b32" | "accvgpr_write_b32" | "accvgpr_mov_b32" => |a, _, _| a,
        "add_u32" if it.has("clamp") => |a, b, _| a.saturating_add(b),
        "sub_u32" if it.has("clamp") => |a, b, _| a.saturating_sub(b),
        "add_u32" | "add_i32" | "add3_u32" => |a, b, c| a.wrapping_add(b).wrapping_add(c),
        "sub_u32" | "sub_i32" => |a, b, _| a.wrapping_sub(b),
        "subrev_u32" => |a, b, _| b.wrapping_sub(a),
        "mul_lo_u32" => |a, b, _| a.wrapping_mul(b),
        "mul_hi_u32" => |a, b, _| ((u64::from(a) * u64::from(b)) >> 32) as u32,
        "mul_hi_i32" => |a, b, _| ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u32,
        "mul_u32_u24" | "mad_u32_u24" => |a, b, c| ((u24(a) * u24(b)) as u32).wrapping_add(c),
        "mul_i32_i24" | "mad_i32_i24" => |a, b, c| ((i24(a) * i24(b)) as u32).wrapping_add(c),
        "mul_hi_u32_u24" => |a, b, _| ((u24(a) * u24(b)) >> 32) as u32,
        "min_u32" => |a, b, _| a.min(b),
        "max_u32" | "max3_u32" => |a, b, c| a.max(b).max(c),
        "min3_u32" => |a, b, c| a.min(b).min(c),
        "med3_u32" => median,
        "min_i32" => |a, b, _| (a as i32).min(b as i32) as u32,
        "max_i32" => |a, b, _| (a as i32).max(b as i32) as u32,
        "min3_i32" => |a, b, c| (a as i32).min(b as i32).min(c as i32) as u32,
        "max3_i32" => |a, b, c| (a as i32).max(b as i32).max(c as i32) as u32,
        "med3_i32" => |a, b, c| median(a as i32, b as i32, c as i32) as u32,
        "not_b32" => |a, _, _| !a,
        "and_b32" | "and_or_b32" => |a, b, c| a & b | c,
        "or_b32" | "or3_b32" => |a, b, c| a | b | c,
        "xor_b32" | "xad_u32" => |a, b, c| (a ^ b).wrapping_add(c),
        "xnor_b32" => |a, b, _| !(a ^ b),
        "lshlrev_b32" => |a, b, _| b << (a & 31),
        "lshrrev_b32" => |a, b, _| b >> (a & 31),
        "ashrrev_i32" => |a, b, _| (b as i32 >> (a & 31)) as u32,
        "lshl_add_u32" => |a, b, c| (a << (b & 31)).wrapping_add(c),
        "add_lshl_u32" => |a, b, c| a.wrapping_add(b) << (c & 31),
        "lshl_or_b32" => |a, b, c| a << (b & 31) | c,
        "alignbit_b32" => |a, b, c| ((u64::from(a) << 32 | u64::from(b)) >> (c & 31)) as u32,
        "bfe_u32" => |a, b, c| a >> (b & 31) & ones(c),
        "bfe_i32" => |a, b, c| match c & 31 {
            0 => 0,
            bits => (a as i32 >> (b & 31) << (32 - bits) >> (32 - bits)) as u32,
        },
        "bfi_b32" => |a, b, c| a & b | !a & c,
        "bfm_b32" => |a, b, _| ones(a) << (b & 31),
        "bfrev_b32" => |a, _, _| a.reverse_bits(),
        "bcnt_u32_b32" => |a, b, _| a.count_ones().wrapping_add(b),
        "ffbh_u32" => |a, _, _| if a == 0 { !0 } else { a.leading_zeros() },
        "ffbl_b32" => |a, _, _| if a == 0 { !0 } else { a.trailing_zeros() },
        "perm_b32" => permuted,
        "add_u16" => |a, b, _| a.wrapping_add(b) & 0xffff,
        "sub_u16" => |a, b, _| a.wrapping_sub(b) & 0xffff,
        "mul_lo_u16" => |a, b, _| a.wrapping_mul(b) & 0xffff,
        "min_u16" => |a, b, _| (a & 0xffff).min(b & 0xffff),
        "max_u16" => |a, b, _| (a & 0xffff).max(b & 0xffff),
        "lshlrev_b16" => |a, b, _| b << (a & 15) & 0xffff,
        "lshrrev_b16" => |a, b, _| (b & 0xffff) >> (a & 15),
        _ => return None,
    })
}

/// A NaN loses to any number, and -0 is less than 0.
fn max(a: f32, b: f32) -> f32 {
    if a.is_nan() || (!b.is_nan() && a.total_cmp(&b).is_lt()) { b } else { a }
}

fn min(a: f32, b: f32) -> f32 {
    -max(-a, -b)
}

/// The transcendental unit knows no subnormals.
fn flushed(function: fn(f32) -> f32, x: f32) -> f32 {
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    flush(function(flush(x)))
}

pub fn float(name: &str) -> Option<fn(f32, f32, f32) -> f32> {
    Some(match name {
        "add_f32" => |a, b, _| a + b,
        "sub_f32" => |a, b, _| a - b,
        "subrev_f32" => |a, b, _| b - a,
        "mul_f32" => |a, b, _| a * b,
        "fma_f32" | "fmac_f32" | "fmamk_f32" | "fmaak_f32" | "div_fmas_f32" => f32::mul_add,
        // The last step of a division has both operands, so the steps before it need not be exact.
        "div_fixup_f32" => |_, denominator, numerator| numerator / denominator,
        "max_f32" => |a, b, _| max(a, b),
        "min_f32" => |a, b, _| min(a, b),
        "max3_f32" => |a, b, c| max(max(a, b), c),
        "min3_f32" => |a, b, c| min(min(a, b), c),
        "maximum3_f32" => |a, b, c| [a, b, c].into_iter().find(|x| x.is_nan()).unwrap_or(max(max(a, b), c)),
        "minimum3_f32" => |a, b, c| [a, b, c].into_iter().find(|x| x.is_nan()).unwrap_or(min(min(a, b), c)),
        "med3_f32" => |a, b, c| {
            if [a, b, c].iter().any(|x| x.is_nan()) {
                min(min(a, b), c)
            } else {
                max(min(a, b), min(max(a, b), c))
            }
        },
        "rndne_f32" => |a, _, _| a.round_ties_even(),
        "trunc_f32" => |a, _, _| a.trunc(),
        "floor_f32" => |a, _, _| a.floor(),
        "ceil_f32" => |a, _, _| a.ceil(),
        "ldexp_f32" => |a, b, _| (f64::from(a) * 2f64.powi((b.to_bits() as i32).clamp(-400, 400))) as f32,
        "exp_f32" => |a, _, _| flushed(f32::exp2, a),
        "log_f32" => |a, _, _| flushed(f32::log2, a),
        "rcp_f32" | "rcp_iflag_f32" => |a, _, _| flushed(f32::recip, a),
        "sqrt_f32" => |a, _, _| flushed(f32::sqrt, a),
        "rsq_f32" => |a, _, _| flushed(|a| a.sqrt().recip(), a),
        _ => return None,
    })
}

/// With results of 64 bits.
fn wide(name: &str) -> Option<fn(u64, u64, u64) -> u64> {
    Some(match name {
        "mov_b64" => |a, _, _| a,
        "lshl_add_u64" => |a, b, c| (a << (b & 7)).wrapping_add(c),
        "lshlrev_b64" => |a, b, _| b << (a & 63),
        "lshrrev_b64" => |a, b, _| b >> (a & 63),
        "ashrrev_i64" => |a, b, _| (b as i64 >> (a & 63)) as u64,
        _ => return None,
    })
}

/// With a second result, the mask of lanes in which the first does not fit. The third source is a carry, or wide.
fn carrying(name: &str) -> Option<fn(i128, i128, i128) -> i128> {
    Some(match name {
        "add_co_u32" | "addc_co_u32" => |a, b, carry| a + b + carry,
        "sub_co_u32" | "subb_co_u32" => |a, b, borrow| a - b - borrow,
        "subrev_co_u32" | "subbrev_co_u32" => |a, b, borrow| b - a - borrow,
        "mad_u64_u32" => |a, b, c| a * b + c,
        "mad_i64_i32" => |a, b, c| i128::from(a as i32) * i128::from(b as i32) + i128::from(c as i64),
        "div_scale_f32" => |a, _, _| a,
        _ => return None,
    })
}

fn with_carry(it: &Decoder, function: fn(i128, i128, i128) -> i128) -> Option<Action> {
    let ([to, carries, _, _, c], [a, b, _], has_carry) =
        (it.places(0), Source::all(it, 2)?, it.name.contains("_co_"));
    Some(Action::compute(move |wave| {
        let (a, b) = (a.lanes(wave), b.lanes(wave));
        let c = if has_carry { std::array::from_fn(|lane| c.scalar(wave) >> lane & 1) } else { c.wide(wave) };
        let result = |lane: usize| function(a[lane].into(), b[lane].into(), c[lane].into());
        let mask =
            lanes(wave.exec()).map(|lane| u64::from(result(lane) >> (32 * to.words) != 0) << lane).sum();
        to.set(wave, |lane| result(lane) as u64);
        carries.set_scalar(wave, mask);
    }))
}

fn select(it: &Decoder) -> Option<Action> {
    let ([to, _, _, mask], [a, b, _], dpp) = (it.places(0), Source::all(it, 1)?, Dpp::of(it));
    let field =
        Field::named(it, "dst_sel").filter(|_| matches!(it.text("dst_unused"), None | Some("UNUSED_PAD")))?;
    Some(Action::compute(move |wave| {
        let (a, b, mask) = (a.lanes(wave), b.lanes(wave), mask.scalar(wave));
        let (a, active) = dpp.as_ref().map_or((a, wave.exec()), |dpp| dpp.apply(&a, wave.exec()));
        wave.set_vector(to.first, 0, active, |lane| {
            field.put(0, if mask >> lane & 1 == 1 { b[lane] } else { a[lane] })
        });
    }))
}

pub fn decode(it: &Decoder) -> Option<Action> {
    if let Some(function) = integer(it) {
        return lanewise::action(it, false, move |[a, b, c], _| function(a, b, c));
    }
    if let Some(function) = float(it.name) {
        let is_clamped = it.has("clamp");
        return lanewise::action(it, it.name == "fmac_f32", move |sources, _| {
            let [a, b, c] = sources.map(f32::from_bits);
            let result = function(a, b, c);
            (if is_clamped { min(max(result, 0.0), 1.0) } else { result }).to_bits()
        });
    }
    if let Some(function) = wide(it.name) {
        let ([to], sources) = (it.places(0), it.places(1));
        return Some(Action::compute(move |wave| {
            let [a, b, c] = sources.map(|source| source.wide(wave));
            to.set(wave, |lane| function(a[lane], b[lane], c[lane]));
        }));
    }
    match it.name {
        "nop" => Some(Action::Nothing),
        "cndmask_b32" => select(it),
        "bitop3_b32" | "bitop3_b16" => {
            let (table, kept) =
                (it.number("bitop3").unwrap_or(0), if it.name.ends_with("16") { 0xffff } else { !0 });
            lanewise::action(it, false, move |[a, b, c], _| {
                let literal = |x: u32, is_set| if is_set != 0 { x } else { !x };
                let terms = (0..8).filter(|row| table >> row & 1 == 1);
                terms
                    .fold(0, |sum, row| sum | literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1))
                    & kept
            })
        }
        "mbcnt_lo_u32_b32" | "mbcnt_hi_u32_b32" => {
            let half = if it.name.contains("_hi_") { 32 } else { 0 };
            lanewise::action(it, false, move |[a, b, _], lane| {
                (a & (((1u64 << lane) - 1) >> half) as u32).count_ones().wrapping_add(b)
            })
        }
        name => with_carry(it, carrying(name)?),
    }
}
