//! Comparisons.

use super::decoder::{Action, Decoder};
use super::selectors::Source;
use crate::run::wave::lanes;
use std::cmp::Ordering;
use std::num::FpCategory;

/// The outcomes for which a relation holds. `None` is that of NaN.
fn holds(relation: &str) -> Option<impl Fn(Option<Ordering>) -> bool + Copy + use<>> {
    // A bit each for less, equal, greater and unordered.
    let relations =
        ["f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "tru"];
    let bits = relations.iter().position(|name| *name == if relation == "ne" { "lg" } else { relation })?;
    Some(move |order: Option<Ordering>| bits >> order.map_or(3, |order| order as i8 + 1) & 1 == 1)
}

/// For a type such as `u32` or `i64`.
pub fn integer_test(relation: &str, ty: &str) -> Option<impl Fn(u64, u64) -> bool + Copy + use<>> {
    let (holds, bits) = (holds(relation)?, ty.strip_prefix(['u', 'i'])?.parse::<u32>().ok()?);
    let sign = u64::from(ty.starts_with('i')) << 63;
    let key = move |x: u64| x << (64 - bits) ^ sign;
    Some(move |a, b| holds(Some(key(a).cmp(&key(b)))))
}

/// The bit that `v_cmp_class` tests for a number.
fn class(x: f32) -> u32 {
    let size = match x.classify() {
        FpCategory::Nan => return x.to_bits() >> 22 & 1,
        FpCategory::Zero => 0,
        FpCategory::Subnormal => 1,
        FpCategory::Normal => 2,
        FpCategory::Infinite => 3,
    };
    if x.is_sign_negative() { 5 - size } else { 6 + size }
}

fn action(it: &Decoder, test: impl Fn(u64, u64) -> bool + Send + 'static) -> Option<Action> {
    let ([to, wide_a, wide_b], [a, b, _], is_wide) =
        (it.places(0), Source::all(it, 1)?, it.name.ends_with("64"));
    Some(Action::compute(move |wave| {
        let [a, b] = if is_wide {
            [wide_a, wide_b].map(|x| x.wide(wave))
        } else {
            [a, b].map(|x| x.lanes(wave).map(u64::from))
        };
        to.set_scalar(wave, lanes(wave.exec()).map(|lane| u64::from(test(a[lane], b[lane])) << lane).sum());
    }))
}

pub fn decode(it: &Decoder) -> Option<Action> {
    let float = |bits: u64| f32::from_bits(bits as u32);
    match it.words[1..] {
        ["cmp", "class", "f32"] => action(it, move |a, b| b >> class(float(a)) & 1 == 1),
        ["cmp", relation, "f32"] => {
            let holds = holds(relation)?;
            action(it, move |a, b| holds(float(a).partial_cmp(&float(b))))
        }
        ["cmp", relation, ty] => action(it, integer_test(relation, ty)?),
        _ => None,
    }
}
