//! From a cache to a tile.

use super::Problem;
use super::matrix::Matrix;
use crate::format::{Format, Row};
use crate::isa::{Kernels, prefetch};
use crate::number::decode;
use crate::slice::Host;
use attn_spec::DType;
use std::ops::Range;

const CACHE_LINE: usize = 64;

/// Reads elements as numbers, or with `PAIRS` as they are, two to a word.
#[inline(always)]
pub fn read<const PAIRS: bool>(dtype: DType, bytes: &[u8], words: &mut [f32]) {
    decode(if PAIRS { DType::F32 } else { dtype }, bytes, words);
}

/// The keys or the values, and a tile of one KV head's.
pub struct Source<'a> {
    cache: &'a [u8],
    tensor: &'a Host<'a>,
    format: Format,
    head_bytes: usize,
    row_bytes: usize,
    words: usize,
    /// The rows of head 0 in this tile, and in the next.
    rows: [Vec<Row>; 2],
    /// Where the next tile's rows start, for all its heads, less those that were asked for.
    wanted: Vec<usize>,
    pub tile: Matrix,
}

impl<'a> Source<'a> {
    pub fn new<K: Kernels>(tensor: &'a Host<'a>, tile_keys: usize, words: usize, problem: &Problem) -> Self {
        Self {
            cache: tensor.buffer,
            tensor,
            format: Format::new(tensor, problem.config.cache_layout, problem.config.value_size),
            head_bytes: if tensor.shape[2] > 1 {
                tensor.strides[2].wrapping_mul(tensor.dtype.bytes())
            } else {
                0
            },
            row_bytes: tensor.shape[3] * tensor.dtype.bytes(),
            words,
            rows: [(); 2].map(|()| Vec::with_capacity(tile_keys)),
            wanted: Vec::new(),
            tile: Matrix::new::<K>(tile_keys, words),
        }
    }

    /// Moves on by a tile. `next` has the (page, slot) of each key of the one after it.
    #[inline(always)]
    pub fn advance(&mut self, next: &[(usize, usize)], heads: &Range<usize>) {
        self.rows.swap(0, 1);
        self.rows[1].clear();
        self.rows[1].extend(next.iter().map(|(page, slot)| self.format.row(self.tensor, *page, *slot, 0)));
        self.wanted.clear();
        for row in self.rows[1].iter().rev().filter(|_| self.format.is_plain()) {
            self.wanted.extend(heads.clone().rev().map(|head| row.start + head * self.head_bytes));
        }
    }

    /// Asks memory for one more row of the next tile.
    #[inline(always)]
    pub fn prefetch_row(&mut self) {
        if let Some(start) = self.wanted.pop() {
            let start = self.cache.as_ptr().wrapping_add(start);
            for line in 0..(start.addr() % CACHE_LINE + self.row_bytes).div_ceil(CACHE_LINE) {
                prefetch(start.wrapping_add(line * CACHE_LINE));
            }
        }
    }

    /// Reads one key's row of a head into the tile.
    #[inline(always)]
    pub fn load_row<const PAIRS: bool>(&mut self, key: usize, head: usize) {
        let (mut row, words) = (self.rows[0][key], &mut self.tile.row_mut(key)[..self.words]);
        row.start += head * self.head_bytes;
        if PAIRS {
            read::<true>(self.tensor.dtype, &self.cache[row.start..], words);
        } else {
            self.format.read(self.cache, row, words);
        }
    }
}
