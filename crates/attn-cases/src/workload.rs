//! The benchmark's workloads: their shapes and their random inputs.

use crate::{Buffers, Case, Operation};
use attn_ref::number::encode;
use attn_spec::{Batch, CacheFormat, CacheLayout, Config, DType, Keys, MlaWrite, Operands, Queries, Tensor};
use rayon::prelude::*;

const LATENT: usize = 512;
const ROPE: usize = 64;
const WRITTEN_TOKENS: usize = 65536;

/// What a workload does.
#[derive(Clone, Debug)]
pub enum Job {
    /// Attention.
    Attend {
        /// The model.
        config: Config,
        /// Each request's (queries, keys).
        lens: Vec<(usize, usize)>,
        /// Whether keys lie in shuffled pages.
        paged: bool,
        /// The extent of the relative bias, if there is one.
        bias: Option<usize>,
    },
    /// An MLA cache write to consecutive slots of shuffled blocks.
    Write(CacheFormat, CacheLayout),
}

/// A named benchmark.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Its name. Variants of one workload share what comes before a `-`.
    pub name: &'static str,
    /// What it does.
    pub job: Job,
}

impl Workload {
    /// Every workload.
    pub fn all() -> Vec<Self> {
        use {CacheFormat as Format, CacheLayout as Layout};
        let model = |heads, size| Config::new(DType::BF16, heads, 8, size).with_causal(true);
        let pages = |size| model(32, 128).with_page_size(size);
        let mla = |heads| {
            Config::new(DType::BF16, heads, 1, LATENT + ROPE)
                .with_values_in_keys(LATENT)
                .with_page_size(64)
                .with_causal(true)
        };
        let dense = |config, requests, len| Job::Attend {
            config,
            lens: vec![(len, len); requests],
            paged: false,
            bias: None,
        };
        let paged = |config, lens| Job::Attend { config, lens, paged: true, bias: None };
        let decodes = || vec![(1, 4096); 64];
        let jobs = [
            ("P1", dense(model(32, 128), 4, 4096)),
            ("P2", dense(model(32, 128).with_causal(false), 4, 4096)),
            ("P3", dense(model(32, 128), 1, 16384)),
            ("P4", dense(model(32, 64), 4, 4096)),
            ("P5", dense(model(16, 256), 4, 4096)),
            ("P6", paged(pages(1), (1..=16).map(|i| (128 * i, 128 * i)).collect())),
            ("P7", paged(pages(16), vec![(512, 8192); 8])),
            ("D1", paged(pages(16), decodes())),
            ("D2", paged(pages(16), vec![(1, 32768)])),
            ("D3", paged(pages(16), vec![(1, 1024); 8])),
            ("D4", paged(pages(1), decodes())),
            ("D5", paged(pages(16), [vec![(1, 65536)], vec![(1, 512); 31]].concat())),
            ("D6", paged(pages(16).with_cache_type(DType::E4M3), decodes())),
            ("D7", paged(pages(16), vec![(4, 4096); 64])),
            ("R1", Job::Attend { config: pages(64), lens: decodes(), paged: true, bias: Some(512) }),
            ("M1", paged(mla(16), decodes())),
            ("M2", paged(mla(128), decodes())),
            ("X1", paged(pages(16), [vec![(2048, 2048)], vec![(1, 4096); 63]].concat())),
            ("W1-bf16", Job::Write(Format::BF16, Layout::Plain)),
            ("W1-fp8", Job::Write(Format::E4M3, Layout::Plain)),
            ("W1-bf16-shuffled", Job::Write(Format::BF16, Layout::Shuffled)),
            ("W1-fp8-shuffled", Job::Write(Format::E4M3, Layout::Shuffled)),
            ("W1-nvfp4", Job::Write(Format::Nvfp4, Layout::Shuffled)),
        ];
        jobs.into_iter().map(|(name, job)| Self { name, job }).collect()
    }

    /// The floating-point operations on visible keys.
    pub fn flops(&self) -> usize {
        let Job::Attend { config, lens, .. } = &self.job else { return 0 };
        let pairs: usize =
            lens.iter().map(|(q, kv)| q * kv - usize::from(config.causal) * q * (q - 1) / 2).sum();
        2 * pairs * config.heads * (config.head_size + config.value_size)
    }

    /// The bytes of keys and values that attention reads, or all that a write reads and writes.
    pub fn bytes(&self) -> usize {
        match &self.job {
            Job::Attend { config, lens, .. } => {
                let width = config.head_size + if config.values_in_keys { 0 } else { config.value_size };
                lens.iter().map(|len| len.1).sum::<usize>()
                    * config.kv_heads
                    * width
                    * config.cache_type.bytes()
            }
            Job::Write(format, _) => {
                WRITTEN_TOKENS
                    * (2 * (LATENT + ROPE) + format.row_len(LATENT + ROPE) * format.dtype().bytes())
            }
        }
    }

    /// The call, with `tensor` making each of its floating-point inputs.
    pub fn case(&self, tensor: impl Fn(&mut Buffers, DType, &[usize]) -> Tensor<usize>) -> Case {
        let mut buffers = Buffers::default();
        let operation = match &self.job {
            Job::Attend { config, lens, paged, bias } => {
                let (batch, pages) = batch(&mut buffers, lens, paged.then_some(config.page_size));
                let rows = |size| [batch.tokens(), config.heads, size];
                let cache = |size| [pages[0], pages[1], config.kv_heads, size];
                let q = tensor(&mut buffers, config.query_type, &rows(config.head_size));
                let k = tensor(&mut buffers, config.cache_type, &cache(config.head_size));
                let mut operands =
                    Operands::latent(q, k, buffers.output(DType::BF16, &rows(config.value_size)));
                if !config.values_in_keys {
                    operands.v = Some(tensor(&mut buffers, config.cache_type, &cache(config.value_size)));
                }
                operands.relative_bias = bias.map(|extent| tensor(&mut buffers, DType::BF16, &rows(extent)));
                Operation::Attend { config: config.clone(), batch, operands }
            }
            Job::Write(format, layout) => {
                let block_size = if *format == CacheFormat::Nvfp4 { 128 } else { 64 };
                let blocks = shuffled(WRITTEN_TOKENS / block_size);
                let slots: Vec<_> =
                    blocks.iter().flat_map(|block| block * block_size..(block + 1) * block_size).collect();
                let row = format.row_len(LATENT + ROPE);
                let shape = match layout {
                    CacheLayout::Plain => vec![WRITTEN_TOKENS, 1, row],
                    _ => vec![blocks.len(), 1, block_size, row],
                };
                let [latent, rope] =
                    [LATENT, ROPE].map(|size| tensor(&mut buffers, DType::BF16, &[WRITTEN_TOKENS, 1, size]));
                let write = MlaWrite::new(
                    latent,
                    rope,
                    buffers.indices(&slots),
                    buffers.output(format.dtype(), &shape),
                    *format,
                );
                Operation::WriteMla(write.with_layout(*layout))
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

/// The batch, and the first two axes of its cache.
fn batch(
    buffers: &mut Buffers,
    lens: &[(usize, usize)],
    page_size: Option<usize>,
) -> (Batch<usize>, [usize; 2]) {
    let (q_lens, kv_lens): (Vec<_>, Vec<_>) = lens.iter().copied().unzip();
    let queries = if q_lens.iter().all(|len| *len == q_lens[0]) {
        Queries::Uniform { len: q_lens[0] }
    } else {
        let starts: Vec<_> = (0..=lens.len()).map(|request| q_lens[..request].iter().sum()).collect();
        Queries::Ragged { indptr: buffers.indices(&starts), tokens: starts[lens.len()] }
    };
    let Some(page_size) = page_size else {
        return (Batch::new(lens.len(), queries, Keys::Dense { len: kv_lens[0] }), [lens.len(), kv_lens[0]]);
    };
    let counts: Vec<_> = kv_lens.iter().map(|len| len.div_ceil(page_size)).collect();
    let (pages, width) = (counts.iter().sum(), counts.iter().copied().max().unwrap_or(0));
    let mut free = shuffled(pages);
    let entry = |i: usize| {
        (i % width < counts[i / width]).then(|| free.pop()).flatten().map_or(-1.0, |page| page as f64)
    };
    let table = buffers.tabulate(DType::I32, &[lens.len(), width], entry);
    let keys = Keys::Table { table, lens: buffers.indices(&kv_lens), rows: None };
    (Batch::new(lens.len(), queries, keys), [pages, page_size])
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
    let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.bytes()];
    bytes.par_chunks_mut(1 << 20).enumerate().for_each(|(i, piece)| {
        let mut rng = fastrand::Rng::with_seed(seed + 1 + i as u64);
        piece.chunks_exact_mut(4).for_each(|word| word.copy_from_slice(&samples[usize::from(rng.u16(..))]));
    });
    buffers.add(dtype, shape, bytes)
}
