//! Scalar arithmetic.

use super::compare::integer_test;
use super::decoder::{Action, Decoder};
use crate::code::Register;

/// How an operation on two numbers, which have the width of its sources, treats the condition.
#[derive(Clone, Copy)]
enum Function {
    /// It leaves it alone.
    Quiet(fn(u64, u64) -> u64),
    /// It says whether the result is other than zero.
    Logic(fn(u64, u64) -> u64),
    /// It is read, and set.
    Flagged(fn(u64, u64, bool) -> (u64, bool)),
}
use Function::*;

fn signed(x: u64) -> i64 {
    (x as i32).into()
}

fn carried(sum: u64) -> (u64, bool) {
    (sum, sum >> 32 != 0)
}

fn overflowed(sum: i64) -> (u64, bool) {
    (sum as u64, sum != signed(sum as u64))
}

fn chosen(a: u64, b: u64, is_first: bool) -> (u64, bool) {
    (if is_first { a } else { b }, is_first)
}

/// The field that `b` describes, moved to the top of 64 bits, and the shift that brings it down.
fn field(a: u64, b: u64) -> (u64, u64) {
    let (offset, width) = (b & 31, (b >> 16 & 127).min(32));
    if width == 0 { (0, 0) } else { (a >> offset << (64 - width), 64 - width) }
}

fn function(name: &str) -> Option<Function> {
    Some(match name {
        "mov_b32" | "mov_b64" => Quiet(|a, _| a),
        "movk_i32" | "sext_i32_i16" => Quiet(|a, _| a as i16 as u64),
        "sext_i32_i8" => Quiet(|a, _| a as i8 as u64),
        "cselect_b32" | "cselect_b64" => Flagged(chosen),
        "add_u32" => Flagged(|a, b, _| carried(a + b)),
        "addc_u32" => Flagged(|a, b, carry| carried(a + b + u64::from(carry))),
        "sub_u32" => Flagged(|a, b, _| carried(a.wrapping_sub(b))),
        "subb_u32" => Flagged(|a, b, borrow| carried(a.wrapping_sub(b + u64::from(borrow)))),
        "add_i32" => Flagged(|a, b, _| overflowed(signed(a) + signed(b))),
        "addk_i32" => Flagged(|a, b, _| overflowed(signed(a) + i64::from(b as i16))),
        "sub_i32" => Flagged(|a, b, _| overflowed(signed(a) - signed(b))),
        "lshl1_add_u32" => Flagged(|a, b, _| carried((a << 1) + b)),
        "lshl2_add_u32" => Flagged(|a, b, _| carried((a << 2) + b)),
        "lshl3_add_u32" => Flagged(|a, b, _| carried((a << 3) + b)),
        "lshl4_add_u32" => Flagged(|a, b, _| carried((a << 4) + b)),
        "min_u32" => Flagged(|a, b, _| chosen(a, b, a < b)),
        "max_u32" => Flagged(|a, b, _| chosen(a, b, a >= b)),
        "min_i32" => Flagged(|a, b, _| chosen(a, b, signed(a) < signed(b))),
        "max_i32" => Flagged(|a, b, _| chosen(a, b, signed(a) >= signed(b))),
        "abs_i32" => Logic(|a, _| signed(a).unsigned_abs()),
        "mul_i32" => Quiet(|a, b| a * b),
        "mulk_i32" => Quiet(|a, b| a.wrapping_mul(b as i16 as u64)),
        "mul_hi_u32" => Quiet(|a, b| (a * b) >> 32),
        "mul_hi_i32" => Quiet(|a, b| ((signed(a) * signed(b)) >> 32) as u64),
        "and_b32" | "and_b64" => Logic(|a, b| a & b),
        "or_b32" | "or_b64" => Logic(|a, b| a | b),
        "xor_b32" | "xor_b64" => Logic(|a, b| a ^ b),
        "andn2_b32" | "andn2_b64" => Logic(|a, b| a & !b),
        "orn2_b32" | "orn2_b64" => Logic(|a, b| a | !b),
        "nand_b32" | "nand_b64" => Logic(|a, b| !(a & b)),
        "nor_b32" | "nor_b64" => Logic(|a, b| !(a | b)),
        "xnor_b32" | "xnor_b64" => Logic(|a, b| !(a ^ b)),
        "not_b32" | "not_b64" => Logic(|a, _| !a),
        "lshl_b32" => Logic(|a, b| a << (b & 31)),
        "lshl_b64" => Logic(|a, b| a << (b & 63)),
        "lshr_b32" => Logic(|a, b| a >> (b & 31)),
        "lshr_b64" => Logic(|a, b| a >> (b & 63)),
        "ashr_i32" => Logic(|a, b| (signed(a) >> (b & 31)) as u64),
        "ashr_i64" => Logic(|a, b| (a as i64 >> (b & 63)) as u64),
        "bfe_u32" => Logic(|a, b| field(a, b).0 >> field(a, b).1),
        "bfe_i32" => Logic(|a, b| (field(signed(a) as u64, b).0 as i64 >> field(a, b).1) as u64),
        "bfm_b32" => Quiet(|a, b| ((1 << (a & 31)) - 1) << (b & 31)),
        "bitset0_b32" => Quiet(|a, b| a & !(1 << (b & 31))),
        "bitset1_b32" => Quiet(|a, b| a | 1 << (b & 31)),
        "brev_b32" => Quiet(|a, _| a.reverse_bits() >> 32),
        "bcnt1_i32_b32" | "bcnt1_i32_b64" => Logic(|a, _| a.count_ones().into()),
        "ff1_i32_b32" | "ff1_i32_b64" => Quiet(|a, _| if a == 0 { !0 } else { a.trailing_zeros().into() }),
        "flbit_i32_b32" => Quiet(|a, _| if a == 0 { !0 } else { (a as u32).leading_zeros().into() }),
        "flbit_i32_b64" => Quiet(|a, _| if a == 0 { !0 } else { a.leading_zeros().into() }),
        "pack_ll_b32_b16" => Quiet(|a, b| a & 0xffff | b << 16),
        _ => return None,
    })
}

fn arithmetic(it: &Decoder) -> Option<Action> {
    let (function, [to]) = (function(it.name)?, it.places(0));
    let updates = ["addk", "mulk", "bitset0", "bitset1"].contains(&it.words[1]);
    let [a, b] = it.places(usize::from(!updates));
    let (sources, results) =
        (u64::MAX >> if it.name.ends_with("64") { 0 } else { 32 }, u64::MAX >> (64 - 32 * to.words));
    Some(Action::compute(move |wave| {
        let (a, b) = (a.scalar(wave) & sources, b.scalar(wave) & sources);
        let (result, scc) = match function {
            Quiet(function) => (function(a, b), wave.scc()),
            Logic(function) => (function(a, b), function(a, b) & results != 0),
            Flagged(function) => function(a, b, wave.scc()),
        };
        to.set_scalar(wave, result);
        wave.set_scc(scc);
    }))
}

pub fn decode(it: &Decoder, base: u64) -> Option<Action> {
    let [a, b] = it.places(0);
    Some(match it.words[1..] {
        // Waves run one at a time, so these change nothing.
        ["nop" | "setprio" | "sleep"] => Action::Nothing,
        ["getpc", "b64"] => {
            let next = base + it.instruction.end;
            Action::compute(move |wave| a.set_scalar(wave, next))
        }
        [form @ ("cmp" | "cmpk"), relation, ty] => {
            let (test, is_short) = (integer_test(relation, ty)?, (form, ty) == ("cmpk", "i32"));
            let extend = move |b| if is_short { b as i16 as u64 } else { b };
            Action::compute(move |wave| wave.set_scc(test(a.scalar(wave), extend(b.scalar(wave)))))
        }
        [form @ ("bitcmp0" | "bitcmp1"), "b32"] => {
            let bit = u64::from(form == "bitcmp1");
            Action::compute(move |wave| wave.set_scc(a.scalar(wave) >> (b.scalar(wave) & 31) & 1 == bit))
        }
        [verb, "saveexec", "b64"] => {
            let Logic(function) = function(&format!("{verb}_b64"))? else { return None };
            Action::compute(move |wave| {
                let (old, new) = (wave.exec(), function(b.scalar(wave), wave.exec()));
                a.set_scalar(wave, old);
                wave.set_scalar(Register::EXEC, 2, new);
                wave.set_scc(new != 0);
            })
        }
        _ => return arithmetic(it),
    })
}
