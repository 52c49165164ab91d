//! The inputs of sparse attention, and of its indexer.

use super::step::{LATENT, ROPE, Step};
use super::{INDEX_HEADS, INDEX_SIZE};
use crate::Buffers;
use attn_ref::number::{element, encode};
use attn_spec::{Batch, Cache, CacheLayout, DType, Index, Keys, Tensor};

/// What makes a floating-point input.
type Inputs<'a> = &'a dyn Fn(&mut Buffers, DType, &[usize]) -> Tensor<usize>;

/// Those of a step whose requests are alike, if it has any: each entry is drawn from its own stretch of what its query sees.
/// Without causality, paged keys are listed by slot.
pub fn lists(buffers: &mut Buffers, step: &Step, batch: &mut Batch<usize>) -> Option<Tensor<usize>> {
    let (config, sparsity, (queries, keys)) = (&step.config, step.config.sparsity?, step.lens[0]);
    let table = match &batch.keys {
        Keys::Table { table, .. } if !config.causal => Some(table.map(|id| &buffers.0[*id][..])),
        _ => None,
    };
    let (count, mut rng, mut bytes) = (queries / sparsity.queries, fastrand::Rng::with_seed(0), Vec::new());
    for (request, list) in (0..batch.requests).flat_map(|request| (0..count).map(move |list| (request, list)))
    {
        let blocks =
            if config.causal { keys - queries + (list + 1) * sparsity.queries } else { keys } / sparsity.keys;
        for n in 0..sparsity.entries {
            let key = rng.usize(n * blocks / sparsity.entries..(n + 1) * blocks / sparsity.entries);
            let slot = |table| {
                element(table, &[request, key / config.page_size]) as usize * config.page_size
                    + key % config.page_size
            };
            bytes.extend((table.as_ref().map_or(key, slot) as u32).to_le_bytes());
        }
    }
    if table.is_some() {
        batch.keys = Keys::Slots;
    }
    Some(buffers.add(DType::I32, &[batch.requests, count, 1, sparsity.entries], bytes))
}

fn scale(n: usize) -> f64 {
    0.5 + (n % 13) as f64 / 17.0
}

pub fn grouped_cache(buffers: &mut Buffers, [pages, page_size]: [usize; 2], tensor: Inputs) -> Tensor<usize> {
    let len = CacheLayout::Grouped.row_len(DType::E4M3, LATENT + ROPE);
    let cache = tensor(buffers, DType::E4M3, &[pages, page_size, 1, len]);
    for (n, row) in buffers.0[cache.buffer].chunks_exact_mut(len).enumerate() {
        let (scales, rope) = row[LATENT..].split_at_mut(len - LATENT - 2 * ROPE);
        scales
            .chunks_mut(4)
            .enumerate()
            .for_each(|(group, bytes)| encode(DType::F32, scale(n + group), bytes));
        // Each keeps its sign, and gets a size from 1/2 to 2.
        rope.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x80 | 0x3f);
    }
    cache
}

pub fn index(
    buffers: &mut Buffers,
    batch: Batch<usize>,
    [pages, page_size]: [usize; 2],
    keys: usize,
    tensor: Inputs,
) -> Index<usize> {
    let pool = tensor(buffers, DType::E4M3, &[pages, page_size, 1, INDEX_SIZE + 4]);
    for page in buffers.0[pool.buffer].chunks_exact_mut(page_size * (INDEX_SIZE + 4)) {
        page[page_size * INDEX_SIZE..]
            .chunks_mut(4)
            .enumerate()
            .for_each(|(n, bytes)| encode(DType::F32, scale(n), bytes));
    }
    let Cache { k, k_token_scales, .. } = Cache::with_scales_in_pages(pool).expect("the pool is contiguous");
    let (q, weights) = (
        tensor(buffers, DType::E4M3, &[batch.tokens(), INDEX_HEADS, INDEX_SIZE]),
        tensor(buffers, DType::F32, &[batch.tokens(), INDEX_HEADS]),
    );
    let scores = buffers.output(DType::F32, &[batch.tokens(), keys]);
    Index::new(batch, q, weights, k, k_token_scales.expect("the pool has scales")).with_scores(scores)
}
