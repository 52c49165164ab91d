//! The algorithm: some rows against a range of keys, a tile at a time.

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
use crate::isa::{Kernels, Task, lanes};
use crate::number::{decode, scale_at};
use crate::slice::token_byte_at;
use attn_spec::{CacheLayout, DType};
use std::ops::Range;

/// For each row of each KV head, the weighted means of its values, and its mass.
#[derive(Default)]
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
        let is_plain_bf16 = config.cache_types() == [DType::BF16; 2]
            && config.cache_layout == CacheLayout::Plain
            && config.rope_cache_type.is_none()
            && config.has_whole_eights();
        // Which keys share a pair would depend on where the walk starts.
        let pairs =
            K::HAS_PAIRS && is_plain_bf16 && config.query_type == DType::BF16 && !config.batch_invariant;
        // Pairs pay as soon as rows fill a vector; widening a tile takes more of them.
        let least_wide = lanes::<K>().max(2 * BLOCK) + if pairs { 0 } else { BLOCK };
        let wide = config.batch_invariant || self.rows.len >= least_wide;
        let whole_vectors = (config.head_size | config.value_size).is_multiple_of(2 * lanes::<K>());
        let in_place = is_plain_bf16 && whole_vectors && cfg!(target_endian = "little");
        match (wide, in_place, pairs) {
            (true, _, true) => self.walk::<K, Wide<true>>(kernels),
            (true, _, false) => self.walk::<K, Wide<false>>(kernels),
            (false, true, true) => self.walk::<K, Narrow<true, true>>(kernels),
            (false, true, false) => self.walk::<K, Narrow<true, false>>(kernels),
            (false, false, _) => self.walk::<K, Narrow<false, false>>(kernels),
        }
    }
}

impl Walk<'_> {
    #[inline(always)]
    fn walk<K: Kernels, L: Layout<K>>(self, kernels: K) -> Partial {
        let problem @ Problem { config, operands } = self.problem;
        let head = |kv_head| Head::new::<K, L>(Rows { kv_head, ..self.rows }, problem);
        let mut heads = Vec::from_iter(self.kv_heads.clone().map(head));
        let tile_keys = L::tile_keys(config);
        let source = |tensor, size, reading| Source::new::<K>(tensor, [tile_keys, size], reading, problem);
        let mut keys = source(&operands.k, config.head_size, L::KEYS)
            .with(operands.k_rope.as_ref(), operands.k_token_scales.as_ref());
        // Values that lie in the keys share their tile, if both are read alike.
        let values = operands.v.as_ref().or((L::VALUES != L::KEYS).then_some(&operands.k));
        let mut values = values.map(|tensor| {
            source(tensor, config.value_size, L::VALUES).with(None, operands.v_token_scales.as_ref())
        });
        let (mut scores, mut places) =
            (L::score_matrix(tile_keys, self.rows.len), Vec::with_capacity(tile_keys));
        let mut step = Step { kernels, rows: self.rows.len, prefetcher: Prefetcher::default() };

        // The sources look a tile ahead, so the walk starts with an empty one.
        let mut tile = self.keys.start..self.keys.start;
        while tile.start < self.keys.end {
            // Tiles end at fixed places, which batch invariance needs.
            let next = tile.end..self.keys.end.min((tile.end + 1).next_multiple_of(tile_keys));
            self.rows.request.places(next.clone(), &mut places);
            keys.advance(&places);
            values.iter_mut().for_each(|values| values.advance(&places));
            step.prefetcher.restart();
            keys.announce(self.kv_heads.clone(), &mut step.prefetcher);
            if let Some(values) = values.as_ref().filter(|_| operands.v.is_some()) {
                values.announce(self.kv_heads.clone(), &mut step.prefetcher);
            }

            for head in heads.iter_mut().filter(|_| !tile.is_empty()) {
                keys.load(kernels, head.rows.kv_head);
                L::scores(&mut step, &mut scores, &keys, &head.queries);
                score::apply(&mut scores, head.scale, tile.clone(), head.rows, problem);
                step.prefetcher.tick();
                head.softmax.absorb(kernels, &mut scores, tile.len());
                step.prefetcher.tick();
                if let Some(values) = &mut values {
                    values.load(kernels, head.rows.kv_head);
                }
                L::accumulate(
                    &mut step,
                    &mut head.sums,
                    &head.softmax.decay,
                    &mut scores,
                    values.as_ref().unwrap_or(&keys),
                );
            }
            tile = next;
        }

        let mut partial = Partial::default();
        heads.iter().for_each(|head| head.finish::<K, L>(problem, &mut partial));
        partial
    }
}

/// One KV head's rows.
struct Head<'a> {
    rows: Rows<'a>,
    scale: f32,
    queries: Matrix,
    sums: Matrix,
    softmax: Softmax,
}

impl<'a> Head<'a> {
    fn new<K: Kernels, L: Layout<K>>(rows: Rows<'a>, Problem { config, operands, .. }: &Problem) -> Self {
        let per_word = if L::QUERY_PAIRS { 2 } else { 1 };
        let mut words = vec![0.0; config.head_size / per_word];
        let mut queries = L::matrix(rows.len, words.len());
        for row in 0..rows.len {
            let ((query, head), mut rest) = (rows.query_and_head(row), &mut words[..]);
            for part in [&operands.q].into_iter().chain(&operands.q_rope) {
                let own;
                (own, rest) = rest.split_at_mut(part.shape[part.shape.len() - 1] / per_word);
                let start = token_byte_at(part, 2, rows.request.lengths.tokens.start + query, [head, 0]);
                decode(if L::QUERY_PAIRS { DType::F32 } else { part.dtype }, &part.buffer[start..], own);
            }
            L::set_query(&mut queries, row, &words);
        }
        let [q_scale, k_scale] = [&operands.q_scale, &operands.k_scale]
            .map(|scale| scale_at(scale, rows.request.lengths.number, rows.kv_head));
        let scale = (f64::from(config.scale) * f64::from(q_scale) * f64::from(k_scale)) as f32;
        Self {
            rows,
            scale,
            queries,
            sums: L::matrix(rows.len, config.value_size),
            softmax: Softmax::new::<K>(rows.len),
        }
    }

    fn finish<K: Kernels, L: Layout<K>>(&self, problem: &Problem, partial: &mut Partial) {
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
            L::read_sums(&self.sums, row, out);
            let norm = f64::from(total).recip();
            out.iter_mut()
                .for_each(|sum| *sum = (f64::from(*sum) * norm).clamp(-largest, largest) as f32 + 0.0 * *sum);
            partial
                .masses
                .push(Mass { peak: peak.into(), total: f64::from(total) * 0.5f64.powi(WEIGHT_SHIFT) });
        }
    }
}
