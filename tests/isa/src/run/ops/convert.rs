//! Conversions.

use super::decoder::{Action, Decoder, Place};
use super::formats::{Format, power_of_two};
use super::lanewise;
use super::selectors::{Field, Source};
use crate::run::wave::{Lanes, WAVE, Wave};

fn plain(name: &str) -> Option<fn(u32) -> u32> {
    Some(match name {
        "cvt_f32_u32" => |a| (a as f32).to_bits(),
        "cvt_f32_i32" => |a| (a as i32 as f32).to_bits(),
        "cvt_u32_f32" => |a| f32::from_bits(a) as u32,
        "cvt_i32_f32" => |a| f32::from_bits(a) as i32 as u32,
        "cvt_f32_ubyte0" => |a| f32::from(a as u8).to_bits(),
        "cvt_f16_f32" => |a| Format::F16.encode(f32::from_bits(a)),
        _ => return None,
    })
}

/// Only the exponent of a scale counts.
fn scales(scale: Option<Place>, wave: &Wave) -> Lanes<f32> {
    scale.map_or([1.0; WAVE], |scale| scale.lanes(wave).map(|bits| power_of_two(bits >> 23)))
}

/// Widens one element or a pair, which `op_sel` picks if there is a scale, and multiplies by that.
fn widen(it: &Decoder, from: Format, to: Format, count: usize, is_scaled: bool) -> Option<Action> {
    let ([result, _, scale], [source, ..]) = (it.places(0), Source::all(it, 1)?);
    let [low, high, ..] = if is_scaled { it.list("op_sel", 0) } else { [0; 4] };
    let first = count * (low + 2 * high);
    Some(Action::compute(move |wave| {
        let (words, scales) = (source.lanes(wave), scales(is_scaled.then_some(scale), wave));
        let element = |lane: usize, n| to.encode(from.element(words[lane].into(), first + n) * scales[lane]);
        result.set(wave, |lane| (0..count).map(|n| u64::from(element(lane, n)) << (n * to.bits())).sum());
    }))
}

/// Divides a pair by any scale, and rounds it into the part of the result that `op_sel` picks. The rest is kept.
fn narrow(it: &Decoder, from: Format, to: Format, is_scaled: bool) -> Action {
    let ([result, a, b], is_packed) = (it.places(0), from != Format::F32);
    let scale = it.operands.last().copied().filter(|_| is_scaled);
    let (picks, bits) = (it.list("op_sel", 0), 2 * to.bits());
    let part = if to == Format::E2m1 { picks[2] + 2 * picks[3] } else { picks[it.operands.len() - 1] };
    let field = Field { shift: (part * bits) as u32, bits: bits as u32 };
    Action::compute(move |wave| {
        let (old, a, b, scales) = (result.lanes(wave), a.lanes(wave), b.lanes(wave), scales(scale, wave));
        result.set(wave, |lane| {
            let pair = u64::from(a[lane]) | if is_packed { 0 } else { u64::from(b[lane]) << 32 };
            let [low, high] = [0, 1].map(|n| to.encode(from.element(pair, n) / scales[lane]));
            field.put(old[lane], high << to.bits() | low).into()
        });
    })
}

/// An `fma` in f32 whose sources, where `op_sel_hi` says so, are f16. So may its result be, in one half of a register.
fn mixed(it: &Decoder, to: Format, half: u32) -> Option<Action> {
    let ([result], sources) = (it.places(0), it.places::<3>(1));
    let (picks, is_half) = (it.list("op_sel", 0), it.list("op_sel_hi", 0).map(|flag| flag == 1));
    let field = Field { shift: 16 * half, bits: to.bits() as u32 };
    (0..3).all(|n| sources[n].words > 0 || !is_half[n]).then(|| {
        Action::compute(move |wave| {
            let [a, b, c] = [0, 1, 2].map(|n| {
                let widen = |word: u32| {
                    if is_half[n] { Format::F16.element(word.into(), picks[n]).to_bits() } else { word }
                };
                sources[n].word(wave, 0).map(|word| f32::from_bits(sources[n].with_sign(widen(word))))
            });
            let old = result.lanes(wave);
            result
                .set(wave, |lane| field.put(old[lane], to.encode(a[lane].mul_add(b[lane], c[lane]))).into());
        })
    })
}

pub fn decode(it: &Decoder) -> Option<Action> {
    if let Some(function) = plain(it.name) {
        return lanewise::action(it, false, move |[a, ..], _| function(a));
    }
    match it.name {
        "fma_mix_f32" => return mixed(it, Format::F32, 0),
        "fma_mixlo_f16" => return mixed(it, Format::F16, 0),
        "fma_mixhi_f16" => return mixed(it, Format::F16, 1),
        _ => {}
    }
    let ["v", "cvt", ref form @ .., to, from] = it.words[..] else { return None };
    let (to, from, is_scaled) = (Format::named(to)?, Format::named(from)?, form.first() == Some(&"scalef32"));
    match form[usize::from(is_scaled)..] {
        [] if to == Format::F32 => widen(it, from, to, 1, is_scaled),
        ["pk"] if to.bits() > from.bits() => widen(it, from, to, 2, is_scaled),
        ["pk"] => Some(narrow(it, from, to, is_scaled)),
        _ => None,
    }
}
