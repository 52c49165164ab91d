//! From a cache to a tile.

use super::Problem;
use super::matrix::Matrix;
use super::prefetch::Prefetcher;
use crate::format::{Format, Row};
use crate::isa::{Kernels, units::STEP};
use crate::number::{decode, float_at};
use crate::slice::{Host, byte_at};
use crate::widen::decode_row;
use attn_spec::DType;
use bytemuck::cast_slice;
use std::ops::Range;

/// How the products take a cache's elements. Pairs are of bf16, and those of keys need plain rows of that.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// As a tile of numbers.
    Widened,
    /// Where they lie.
    InPlace,
    /// As a tile whose words each hold two neighbours in a row.
    ColumnPairs,
    /// As a tile whose words each hold the same column of two neighbouring keys.
    KeyPairs,
}

/// The keys or the values, and a tile of one KV head's.
pub struct Source<'a> {
    tensor: &'a Host<'a>,
    format: Format,
    reading: Reading,
    /// The rows of head 0 in this tile, and in the next.
    rows: [Vec<Row>; 2],
    /// Where the ends of widened rows lie if they are apart, each row's own scale, and for those two the places of `rows`.
    ends: Option<&'a Host<'a>>,
    scales: Option<&'a Host<'a>>,
    places: [Vec<(usize, usize)>; 2],
    furthest_start: usize,
    head: usize,
    /// The words in a row of the tile.
    pub words: usize,
    pub tile: Matrix,
    tile_rows: Vec<Row>,
    /// A row on its way to becoming pairs.
    widened: Vec<f32>,
}

impl<'a> Source<'a> {
    pub fn new<K: Kernels>(
        tensor: &'a Host<'a>,
        [keys, size]: [usize; 2],
        reading: Reading,
        problem: &Problem,
    ) -> Self {
        let words = if reading == Reading::ColumnPairs { size / 2 } else { size };
        let rows = if reading == Reading::InPlace { 0 } else { keys };
        let tile = Matrix::in_pairs::<K>(
            rows,
            if reading == Reading::ColumnPairs { words.next_multiple_of(STEP) } else { words },
        );
        Self {
            tensor,
            format: Format::new(tensor, problem.config.cache_layout, problem.config.value_size),
            reading,
            rows: [(); 2].map(|()| Vec::with_capacity(keys)),
            ends: None,
            scales: None,
            places: Default::default(),
            furthest_start: 0,
            head: 0,
            words,
            tile_rows: (0..tile.rows).map(|row| Row::at(4 * row * tile.stride)).collect(),
            tile,
            widened: vec![0.0; if reading == Reading::ColumnPairs { size } else { 0 }],
        }
    }

    pub fn with(self, ends: Option<&'a Host<'a>>, scales: Option<&'a Host<'a>>) -> Self {
        Self { ends, scales, ..self }
    }

    /// The keys in this tile.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.rows[0].len()
    }

    /// Moves on by a tile. `next` has the (page, slot) of each key of the one after it.
    #[inline(always)]
    pub fn advance(&mut self, next: &[(usize, usize)]) {
        self.rows.swap(0, 1);
        self.rows[1].clear();
        self.rows[1].extend(next.iter().map(|(page, slot)| self.format.row(*page, *slot, 0)));
        if self.ends.or(self.scales).is_some() {
            self.places.swap(0, 1);
            next.clone_into(&mut self.places[1]);
        }
        self.furthest_start = self.rows[0].iter().map(|row| row.start).max().unwrap_or(0);
    }

    /// Tells the prefetcher of the next tile's rows.
    #[inline(always)]
    pub fn announce(&self, heads: Range<usize>, prefetcher: &mut Prefetcher) {
        let (row_bytes, rows) = (self.tensor.shape[3] * self.tensor.dtype.bytes(), &self.rows[1]);
        let head_bytes = self.format.head_bytes();
        // A token's heads make one run, also where its keys and values alternate.
        let in_run = if head_bytes <= 2 * row_bytes { heads.len() } else { 1 };
        for head in heads.step_by(in_run).filter(|_| self.format.is_plain()) {
            let origin = self.tensor.buffer.as_ptr().addr() + head * head_bytes;
            prefetcher
                .want(rows.len(), (in_run - 1) * head_bytes + row_bytes, |key| origin + rows[key].start);
        }
    }

    /// The memory that has the loaded head's rows, in the cache or widened; and those rows, which each have `bytes` there.
    #[inline(always)]
    pub fn rows(&self, bytes: usize) -> (&[u8], &[Row]) {
        if self.reading == Reading::InPlace {
            let from_head = &self.tensor.buffer[self.head * self.format.head_bytes()..];
            return (&from_head[..self.furthest_start + bytes], &self.rows[0]);
        }
        assert!(self.tile.holds(self.len(), bytes.div_ceil(4)));
        (cast_slice(self.tile.numbers()), &self.tile_rows[..self.len()])
    }

    /// Makes a head's rows ready for the products.
    #[inline(always)]
    pub fn load(&mut self, kernels: impl Kernels, head: usize, prefetcher: &mut Prefetcher) {
        self.head = head;
        let (cache, rows) = (self.tensor.buffer, &self.rows[0]);
        let of_head = |mut row: Row| {
            row.start += head * self.format.head_bytes();
            row
        };
        match self.reading {
            Reading::InPlace => {}
            Reading::KeyPairs => {
                // A last key without a partner is paired with itself, under a weight of zero.
                for (at, pair) in rows.chunks(2).enumerate() {
                    let [low, high] =
                        [pair[0], pair[pair.len() - 1]].map(|row| cache[of_head(row).start..].as_chunks().0);
                    let words = &mut self.tile.row_mut(at)[..self.words];
                    for ((word, low), high) in words.iter_mut().zip(low).zip(high) {
                        let [low, high] = [low, high].map(|half| u32::from(u16::from_le_bytes(*half)));
                        *word = f32::from_bits(low | high << 16);
                    }
                }
            }
            // Decoding a pair as f32 leaves its bits alone.
            Reading::ColumnPairs
                if self.format.is_plain() && self.tensor.dtype == DType::BF16 && self.ends.is_none() =>
            {
                for (key, row) in rows.iter().enumerate() {
                    prefetcher.tick();
                    decode(
                        DType::F32,
                        &cache[of_head(*row).start..],
                        &mut self.tile.row_mut(key)[..self.words],
                    );
                }
            }
            Reading::Widened | Reading::ColumnPairs => {
                for (key, row) in rows.iter().enumerate() {
                    let words = &mut self.tile.row_mut(key)[..self.words];
                    let numbers = if self.widened.is_empty() { &mut *words } else { &mut self.widened[..] };
                    let own = numbers.len() - self.ends.map_or(0, |ends| ends.shape[3]);
                    self.format.read(kernels, cache, of_head(*row), &mut numbers[..own]);
                    if let Some((page, slot)) = self.places[0].get(key) {
                        let at = [*page, *slot, head];
                        if let Some(ends) = self.ends {
                            decode_row(
                                kernels,
                                ends.dtype,
                                &ends.buffer[byte_at(ends, &at)..],
                                &mut numbers[own..],
                            );
                        }
                        if let Some(scale) = self.scales.map(|scales| float_at(scales, &at)) {
                            numbers.iter_mut().for_each(|number| *number *= scale);
                        }
                    }
                    for (word, [low, high]) in words.iter_mut().zip(self.widened.as_chunks().0) {
                        *word = f32::from_bits(low.to_bits() >> 16 | high.to_bits() & 0xffff_0000);
                    }
                }
            }
        }
    }
}
