//! The modifiers that pick part of a register (SDWA), or another lane's (DPP).

use super::decoder::{Decoder, Place};
use crate::run::wave::{Lanes, WAVE, Wave, lanes};

/// Some bits of a word.
#[derive(Clone, Copy)]
pub struct Field {
    pub shift: u32,
    pub bits: u32,
}

impl Field {
    pub fn named<'a>(it: &Decoder<'a>, key: &'a str) -> Option<Self> {
        let (bits, nth) = match it.text(key).and_then(|name| name.split_once('_')) {
            None => (32, "0"),
            Some(("WORD", nth)) => (16, nth),
            Some(("BYTE", nth)) => (8, nth),
            Some(_) => return None,
        };
        Some(Self { shift: bits * nth.parse::<u32>().ok()?, bits })
    }

    pub fn get(self, word: u32, is_signed: bool) -> u32 {
        let (top, down) = (word << (32 - self.bits - self.shift), 32 - self.bits);
        if is_signed { (top as i32 >> down) as u32 } else { top >> down }
    }

    pub fn put(self, word: u32, value: u32) -> u32 {
        let mask = u32::MAX >> (32 - self.bits) << self.shift;
        word & !mask | value << self.shift & mask
    }
}

/// A source of 32 bits or fewer.
#[derive(Clone, Copy)]
pub struct Source(Place, Field);

impl Source {
    /// The three from the operand numbered `first`.
    pub fn all(it: &Decoder, first: usize) -> Option<[Self; 3]> {
        let [a, b, c] = it.places(first);
        let (a, b) = (Self(a, Field::named(it, "src0_sel")?), Self(b, Field::named(it, "src1_sel")?));
        Some([a, b, Self(c, Field { shift: 0, bits: 32 })])
    }

    pub fn lanes(self, wave: &Wave) -> Lanes {
        let Self(place, field) = self;
        if field.bits == 32 {
            return place.lanes(wave);
        }
        place.word(wave, 0).map(|word| place.with_sign(field.get(word, place.is_sign_extended)))
    }
}

/// Where each lane's first source comes from.
pub struct Dpp {
    from: Lanes<Option<usize>>,
    enabled: u64,
    /// Whether a lane with no active source reads zero, instead of sitting out.
    reads_zero: bool,
}

type Pattern = fn(lane: usize, n: usize) -> Option<usize>;

const PATTERNS: [(&str, Pattern); 11] = [
    ("row_shl", |lane, n| (lane % 16 + n < 16).then_some(lane + n)),
    ("row_shr", |lane, n| (lane % 16 >= n).then(|| lane - n)),
    ("row_ror", |lane, n| Some(lane / 16 * 16 + (lane + 16 - n) % 16)),
    ("row_mirror", |lane, _| Some(lane ^ 15)),
    ("row_half_mirror", |lane, _| Some(lane ^ 7)),
    ("row_newbcast", |lane, n| Some(lane / 16 * 16 + n)),
    ("row_bcast", |lane, n| (lane / (n + 1) * (n + 1)).checked_sub(1)),
    ("wave_shl", |lane, _| (lane + 1 < WAVE).then_some(lane + 1)),
    ("wave_shr", |lane, _| lane.checked_sub(1)),
    ("wave_rol", |lane, _| Some((lane + 1) % WAVE)),
    ("wave_ror", |lane, _| Some((lane + WAVE - 1) % WAVE)),
];

impl Dpp {
    pub fn of(it: &Decoder) -> Option<Self> {
        let from = if it.has("quad_perm") {
            let order = it.list("quad_perm", 0);
            std::array::from_fn(|lane| Some(lane / 4 * 4 + order[lane % 4]))
        } else {
            let (name, pattern) = PATTERNS.iter().find(|pattern| it.has(pattern.0))?;
            std::array::from_fn(|lane| pattern(lane, it.number(name).unwrap_or(0) as usize))
        };
        let (rows, banks) = (it.number("row_mask")?, it.number("bank_mask")?);
        let enabled =
            (0..WAVE).map(|lane| ((rows >> (lane / 16) & banks >> (lane / 4 % 4) & 1) as u64) << lane).sum();
        Some(Self { from, enabled, reads_zero: it.has("bound_ctrl") })
    }

    /// The source as each lane sees it, and the lanes that write.
    pub fn apply(&self, source: &Lanes, exec: u64) -> (Lanes, u64) {
        let from = self.from.map(|from| from.filter(|from| exec >> from & 1 == 1));
        let writers = lanes(exec & self.enabled).filter(|lane| self.reads_zero || from[*lane].is_some());
        (from.map(|from| from.map_or(0, |from| source[from])), writers.map(|lane| 1 << lane).sum())
    }
}
