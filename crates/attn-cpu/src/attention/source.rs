//! From a cache to a tile.

use super::Problem;
use super::matrix::Matrix;
use crate::format::{Format, Row};
use crate::isa::Kernels;
use crate::number::decode;
use crate::slice::Host;
use attn_spec::DType;
use std::ops::Range;

/// Reads elements as numbers, or with a `packing` of 2 as they are, two to a word.
#[inline(always)]
pub fn read(dtype: DType, packing: usize, bytes: &[u8], words: &mut [f32]) {
    decode(if packing == 2 { DType::F32 } else { dtype }, bytes, words);
}

/// The keys or the values, and a tile of one KV head's.
pub struct Source<'a> {
    tensor: &'a Host<'a>,
    format: Format,
    head_bytes: usize,
    row_bytes: usize,
    packing: usize,
    /// The rows of head 0 in this tile, and in the next.
    rows: [Vec<Row>; 2],
    head: usize,
    /// The words in a row.
    pub words: usize,
    pub tile: Matrix,
}

impl<'a> Source<'a> {
    pub fn new<K: Kernels>(
        tensor: &'a Host<'a>,
        [keys, size, packing]: [usize; 3],
        problem: &Problem,
    ) -> Self {
        let (has_heads, bytes) = (tensor.shape[2] > 1, tensor.dtype.bytes());
        Self {
            tensor,
            format: Format::new(tensor, problem.config.cache_layout, problem.config.value_size),
            head_bytes: if has_heads { tensor.strides[2].wrapping_mul(bytes) } else { 0 },
            row_bytes: tensor.shape[3] * bytes,
            packing,
            rows: [(); 2].map(|()| Vec::with_capacity(keys)),
            head: 0,
            words: size / packing,
            tile: Matrix::in_pairs::<K>(keys, size / packing),
        }
    }

    /// The keys in this tile.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.rows[0].len()
    }

    /// Moves on by a tile. `next` has the (page, slot) of each key of the one after it, whose rows are `wanted`.
    #[inline(always)]
    pub fn advance(
        &mut self,
        next: &[(usize, usize)],
        heads: &Range<usize>,
        wanted: &mut Vec<(*const u8, usize)>,
    ) {
        self.rows.swap(0, 1);
        self.rows[1].clear();
        self.rows[1].extend(next.iter().map(|(page, slot)| self.format.row(self.tensor, *page, *slot, 0)));
        for row in self.rows[1].iter().filter(|_| self.format.is_plain()) {
            let start = |head| self.tensor.buffer.as_ptr().wrapping_add(row.start + head * self.head_bytes);
            wanted.extend(heads.clone().map(|head| (start(head), self.row_bytes)));
        }
    }

    /// Chooses the head of [`Self::in_place`].
    #[inline(always)]
    pub fn select(&mut self, head: usize) {
        self.head = head;
    }

    /// The cache, from the start of a key's row.
    #[inline(always)]
    pub fn in_place(&self, key: usize) -> &[u8] {
        &self.tensor.buffer[self.rows[0][key].start + self.head * self.head_bytes..]
    }

    /// Reads a head's rows into the tile.
    #[inline(always)]
    pub fn load(&mut self, head: usize) {
        for (key, &(mut row)) in self.rows[0].iter().enumerate() {
            row.start += head * self.head_bytes;
            let words = &mut self.tile.row_mut(key)[..self.words];
            if self.format.is_plain() {
                read(self.tensor.dtype, self.packing, &self.tensor.buffer[row.start..], words);
            } else {
                self.format.read(self.tensor.buffer, row, words);
            }
        }
    }
}
