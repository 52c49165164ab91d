//! A workload's call, and its random inputs.

use super::{Job, LATENT, ROPE, WRITTEN_TOKENS, Workload, held_pages};
use crate::case::by_token;
use crate::{Buffers, Case, Operation};
use attn_ref::number::encode;
use attn_spec::{Batch, CacheLayout, Config, DType, Keys, MlaWrite, Operands, Queries, Tensor};
use rayon::prelude::*;

impl Workload {
    /// The call, with `tensor` making each of its floating-point inputs.
    pub fn case(&self, tensor: impl Fn(&mut Buffers, DType, &[usize]) -> Tensor<usize>) -> Case {
        let mut buffers = Buffers::default();
        let operation = match &self.job {
            Job::Attend { config, lens, paged, bias, sinks } => {
                let (batch, pages) = batch(&mut buffers, config, lens, *paged);
                let rows = |size| [batch.tokens(), config.heads, size];
                let cache = |buffers: &mut Buffers, size| {
                    let (dtype, row) = (config.cache_type, config.cache_type.row_len(size));
                    match config.cache_layout {
                        CacheLayout::Plain => {
                            tensor(buffers, dtype, &[pages[0], pages[1], config.kv_heads, row])
                        }
                        _ => by_token(&tensor(buffers, dtype, &[pages[0], config.kv_heads, pages[1], row])),
                    }
                };
                let q = tensor(&mut buffers, config.query_type, &rows(config.head_size));
                let k = cache(&mut buffers, config.head_size);
                let mut operands =
                    Operands::latent(q, k, buffers.output(DType::BF16, &rows(config.value_size)));
                if !config.values_in_keys {
                    operands.v = Some(cache(&mut buffers, config.value_size));
                }
                operands.relative_bias = bias.map(|extent| tensor(&mut buffers, DType::BF16, &rows(extent)));
                operands.sinks = sinks.then(|| tensor(&mut buffers, DType::F32, &[config.heads]));
                Operation::Attend { config: config.clone(), batch, operands }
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

fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(count as u64).shuffle(&mut order);
    order
}

/// The batch, and the first two axes of its cache. Pages left of a request's windows have been freed.
fn batch(
    buffers: &mut Buffers,
    config: &Config,
    lens: &[(usize, usize)],
    paged: bool,
) -> (Batch<usize>, [usize; 2]) {
    let (q_lens, kv_lens): (Vec<_>, Vec<_>) = lens.iter().copied().unzip();
    let queries = if q_lens.iter().all(|len| *len == q_lens[0]) {
        Queries::Uniform { len: q_lens[0] }
    } else {
        let starts: Vec<_> = (0..=lens.len()).map(|request| q_lens[..request].iter().sum()).collect();
        Queries::Ragged { indptr: buffers.indices(&starts), tokens: starts[lens.len()] }
    };
    if !paged {
        return (Batch::new(lens.len(), queries, Keys::Dense { len: kv_lens[0] }), [lens.len(), kv_lens[0]]);
    }
    let page_size = config.page_size;
    let held: Vec<_> = lens.iter().map(|len| held_pages(config, page_size, *len)).collect();
    let (pages, width) =
        (held.iter().map(|held| held.len()).sum(), held.iter().map(|held| held.end).max().unwrap_or(0));
    let mut free = shuffled(pages);
    let entry = |i: usize| {
        held[i / width].contains(&(i % width)).then(|| free.pop()).flatten().map_or(-1.0, |page| page as f64)
    };
    let table = buffers.tabulate(DType::I32, &[lens.len(), width], entry);
    (Batch::paged(queries, table, buffers.indices(&kv_lens)), [pages, page_size])
}

/// Draws from a table of normal samples, which is fast enough for gigabytes.
fn normal(buffers: &mut Buffers, dtype: DType, shape: &[usize]) -> Tensor<usize> {
    let seed = (buffers.0.len() as u64) << 32;
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut samples = vec![[0u8; 4]; 1 << 16];
    for element in samples.iter_mut().flat_map(|word| word.chunks_mut(dtype.bytes())) {
        encode(
            dtype,
            (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos(),
            element,
        );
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
