//! Arithmetic on pairs.

use super::decoder::{Action, Decoder};
use super::formats::Format;
use super::vector::float;

pub fn decode(it: &Decoder) -> Option<Action> {
    let ([to], sources) = (it.places(0), it.places::<3>(1));
    let ["v", "pk", verb, ty] = it.words[..] else { return None };
    let picks = [it.list("op_sel", 0), it.list("op_sel_hi", 1)];
    if (verb, ty) == ("mov", "b32") {
        return Some(Action::compute(move |wave| {
            let [low, high] = [0, 1].map(|n| sources[n].word(wave, picks[0][n]));
            to.set(wave, |lane| u64::from(high[lane]) << 32 | u64::from(low[lane]));
        }));
    }
    let (function, format) = (float(&format!("{verb}_f32"))?, Format::named(ty)?);
    let signs = [it.list("neg_lo", 0), it.list("neg_hi", 0)];
    Some(Action::compute(move |wave| {
        let pairs = sources.map(|source| source.wide(wave));
        let element = |lane: usize, half: usize| {
            let [a, b, c] = [0, 1, 2].map(|n| {
                let x = format.element(pairs[n][lane], picks[half][n]);
                if signs[half][n] == 1 { -x } else { x }
            });
            u64::from(format.encode(function(a, b, c)))
        };
        let results: [u64; 64] =
            std::array::from_fn(|lane| element(lane, 1) << format.bits() | element(lane, 0));
        to.set(wave, |lane| results[lane]);
    }))
}
