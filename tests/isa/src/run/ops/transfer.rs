//! Between the registers of the active lanes and bytes, lane after lane.

use super::decoder::{Decoder, Place};
use crate::run::wave::{Lanes, WAVE, Wave, lanes};

#[derive(Clone, Copy)]
pub struct Transfer {
    /// The bytes of each lane.
    pub size: usize,
    is_signed: bool,
    /// Whether fewer than four bytes are in the high half of their register.
    is_high: bool,
}

impl Transfer {
    pub fn new(it: &Decoder, size: usize) -> Self {
        let is_signed = it.words.iter().any(|word| ["i8", "i16", "sbyte", "sshort"].contains(word));
        Self { size, is_signed, is_high: it.name.ends_with("d16_hi") }
    }

    pub fn bytes(self, wave: &Wave, from: Place) -> Vec<u8> {
        let words: Vec<_> = (0..from.words).map(|word| from.word(wave, word)).collect();
        let of_lane = |lane: usize| {
            let bytes = words.iter().flat_map(move |word| word[lane].to_le_bytes());
            bytes.skip(2 * usize::from(self.is_high)).take(self.size)
        };
        lanes(wave.exec()).flat_map(of_lane).collect()
    }

    /// Fills the registers of `to` from the one numbered `first`.
    pub fn fill(self, wave: &mut Wave, to: Place, first: usize, bytes: &[u8]) {
        for word in 0..self.size.div_ceil(4) {
            let mut values: Lanes = [0; WAVE];
            for (lane, bytes) in lanes(wave.exec()).zip(bytes.chunks(self.size)) {
                values[lane] = match bytes[4 * word..] {
                    [a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]),
                    [a, b] if self.is_signed => i16::from_le_bytes([a, b]) as u32,
                    [a] if self.is_signed => a as i8 as u32,
                    ref short => short.iter().rev().fold(0, |high, byte| high << 8 | u32::from(*byte)),
                } << (16 * u32::from(self.is_high));
            }
            wave.set_vector(to.first, first + word, wave.exec(), |lane| values[lane]);
        }
    }
}
