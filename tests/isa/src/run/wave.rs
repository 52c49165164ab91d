//! The registers of a wave.

use crate::code::Register;
use std::array::from_fn;

pub const WAVE: usize = 64;
/// What nothing has written yet: NaN in every float type but fp4, and far outside any buffer.
pub const POISON: u32 = u32::MAX;

pub type Lanes<T = u32> = [T; WAVE];

pub struct Wave {
    scalars: [u32; Register::V0.0],
    vectors: Vec<Lanes>,
}

/// The lanes in a mask.
pub fn lanes(mask: u64) -> impl Iterator<Item = usize> + Clone {
    (0..WAVE).filter(move |lane| mask >> lane & 1 == 1)
}

impl Wave {
    pub fn new() -> Self {
        Self { scalars: [POISON; _], vectors: vec![[POISON; WAVE]; Register::COUNT - Register::V0.0] }
    }

    pub fn scalar(&self, first: Register, words: usize) -> u64 {
        self.scalars[first.0..][..words].iter().rev().fold(0, |high, word| high << 32 | u64::from(*word))
    }

    pub fn set_scalar(&mut self, first: Register, words: usize, value: u64) {
        (0..words).for_each(|word| self.scalars[first.0 + word] = (value >> (32 * word)) as u32);
    }

    pub fn exec(&self) -> u64 {
        self.scalar(Register::EXEC, 2)
    }

    pub fn scc(&self) -> bool {
        self.scalar(Register::SCC, 1) == 1
    }

    pub fn set_scc(&mut self, value: bool) {
        self.set_scalar(Register::SCC, 1, value.into());
    }

    /// The register `word` places after `first`, as the lanes see it.
    pub fn vector(&self, first: Register, word: usize) -> Lanes {
        match (first.0 + word).checked_sub(Register::V0.0) {
            Some(index) => self.vectors[index],
            None => [self.scalars[first.0 + word]; WAVE],
        }
    }

    /// Writes the lanes in `mask`.
    pub fn set_vector(&mut self, first: Register, word: usize, mask: u64, value: impl Fn(usize) -> u32) {
        let register = &mut self.vectors[first.0 + word - Register::V0.0];
        if mask == u64::MAX {
            *register = from_fn(value);
        } else {
            lanes(mask).for_each(|lane| register[lane] = value(lane));
        }
    }
}
