//! The algorithm: some rows against a range of keys, a tile at a time.

use super::Problem;
use super::products::{BLOCK, Matrix, Transposed, dot, lanes, multiply};
use super::request::Rows;
use super::score::{self, Softmax};
use crate::format::{Format, Row};
use crate::isa::{Kernels, Task, prefetch};
use crate::number::{decode, scale_at};
use crate::slice::{Host, token_byte_at};
use attn_spec::DType;
use std::ops::Range;

/// Keys in a tile. With few rows memory is the limit, and small tiles spread its requests over the arithmetic.
const WIDE_KEYS: usize = 64;
const NARROW_KEYS: usize = 16;
const CACHE_LINE: usize = 64;

/// For each row, its weighted values and its log-sum-exp in base 2.
pub struct Partial {
    pub out: Vec<f32>,
    pub lse: Vec<f32>,
}

pub struct Walk<'a> {
    pub problem: &'a Problem<'a>,
    pub rows: Rows<'a>,
    pub keys: Range<usize>,
}

impl Task for Walk<'_> {
    type Output = Partial;

    #[inline(always)]
    fn run<K: Kernels>(self, kernels: K) -> Partial {
        let config = self.problem.config;
        let is_bf16 = [config.query_type, config.cache_type] == [DType::BF16; 2];
        if K::HAS_PAIRS && is_bf16 && !config.values_in_keys {
            self.walk::<K, true>(kernels)
        } else {
            self.walk::<K, false>(kernels)
        }
    }
}

/// Reads elements as numbers, or with `PAIRS` as they are, two to a word.
#[inline(always)]
fn read<const PAIRS: bool>(dtype: DType, bytes: &[u8], words: &mut [f32]) {
    decode(if PAIRS { DType::F32 } else { dtype }, bytes, words);
}

/// The keys or the values of one KV head, and a tile of them.
struct Operand<'a> {
    cache: &'a Host<'a>,
    format: Format,
    words: usize,
    tile: Matrix,
}

impl<'a> Operand<'a> {
    fn new<K: Kernels>(cache: &'a Host<'a>, words: usize, problem: &Problem) -> Self {
        let format = Format::new(cache, problem.config.cache_layout, problem.config.value_size);
        Self { cache, format, words, tile: Matrix::new::<K>(WIDE_KEYS, words) }
    }

    /// Reads the rows at `places`, and meanwhile asks for those at `next`.
    #[inline(always)]
    fn load<const PAIRS: bool>(
        &mut self,
        places: &[(usize, usize)],
        next: &[(usize, usize)],
        kv_head: usize,
    ) {
        let Self { cache, format, .. } = *self;
        let row_of = |&(page, slot): &(usize, usize)| -> Row { format.row(cache, page, slot, kv_head) };
        for (key, place) in places.iter().enumerate() {
            if let Some(place) = next.get(key).filter(|_| format.is_plain()) {
                let bytes = &cache.buffer[row_of(place).start..][..cache.shape[3] * cache.dtype.bytes()];
                bytes.iter().step_by(CACHE_LINE).chain(bytes.last()).for_each(prefetch);
            }
            let words = &mut self.tile.row_mut(key)[..self.words];
            if PAIRS {
                read::<true>(cache.dtype, &cache.buffer[row_of(place).start..], words);
            } else {
                format.read(cache.buffer, row_of(place), words);
            }
        }
    }
}

impl Walk<'_> {
    /// A row for each query; if `wide`, a column.
    #[inline(always)]
    fn queries<K: Kernels, const PAIRS: bool>(&self, depth: usize, wide: bool) -> Matrix {
        let (operands, rows) = (&self.problem.operands, self.rows);
        let mut queries = Matrix::new::<K>(rows.len.next_multiple_of(BLOCK), depth);
        for row in (0..rows.len).filter(|_| !self.keys.is_empty()) {
            let (query, head) = rows.query_and_head(row);
            let mut words = queries.row_mut(row);
            for part in [&operands.q].into_iter().chain(&operands.q_rope) {
                let (own, rest) = words.split_at_mut(part.shape[part.shape.len() - 1] >> usize::from(PAIRS));
                let start = token_byte_at(part, 2, rows.request.first_token + query, [head, 0]);
                read::<PAIRS>(part.dtype, &part.buffer[start..], own);
                words = rest;
            }
        }
        if !wide {
            return queries;
        }
        let mut transposed = Matrix::new::<K>(depth, rows.len);
        for row in 0..rows.len {
            queries.row(row)[..depth]
                .iter()
                .enumerate()
                .for_each(|(k, word)| transposed.row_mut(k)[row] = *word);
        }
        transposed
    }

    /// The keys of the tile that starts at `first`. Tiles end at fixed places, which batch invariance needs.
    fn tile(&self, first: usize, tile_keys: usize) -> Range<usize> {
        first..self.keys.end.min((first / tile_keys + 1) * tile_keys)
    }

    #[inline(always)]
    fn walk<K: Kernels, const PAIRS: bool>(self, kernels: K) -> Partial {
        let (problem @ Problem { config, batch, operands }, rows) = (self.problem, self.rows);
        let wide = config.batch_invariant || rows.len >= lanes::<K>().max(2 * BLOCK) + BLOCK;
        let (tile_keys, blocks) =
            (if wide { WIDE_KEYS } else { NARROW_KEYS }, rows.len.next_multiple_of(BLOCK));
        let (depth, size) = (config.head_size >> usize::from(PAIRS), config.value_size);
        let [q_scale, k_scale, v_scale] = [&operands.q_scale, &operands.k_scale, &operands.v_scale]
            .map(|scale| scale_at(scale, rows.kv_head));

        let queries = self.queries::<K, PAIRS>(depth, wide);
        let mut keys = Operand::new::<K>(&operands.k, depth, problem);
        let mut values = operands.v.as_ref().map(|v| Operand::new::<K>(v, size, problem));
        let mut scores = Matrix::new::<K>(tile_keys, rows.len);
        let mut sums = if wide { Matrix::new::<K>(size, rows.len) } else { Matrix::new::<K>(blocks, size) };
        let mut softmax = Softmax::new(scores.stride);

        let place = |key| rows.request.place(key, config, batch);
        let mut tile = self.tile(self.keys.start, tile_keys);
        let (mut places, mut next_places) = (Vec::with_capacity(tile_keys), Vec::with_capacity(tile_keys));
        places.extend(tile.clone().map(place));
        while !tile.is_empty() {
            let (count, next) = (tile.len(), self.tile(tile.end, tile_keys));
            next_places.clear();
            next_places.extend(next.clone().map(place));

            // The products of the rows that round the tile up to whole blocks are never read.
            keys.load::<PAIRS>(&places, &next_places, rows.kv_head);
            if wide {
                (0..tile_keys).for_each(|key| scores.row_mut(key).fill(0.0));
                multiply::<K, PAIRS>(
                    kernels,
                    &mut scores,
                    &keys.tile,
                    &queries,
                    count.next_multiple_of(BLOCK),
                    depth,
                );
            } else {
                dot::<K, PAIRS>(kernels, &mut scores, &keys.tile, &queries, [count, blocks]);
            }
            score::apply(&mut scores, config.scale * q_scale * k_scale, tile, rows, problem);
            softmax.absorb(&mut scores, count);

            if let Some(values) = &mut values {
                values.load::<false>(&places, &next_places, rows.kv_head);
            }
            let values = &values.as_ref().unwrap_or(&keys).tile;
            rescale(&mut sums, &softmax.decay[..rows.len], size, wide);
            if wide {
                multiply::<K, false>(kernels, &mut sums, Transposed(values), &scores, size, count);
            } else {
                multiply::<K, false>(kernels, &mut sums, Transposed(&scores), values, blocks, count);
            }
            std::mem::swap(&mut places, &mut next_places);
            tile = next;
        }

        let mut partial =
            Partial { out: Vec::with_capacity(rows.len * size), lse: Vec::with_capacity(rows.len) };
        for row in 0..rows.len {
            let total = if softmax.total[row] == 0.0 { 1.0 } else { softmax.total[row] };
            let sum = |column| if wide { sums.row(column)[row] } else { sums.row(row)[column] };
            // Adding zero drops a zero's sign, which hidden keys could otherwise change.
            partial.out.extend((0..size).map(|column| sum(column) * (v_scale / total) + 0.0));
            partial.lse.push(softmax.peak[row] + total.log2());
        }
        partial
    }
}

/// Brings the sums, which have a column for each query if `wide`, to the scale of the latest weights.
#[inline(always)]
fn rescale(sums: &mut Matrix, decay: &[f32], size: usize, wide: bool) {
    if !wide {
        for (row, decay) in decay.iter().enumerate().filter(|(_, decay)| **decay != 1.0) {
            sums.row_mut(row).iter_mut().for_each(|sum| *sum *= decay);
        }
    } else if decay.iter().any(|decay| *decay != 1.0) {
        for column in 0..size {
            sums.row_mut(column).iter_mut().zip(decay).for_each(|(sum, decay)| *sum *= decay);
        }
    }
}
