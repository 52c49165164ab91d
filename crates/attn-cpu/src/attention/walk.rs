//! The algorithm: some rows against a range of keys, a tile at a time.

use super::blocked::Blocked;
use super::layout::{Layout, Step};
use super::matrix::{BLOCK, Matrix};
use super::narrow::Narrow;
use super::prefetch::Prefetcher;
use super::request::Rows;
use super::softmax::{Softmax, WEIGHT_SHIFT};
use super::source::Source;
use super::wide::Wide;
use super::{Problem, score};
use crate::fold::Mass;
use crate::isa::units::STEP;
use crate::isa::{Kernels, Task, lanes};
use crate::number::{decode, scale_at};
use crate::slice::token_byte_at;
use attn_spec::{CacheLayout, Config, DType};
use pulp::Simd;
use std::ops::Range;

/// For each row of each KV head, the weighted means of its values, and its mass.
pub struct Partial {
    pub out: Vec<f32>,
    pub masses: Vec<Mass>,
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
        let [dtype, second] = config.cache_types();
        let is_plain = dtype == second
            && config.cache_layout == CacheLayout::Plain
            && config.rope_cache_type.is_none()
            && !config.token_scales
            && config.has_whole_eights();
        if K::MAY_HAVE_UNIT
            && let Some(unit) = self.problem.unit.filter(|_| self.rows.len >= STEP)
        {
            return self.walk(kernels, Blocked::new::<K>(unit.engage(), config));
        }
        let pairs = K::HAS_PAIRS && is_plain && dtype == DType::BF16 && suits_bf16(config);
        // Pairs pay as soon as rows fill a vector; widening a tile takes more of them.
        let least_wide = match config.batch_invariant {
            true => lanes::<K>() / 2 + 1,
            false => lanes::<K>().max(2 * BLOCK) + if pairs { 0 } else { BLOCK },
        };
        let whole_vectors = (config.head_size | config.value_size).is_multiple_of(2 * lanes::<K>());
        // Each block of rows would widen the cache again, which costs more than a tile unless it is only a shift.
        let is_cheap =
            [DType::BF16, DType::F32].contains(&dtype) || self.rows.len <= K::Simd::REGISTER_COUNT / 4;
        let stored =
            (is_plain && whole_vectors && is_cheap && cfg!(target_endian = "little")).then_some(dtype);
        let is_wide = self.rows.len >= least_wide;
        match (is_wide, pairs) {
            (true, true) => self.walk(kernels, Wide::<true>),
            (false, true) if stored.is_some() => {
                self.walk(kernels, Narrow::<true> { stored, in_order: false })
            }
            _ => kernels.run_unpaired(Unpaired { walk: self, is_wide, stored }),
        }
    }
}

/// Whether bf16 holds every input, and is the contract's type for the weights. Which keys share a pair depends on where a walk
/// starts, which batch invariance cannot have.
pub fn suits_bf16(config: &Config) -> bool {
    let holds = |dtype: &DType| *dtype == DType::BF16 || dtype.bytes() == 1;
    config.query_type == DType::BF16
        && config.cache_types().iter().all(holds)
        && (config.values_in_keys || config.stored_value_type() == DType::BF16)
        && config.has_whole_eights()
        && !(config.token_scales || config.batch_invariant)
}

struct Unpaired<'a> {
    walk: Walk<'a>,
    is_wide: bool,
    stored: Option<DType>,
}

impl Task for Unpaired<'_> {
    type Output = Partial;

    #[inline(always)]
    fn run<K: Kernels>(self, kernels: K) -> Partial {
        let Self { walk, is_wide, stored } = self;
        let in_order = walk.problem.config.batch_invariant;
        if is_wide {
            walk.walk(kernels, Wide::<false>)
        } else {
            walk.walk(kernels, Narrow::<false> { stored, in_order })
        }
    }
}

impl Walk<'_> {
    #[inline(always)]
    fn walk<K: Kernels, L: Layout<K>>(self, kernels: K, mut layout: L) -> Partial {
        let problem @ Problem { config, operands, .. } = self.problem;
        let block_rows = self.rows.len.min(L::MOST_ROWS);
        let all_rows =
            self.kv_heads.clone().flat_map(|kv_head| Rows { kv_head, ..self.rows }.blocks(block_rows));
        let mut plain =
            Matrix::in_pairs::<K>(block_rows, config.head_size / if L::QUERY_PAIRS { 2 } else { 1 });
        let mut blocks = Vec::new();
        for rows in all_rows {
            blocks.push(Block::new(kernels, &layout, rows, &mut plain, problem));
        }
        let (tile_keys, [key_reading, value_reading]) = (layout.tile_keys(config), layout.readings());
        let source = |tensor, size, reading| Source::new::<K>(tensor, [tile_keys, size], reading, problem);
        let mut keys = source(&operands.k, config.head_size, key_reading)
            .with(operands.k_rope.as_ref(), operands.k_token_scales.as_ref());
        // Values that lie in the keys share their tile, if both are read alike.
        let values = operands.v.as_ref().or((value_reading != key_reading).then_some(&operands.k));
        let mut values = values.map(|tensor| {
            source(tensor, config.value_size, value_reading).with(None, operands.v_token_scales.as_ref())
        });
        let (mut scores, mut places) =
            (layout.score_matrix(tile_keys, block_rows), Vec::with_capacity(tile_keys));
        let mut step = Step { kernels, rows: block_rows, keys: 0, prefetcher: Prefetcher::default() };

        // The sources look a tile ahead, so the walk starts with an empty one.
        let mut tile = self.keys.start..self.keys.start;
        while tile.start < self.keys.end {
            // Tiles end at fixed places, which batch invariance needs.
            let next = tile.end..self.keys.end.min((tile.end + 1).next_multiple_of(tile_keys));
            self.rows.places(next.clone(), &mut places);
            keys.advance(&places);
            values.iter_mut().for_each(|values| values.advance(&places));
            step.prefetcher.restart();
            keys.announce(self.kv_heads.clone(), &mut step.prefetcher);
            if let Some(values) = values.as_ref().filter(|_| operands.v.is_some()) {
                values.announce(self.kv_heads.clone(), &mut step.prefetcher);
            }

            let mut loaded = None;
            for block in &mut blocks {
                let (own, kv_head) = (block.rows.keys(), block.rows.kv_head);
                let seen = tile.start..tile.end.min(own.end);
                if seen.is_empty() || own.start >= tile.end {
                    continue;
                }
                let is_first = loaded.replace(kv_head) != Some(kv_head);
                if is_first {
                    keys.load(kernels, kv_head, &mut step.prefetcher);
                }
                step.keys = seen.len();
                layout.scores(&mut step, &mut scores, &keys, &block.queries);
                score::apply(&mut scores, block.scale, seen, block.rows, problem);
                step.prefetcher.tick();
                block.softmax.absorb(kernels, &mut scores, step.keys);
                step.prefetcher.tick();
                if is_first {
                    if let Some(values) = &mut values {
                        values.load(kernels, kv_head, &mut step.prefetcher);
                    }
                    layout.take_values(&mut step, values.as_ref().unwrap_or(&keys));
                }
                let values = values.as_ref().unwrap_or(&keys);
                layout.accumulate(&mut step, &mut block.sums, &block.softmax.decay, &mut scores, values);
            }
            tile = next;
        }

        let rows = self.rows.len * self.kv_heads.len();
        let mut partial =
            Partial { out: Vec::with_capacity(rows * config.value_size), masses: Vec::with_capacity(rows) };
        let mut plain = Matrix::in_pairs::<K>(block_rows, config.value_size);
        for block in &blocks {
            block.finish(layout.read_sums(kernels, &block.sums, &mut plain), problem, &mut partial);
        }
        partial
    }
}

/// Rows of one KV head.
struct Block<'a> {
    rows: Rows<'a>,
    scale: f32,
    queries: Matrix,
    sums: Matrix,
    softmax: Softmax,
}

impl<'a> Block<'a> {
    /// The queries pass through `plain`, and it has room for as many rows.
    #[inline(always)]
    fn new<K: Kernels, L: Layout<K>>(
        kernels: K,
        layout: &L,
        rows: Rows<'a>,
        plain: &mut Matrix,
        Problem { config, operands, .. }: &Problem,
    ) -> Self {
        let per_word = if L::QUERY_PAIRS { 2 } else { 1 };
        let (room, words) = (plain.rows, config.head_size / per_word);
        for row in 0..rows.len {
            let ((query, head), mut rest) = (rows.query_and_head(row), plain.row_mut(row));
            for part in [&operands.q].into_iter().chain(&operands.q_rope) {
                let own;
                (own, rest) = rest.split_at_mut(part.shape[part.shape.len() - 1] / per_word);
                let start = token_byte_at(part, 2, rows.request.lengths.tokens.start + query, [head, 0]);
                decode(if L::QUERY_PAIRS { DType::F32 } else { part.dtype }, &part.buffer[start..], own);
            }
        }
        let mut queries = L::matrix(room, words);
        layout.set_queries(kernels, &mut queries, plain);
        let [q_scale, k_scale] = [&operands.q_scale, &operands.k_scale]
            .map(|scale| scale_at(scale, rows.request.lengths.number, rows.kv_head));
        let scale = (f64::from(config.scale) * f64::from(q_scale) * f64::from(k_scale)) as f32;
        Self {
            rows,
            scale,
            queries,
            sums: L::sum_matrix(room, config.value_size),
            softmax: Softmax::new::<K>(room.next_multiple_of(STEP)),
        }
    }

    #[inline(always)]
    fn finish(&self, sums: &Matrix, problem: &Problem, partial: &mut Partial) {
        let size = problem.config.value_size;
        // Roundings can take a mean past its values, and so past the largest number of their type. An infinite
        // value, which the contract forbids, gives NaN.
        let stored =
            if problem.config.token_scales { DType::F32 } else { problem.config.stored_value_type() };
        let largest = f64::from(stored.largest());
        let first = partial.out.len();
        partial.out.resize(first + self.rows.len * size, 0.0);
        for (row, out) in partial.out[first..].chunks_exact_mut(size).enumerate() {
            let (total, peak) = (self.softmax.total.row(0)[row], self.softmax.peak.row(0)[row]);
            let norm = f64::from(total).recip();
            for (mean, sum) in out.iter_mut().zip(sums.row(row)) {
                *mean = (f64::from(*sum) * norm).clamp(-largest, largest) as f32 + 0.0 * sum;
            }
            partial
                .masses
                .push(Mass { peak: peak.into(), total: f64::from(total) * 0.5f64.powi(WEIGHT_SHIFT) });
        }
    }
}
