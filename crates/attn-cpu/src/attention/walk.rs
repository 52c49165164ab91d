//! The algorithm: some rows against a range of keys, a tile at a time.

use super::Problem;
use super::matrix::{BLOCK, Matrix};
use super::products::{dot_two, multiply};
use super::request::Rows;
use super::score;
use super::softmax::Softmax;
use super::source::{Source, read};
use crate::isa::{Kernels, Task, lanes};
use crate::number::scale_at;
use crate::slice::token_byte_at;
use attn_spec::DType;
use pulp::Simd;
use std::ops::Range;

/// Keys in a tile. With few rows memory is the limit, and small tiles spread its requests over the arithmetic.
const WIDE_KEYS: usize = 64;
const NARROW_KEYS: usize = 16;

/// For each row of each KV head, its weighted values and its log-sum-exp in base 2.
#[derive(Default)]
pub struct Partial {
    pub out: Vec<f32>,
    pub lse: Vec<f32>,
}

/// The same rows of several KV heads take turns at each tile, since the heads of a token are usually neighbours in
/// memory. No head affects another.
pub struct Walk<'a> {
    pub problem: &'a Problem<'a>,
    pub rows: Rows<'a>,
    pub kv_heads: Range<usize>,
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

/// One KV head's rows. If `wide`, `queries` and `sums` have a column for each, and otherwise a row.
struct Head<'a> {
    rows: Rows<'a>,
    wide: bool,
    scale: f32,
    queries: Matrix,
    sums: Matrix,
    softmax: Softmax,
}

impl<'a> Walk<'a> {
    fn head<K: Kernels, const PAIRS: bool>(&self, kv_head: usize, wide: bool) -> Head<'a> {
        let (Problem { config, operands, .. }, rows) = (self.problem, Rows { kv_head, ..self.rows });
        let matrix =
            |size| if wide { Matrix::new::<K>(size, rows.len) } else { Matrix::new::<K>(rows.len, size) };
        let mut words = vec![0.0; config.head_size >> usize::from(PAIRS)];
        let mut queries = matrix(words.len());
        for row in (0..rows.len).filter(|_| !self.keys.is_empty()) {
            let ((query, head), mut rest) = (rows.query_and_head(row), &mut words[..]);
            for part in [&operands.q].into_iter().chain(&operands.q_rope) {
                let own;
                (own, rest) = rest.split_at_mut(part.shape[part.shape.len() - 1] >> usize::from(PAIRS));
                let start = token_byte_at(part, 2, rows.request.first_token + query, [head, 0]);
                read::<PAIRS>(part.dtype, &part.buffer[start..], own);
            }
            let (first, step) = if wide { (row, queries.stride) } else { (row * queries.stride, 1) };
            queries.numbers_mut()[first..]
                .iter_mut()
                .step_by(step)
                .zip(&words)
                .for_each(|(to, word)| *to = *word);
        }
        let scale =
            config.scale * scale_at(&operands.q_scale, kv_head) * scale_at(&operands.k_scale, kv_head);
        Head {
            rows,
            wide,
            scale,
            queries,
            sums: matrix(config.value_size),
            softmax: Softmax::new::<K>(rows.len),
        }
    }

    /// The keys of the tile that starts at `first`. Tiles end at fixed places, which batch invariance needs.
    fn tile(&self, first: usize, tile_keys: usize) -> Range<usize> {
        first..self.keys.end.min((first / tile_keys + 1) * tile_keys)
    }

    #[inline(always)]
    fn walk<K: Kernels, const PAIRS: bool>(self, kernels: K) -> Partial {
        let (problem @ Problem { config, batch, operands }, len) = (self.problem, self.rows.len);
        let wide = config.batch_invariant || len >= lanes::<K>().max(2 * BLOCK) + BLOCK;
        let tile_keys = if wide { WIDE_KEYS } else { NARROW_KEYS };
        let (depth, size) = (config.head_size >> usize::from(PAIRS), config.value_size);

        let mut heads =
            Vec::from_iter(self.kv_heads.clone().map(|kv_head| self.head::<K, PAIRS>(kv_head, wide)));
        let mut keys = Source::new::<K>(&operands.k, tile_keys, depth, problem);
        let mut values = operands.v.as_ref().map(|v| Source::new::<K>(v, tile_keys, size, problem));
        let (mut scores, mut places) = (Matrix::new::<K>(tile_keys, len), Vec::with_capacity(tile_keys));

        // The sources look a tile ahead, so the walk starts with an empty one.
        let mut tile = self.keys.start..self.keys.start;
        while tile.start < self.keys.end {
            let (count, next) = (tile.len(), self.tile(tile.end, tile_keys));
            self.rows.request.places(next.clone(), config, batch, &mut places);
            keys.advance(&places, &self.kv_heads);
            values.iter_mut().for_each(|values| values.advance(&places, &self.kv_heads));

            for head in heads.iter_mut().filter(|_| count > 0) {
                // The products of the rows that round the tile up to whole blocks are never read.
                for key in 0..count {
                    keys.prefetch_row();
                    keys.load_row::<PAIRS>(key, head.rows.kv_head);
                    if let Some(values) = &mut values {
                        values.prefetch_row();
                        values.load_row::<false>(key, head.rows.kv_head);
                    }
                    if !wide && (key % 2 == 1 || key + 1 == count) {
                        dot_two::<K, PAIRS>(kernels, &mut scores, &keys.tile, &head.queries, [key & !1, len]);
                    }
                }
                if wide {
                    multiply::<K, PAIRS, false>(
                        kernels,
                        &mut scores,
                        keys.tile.as_left(),
                        &head.queries,
                        [count, depth],
                    );
                }
                score::apply(&mut scores, head.scale, tile.clone(), head.rows, problem);
                head.softmax.absorb(kernels, &mut scores, count);

                head.rescale(kernels, size);
                let values = &values.as_ref().unwrap_or(&keys).tile;
                if wide {
                    multiply::<K, false, true>(
                        kernels,
                        &mut head.sums,
                        values.transposed(),
                        &scores,
                        [size, count],
                    );
                } else {
                    multiply::<K, false, true>(
                        kernels,
                        &mut head.sums,
                        scores.transposed(),
                        values,
                        [len, count],
                    );
                }
            }
            tile = next;
        }

        let mut partial = Partial::default();
        heads.iter().for_each(|head| head.finish(problem, &mut partial));
        partial
    }
}

impl Head<'_> {
    /// Brings the sums to the scale of the latest weights.
    #[inline(always)]
    fn rescale<K: Kernels>(&mut self, kernels: K, size: usize) {
        if !self.wide {
            for (row, decay) in self.softmax.decay.row(0)[..self.rows.len].iter().enumerate() {
                if *decay != 1.0 {
                    self.sums.row_mut(row).iter_mut().for_each(|sum| *sum *= decay);
                }
            }
            return;
        }
        let (stride, sums) = (self.sums.stride / lanes::<K>(), self.sums.vectors_mut::<K>());
        for vector in 0..self.rows.len.div_ceil(lanes::<K>()) {
            let decay = self.softmax.decay.vectors_mut::<K>()[vector];
            if kernels.simd().reduce_min_f32s(decay) != 1.0 {
                for column in 0..size {
                    sums[column * stride + vector] =
                        kernels.simd().mul_f32s(sums[column * stride + vector], decay);
                }
            }
        }
    }

    fn finish(&self, problem: &Problem, partial: &mut Partial) {
        let (v_scale, sums) = (scale_at(&problem.operands.v_scale, self.rows.kv_head), &self.sums);
        for (row, (total, peak)) in
            self.softmax.total.row(0).iter().zip(self.softmax.peak.row(0)).take(self.rows.len).enumerate()
        {
            let total = if *total == 0.0 { 1.0 } else { *total };
            let (first, step) = if self.wide { (row, sums.stride) } else { (row * sums.stride, 1) };
            let own = sums.numbers()[first..].iter().step_by(step).take(problem.config.value_size);
            // Adding zero drops a zero's sign, which hidden keys could otherwise change.
            partial.out.extend(own.map(|sum| sum * (v_scale / total) + 0.0));
            partial.lse.push(peak + total.log2());
        }
    }
}
