//! A workload's call, and its random inputs.

use super::draw::standard_normal;
use super::step::mla;
use super::{CHOSEN_KEYS, Extra, INDEX_HEADS, Job, LATENT, ROPE, Step, WRITTEN_TOKENS, Workload, sparse};
use crate::case::by_token;
use crate::{Buffers, Case, Operation};
use attn_ref::number::encode;
use attn_spec::{
    Batch, Cache, CacheLayout, DType, Keys, MlaWrite, Norm, Operands, Pairing, Queries, Rope, Tensor, TopK,
    Write,
};
use rayon::prelude::*;

impl Workload {
    /// The call, with `tensor` making each of its floating-point inputs.
    pub fn case(&self, tensor: impl Fn(&mut Buffers, DType, &[usize]) -> Tensor<usize>) -> Case {
        let mut buffers = Buffers::default();
        let operation = match &self.job {
            Job::Attend(step @ Step { config, .. }) => {
                let (mut batch, pages) = batch(&mut buffers, step);
                let lists = sparse::lists(&mut buffers, step, &mut batch);
                let rows = |size| [batch.tokens(), config.heads, size];
                let cache = |buffers: &mut Buffers, size| {
                    let (dtype, row) = (config.cache_type, config.cache_type.row_len(size));
                    match config.cache_layout {
                        CacheLayout::Plain => {
                            tensor(buffers, dtype, &[pages[0], pages[1], config.kv_heads, row])
                        }
                        CacheLayout::Grouped => sparse::grouped_cache(buffers, pages, &tensor),
                        _ => by_token(&tensor(buffers, dtype, &[pages[0], config.kv_heads, pages[1], row])),
                    }
                };
                let q = tensor(&mut buffers, config.query_type, &rows(config.head_size));
                let rope = config.rope_cache_type.map_or(0, |_| config.head_size - config.value_size);
                let k = cache(&mut buffers, config.head_size - rope);
                let out_type = if config.query_type == DType::F32 { DType::F32 } else { DType::BF16 };
                let mut operands = Operands::latent(q, k, buffers.output(out_type, &rows(config.value_size)));
                if !config.values_in_keys {
                    operands.v = Some(cache(&mut buffers, config.value_size));
                }
                operands.k_rope = (rope > 0).then(|| cache(&mut buffers, rope));
                operands.key_lists = lists;
                let scales = |buffers: &mut Buffers| {
                    let shape = [pages[0], config.kv_heads, pages[1]];
                    by_token(&buffers.tabulate(DType::F32, &shape, |i| 0.5 + (i % 13) as f64 / 16.0))
                };
                [operands.k_token_scales, operands.v_token_scales] =
                    config.scaled_by_token().map(|is_scaled| is_scaled.then(|| scales(&mut buffers)));
                let (heads, (queries, keys)) = (config.heads, step.lens[0]);
                let operands = match step.extra {
                    None => operands,
                    Some(Extra::RelativeBias(extent)) => {
                        operands.with_relative_bias(tensor(&mut buffers, DType::BF16, &rows(extent)))
                    }
                    Some(Extra::Sinks) => operands.with_sinks(tensor(&mut buffers, DType::F32, &[heads])),
                    Some(Extra::Alibi) => {
                        let slope = |head| (-8.0 * (head + 1) as f64 / heads as f64).exp2();
                        operands.with_alibi_slopes(buffers.tabulate(DType::F32, &[heads], slope))
                    }
                    Some(Extra::Bias) => {
                        operands.with_bias(tensor(&mut buffers, DType::BF16, &[1, heads, queries, keys]))
                    }
                    Some(Extra::Documents(len)) => {
                        let row = |query| (0..keys).map(move |key| u8::from(query / len == key / len));
                        let shown = (keys - queries..keys).flat_map(row).collect();
                        operands.with_mask(buffers.add(DType::Bool, &[1, 1, queries, keys], shown))
                    }
                };
                Operation::Attend { config: config.clone(), batch, operands }
            }
            Job::Append { tokens, is_fused } => {
                Operation::Write(append(&mut buffers, *tokens, *is_fused, tensor))
            }
            Job::Index { requests, queries, keys } => {
                let step = Step::paged(mla(INDEX_HEADS), vec![(*queries, *keys); *requests]);
                let (batch, pages) = batch(&mut buffers, &step);
                Operation::Index(sparse::index(&mut buffers, batch, pages, *keys, &tensor))
            }
            Job::TopK { rows, columns } => {
                let scores = tensor(&mut buffers, DType::F32, &[*rows, *columns]);
                Operation::TopK(TopK::new(scores, buffers.output(DType::I32, &[*rows, CHOSEN_KEYS])))
            }
            Job::Write(format, layout) => {
                let block_size = if *format == DType::Nvfp4 { 128 } else { 64 };
                let blocks = shuffled(WRITTEN_TOKENS / block_size);
                let slots: Vec<_> =
                    blocks.iter().flat_map(|block| block * block_size..(block + 1) * block_size).collect();
                let cache = by_token(
                    &buffers.output(*format, &[blocks.len(), 1, block_size, format.row_len(LATENT + ROPE)]),
                );
                let [latent, rope] =
                    [LATENT, ROPE].map(|size| tensor(&mut buffers, DType::BF16, &[WRITTEN_TOKENS, 1, size]));
                let write = MlaWrite::new(latent, rope, buffers.indices(&slots), cache);
                Operation::WriteMla(write.with_cache_layout(*layout))
            }
        };
        Case { buffers, operation }
    }

    /// The call, on inputs drawn from the standard normal distribution.
    pub fn random_case(&self) -> Case {
        self.case(normal)
    }
}

fn append(
    buffers: &mut Buffers,
    tokens: usize,
    is_fused: bool,
    tensor: impl Fn(&mut Buffers, DType, &[usize]) -> Tensor<usize>,
) -> Write<usize> {
    let packed = tensor(buffers, DType::BF16, &[tokens, 48, 128]);
    let [q, k, v] = [(0, 32), (32, 8), (40, 8)].map(|(first, heads)| {
        Tensor::new(packed.buffer, DType::BF16, [tokens, heads, 128])
            .with_strides([48 * 128, 128, 1])
            .with_offset(first * 128)
    });
    let slots = Vec::from_iter(shuffled(tokens / 16).into_iter().flat_map(|page| 16 * page..16 * page + 16));
    let [k_cache, v_cache] = [(); 2].map(|()| buffers.output(DType::BF16, &[tokens / 16, 16, 8, 128]));
    let write = Write::new(k, v, buffers.indices(&slots), Cache::new(k_cache, v_cache));
    if !is_fused {
        return write;
    }
    let [q_norm, k_norm] = [(); 2].map(|()| Norm::new(tensor(buffers, DType::BF16, &[128]), 1e-6));
    let rope = Rope::new(tensor(buffers, DType::BF16, &[tokens, 128]), Pairing::Halves)
        .with_positions(buffers.indices(&Vec::from_iter(0..tokens)));
    let out = buffers.output(DType::BF16, &q.shape);
    write.with_queries(q, out).with_q_norm(q_norm).with_k_norm(k_norm).with_rope(rope)
}

fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(count as u64).shuffle(&mut order);
    order
}

/// The batch, and the first two axes of its cache. Pages left of a request's windows have been freed.
fn batch(buffers: &mut Buffers, step: &Step) -> (Batch<usize>, [usize; 2]) {
    let Step { config, lens, paged, packed, shared_pages, .. } = step;
    let (q_lens, kv_lens): (Vec<_>, Vec<_>) = lens.iter().copied().unzip();
    let queries = if q_lens.iter().all(|len| *len == q_lens[0]) {
        Queries::Uniform { len: q_lens[0] }
    } else {
        let starts: Vec<_> = (0..=lens.len()).map(|request| q_lens[..request].iter().sum()).collect();
        Queries::Ragged { indptr: buffers.indices(&starts), tokens: starts[lens.len()] }
    };
    if *packed {
        let starts = Vec::from_iter((0..=lens.len()).map(|request| kv_lens[..request].iter().sum()));
        let (indptr, tokens) = (buffers.indices(&starts), starts[lens.len()]);
        return (Batch::new(lens.len(), queries, Keys::Packed { indptr, tokens, lens: None }), [1, tokens]);
    }
    if !paged {
        return (Batch::new(lens.len(), queries, Keys::Dense { len: kv_lens[0] }), [lens.len(), kv_lens[0]]);
    }
    let own = Vec::from_iter(step.own_pages());
    let pages = shared_pages + own.iter().map(|own| own.len()).sum::<usize>();
    let width = own.iter().map(|own| own.end).max().unwrap_or(0);
    let mut free = shuffled(pages);
    let shared = free.split_off(pages - shared_pages);
    let entry = |i: usize| {
        let page =
            if own[i / width].contains(&(i % width)) { free.pop() } else { shared.get(i % width).copied() };
        page.map_or(-1.0, |page| page as f64)
    };
    let table = buffers.tabulate(DType::I32, &[lens.len(), width], entry);
    (Batch::paged(queries, table, buffers.indices(&kv_lens)), [pages, config.page_size])
}

/// Draws from a table of normal samples, which is fast enough for gigabytes.
fn normal(buffers: &mut Buffers, dtype: DType, shape: &[usize]) -> Tensor<usize> {
    let seed = (buffers.0.len() as u64) << 32;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut samples = vec![[0u8; 4]; 1 << 16];
    for element in samples.iter_mut().flat_map(|word| word.chunks_mut(dtype.bytes())) {
        encode(dtype, standard_normal(&mut rng), element);
    }
    if dtype == DType::Nvfp4 {
        // Any of these bytes is two codes, and also a finite scale from 1/8 to nearly 2 in size.
        samples.as_flattened_mut().fill_with(|| rng.u8(..) & 0xbf | 0x20);
    }
    let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
    bytes.par_chunks_mut(1 << 20).enumerate().for_each(|(i, piece)| {
        let mut rng = fastrand::Rng::with_seed(seed + 1 + i as u64);
        piece.chunks_exact_mut(4).for_each(|word| word.copy_from_slice(&samples[usize::from(rng.u16(..))]));
    });
    buffers.add(dtype, shape, bytes)
}
