//! MFMA. It ignores the mask of active lanes. Sums are exact until their one rounding, as the chip's need not be.

use super::decoder::{Action, Decoder, Place};
use super::formats::{Format, power_of_two};
use crate::run::wave::{WAVE, Wave};

/// The elements of a row that share a scale.
const SCALED_BLOCK: usize = 32;

/// A, or B transposed: `size` rows of `depth` elements.
#[derive(Clone, Copy)]
struct Factor {
    place: Place,
    format: Format,
    /// A register, and which of its bytes.
    scale: Option<(Place, usize)>,
}

impl Factor {
    /// By depth, then row. A lane holds a run of its row, in which the next `size` lanes follow it. A run is at
    /// most four registers long, so with eight a lane has a second run in the row's second half.
    fn read(self, wave: &Wave, size: usize, depth: usize) -> Vec<f64> {
        let (per_word, mut elements) = (32 / self.format.bits(), vec![0.0; size * depth]);
        let run = per_word * self.place.words.min(4);
        for word in 0..self.place.words {
            for (lane, bits) in self.place.word(wave, word).into_iter().enumerate() {
                let first = word / 4 * depth / 2 + lane / size * run + word % 4 * per_word;
                for n in 0..per_word {
                    elements[(first + n) * size + lane % size] = self.format.element(bits.into(), n).into();
                }
            }
        }
        if let Some((scales, byte)) = self.scale {
            let scales = scales.lanes(wave).map(|word| f64::from(power_of_two(word >> (8 * byte))));
            for (at, element) in elements.iter_mut().enumerate() {
                *element *= scales[at / size / SCALED_BLOCK * size + at % size];
            }
        }
        elements
    }
}

/// A lane holds part of a column of the sums: runs of four rows, which the next `size` lanes continue.
fn multiply(wave: &mut Wave, [to, sums]: [Place; 2], factors: [Factor; 2], size: usize, depth: usize) {
    let [a, b] = factors.map(|factor| factor.read(wave, size, depth));
    let mut products = vec![0.0; size * size];
    for (a, b) in a.chunks(size).zip(b.chunks(size)) {
        for (row, a) in products.chunks_mut(size).zip(a) {
            row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    // A constant stands for every sum.
    let old: Vec<_> =
        (0..to.words).map(|word| sums.word(wave, if sums.words == 0 { 0 } else { word })).collect();
    for (word, old) in old.iter().enumerate() {
        wave.set_vector(to.first, word, u64::MAX, |lane| {
            let row = 4 * (word / 4 * (WAVE / size) + lane / size) + word % 4;
            ((f64::from(f32::from_bits(old[lane])) + products[row * size + lane % size]) as f32).to_bits()
        });
    }
}

pub fn decode(it: &Decoder) -> Option<Action> {
    let is_scaled = it.words[2] == "scale";
    let ["f32", shape, ref types @ ..] = it.words[2 + usize::from(is_scaled)..] else { return None };
    let (size, depth): (usize, usize) = match shape.split('x').flat_map(str::parse).collect::<Vec<_>>()[..] {
        [rows @ (16 | 32), _, depth] => (rows, depth),
        _ => return None,
    };
    let coded = |key| match it.number(key).unwrap_or(0) {
        0 => Some(Format::E4m3),
        1 => Some(Format::E5m2),
        4 => Some(Format::E2m1),
        _ => None,
    };
    let formats = match *types {
        ["f8f6f4"] => [coded("cbsz")?, coded("blgp")?],
        [both] => [Format::named(both)?; 2],
        [a, b] => [Format::named(a)?, Format::named(b)?],
        _ => return None,
    };
    let ([to, a, b, sums], scales) = (it.places(0), it.places::<2>(4));
    let (low, high) = (it.list("op_sel", 0), it.list("op_sel_hi", 1));
    let factors = [0, 1].map(|n| {
        let scale = is_scaled.then_some((scales[n], low[n] + 2 * high[n]));
        Factor { place: [a, b][n], format: formats[n], scale }
    });
    let is_whole = |factor: &Factor| 32 * WAVE * factor.place.words == size * depth * factor.format.bits();
    factors
        .iter()
        .all(is_whole)
        .then(|| Action::compute(move |wave| multiply(wave, [to, sums], factors, size, depth)))
}
