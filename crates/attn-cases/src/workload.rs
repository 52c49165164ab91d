//! The benchmark's workloads: their shapes and their random inputs.

use crate::case::by_token;
use crate::{Buffers, Case, Operation, memory};
use attn_ref::number::encode;
use attn_spec::{
    Batch, CacheLayout, Config, DType, Error, Keys, MlaWrite, Operands, Queries, Result, Tensor,
};
use rayon::prelude::*;
use std::collections::BTreeSet;

const LATENT: usize = 512;
const ROPE: usize = 64;
const WRITTEN_TOKENS: usize = 65536;
/// For batches that are named by their size: 4 GiB of cache, and 1 GiB of queries.
const MOST_SIZED_PAGES: usize = 1 << 16;
const MOST_SIZED_QUERIES: usize = 1 << 17;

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
        /// Whether each head has a sink.
        sinks: bool,
    },
    /// An MLA cache write to consecutive slots of shuffled blocks.
    Write(DType, CacheLayout),
}

/// A named benchmark.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Its name. Variants of one workload share what comes before a `-`.
    pub name: String,
    /// What it does.
    pub job: Job,
}

impl Workload {
    /// Every workload.
    pub fn all() -> Vec<Self> {
        use CacheLayout as Layout;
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
            sinks: false,
        };
        let paged = |config, lens| Job::Attend { config, lens, paged: true, bias: None, sinks: false };
        let decodes = || vec![(1, 4096); 64];
        let pages_of = |heads, kv_heads, size| {
            Config::new(DType::BF16, heads, kv_heads, size).with_causal(true).with_page_size(16)
        };
        let sunk = |lens| Job::Attend {
            config: pages_of(64, 8, 64).with_window_left(127),
            lens,
            paged: true,
            bias: None,
            sinks: true,
        };
        let prefills = || vec![(3001, 3001), (1777, 5003), (4099, 4099), (613, 613)];
        let uneven = || (0..53).map(|i| (1, 1013 + 997 * i % 5003)).collect::<Vec<_>>();
        let mut jobs = vec![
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
            (
                "R1",
                Job::Attend {
                    config: pages(64),
                    lens: decodes(),
                    paged: true,
                    bias: Some(512),
                    sinks: false,
                },
            ),
            ("M1", paged(mla(16), decodes())),
            ("M2", paged(mla(128), decodes())),
            ("X1", paged(pages(16), [vec![(2048, 2048)], vec![(1, 4096); 63]].concat())),
            ("W1-bf16", Job::Write(DType::BF16, Layout::Plain)),
            ("W1-fp8", Job::Write(DType::E4M3, Layout::Plain)),
            ("W1-bf16-shuffled", Job::Write(DType::BF16, Layout::Shuffled)),
            ("W1-fp8-shuffled", Job::Write(DType::E4M3, Layout::Shuffled)),
            ("W1-nvfp4", Job::Write(DType::Nvfp4, Layout::Shuffled)),
            ("L1", paged(pages(16), vec![(1, 100_000)])),
            ("L2", paged(pages(16), vec![(1, 1_000_000)])),
            ("S1", paged(pages(16), vec![(1, 4096); 8])),
            ("S2", paged(pages(16).with_window_left(4095), vec![(1, 131_072); 8])),
            ("M3", paged(mla(16).with_cache_type(DType::E4M3), decodes())),
            (
                "M4",
                paged(mla(16).with_cache_type(DType::E4M3).with_cache_layout(Layout::Shuffled), decodes()),
            ),
            (
                "M5",
                paged(
                    mla(16)
                        .with_cache_type(DType::Nvfp4)
                        .with_cache_layout(Layout::Shuffled)
                        .with_page_size(128),
                    decodes(),
                ),
            ),
            ("G1-prefill", paged(pages_of(32, 32, 128), prefills())),
            ("G1-decode", paged(pages_of(32, 32, 128), uneven()[..19].into())),
            ("G7-prefill", paged(pages_of(28, 4, 128), prefills())),
            ("G7-decode", paged(pages_of(28, 4, 128), uneven())),
            ("G8-prefill", paged(pages_of(64, 8, 128), prefills())),
            ("G8-decode", paged(pages_of(64, 8, 128), uneven())),
            ("K1-prefill", sunk(prefills())),
            ("K1-decode", sunk(uneven())),
            ("H1-prefill", paged(pages_of(16, 16, 192).with_value_size(128), prefills())),
        ];
        for (name, like) in [("I-P1", "P1"), ("I-D1", "D1"), ("I-D2", "D2"), ("I-D5", "D5"), ("I-X1", "X1")] {
            let mut job = jobs.iter().find(|named| named.0 == like).map(|named| named.1.clone());
            if let Some(Job::Attend { config, .. }) = &mut job {
                config.batch_invariant = true;
            }
            jobs.extend(job.map(|job| (name, job)));
        }
        jobs.into_iter().map(|(name, job)| Self { name: name.into(), job }).collect()
    }

    /// The model of D1 on the batch that a name such as `8x512x4000` gives: requests, and each one's queries and keys.
    fn sized(name: &str) -> Result<Self> {
        let sizes: Option<Vec<usize>> = name.split('x').map(|size| size.parse().ok()).collect();
        match sizes.as_deref() {
            Some(&[requests @ (1..), queries @ (1..), keys])
                if queries <= keys
                    && requests.saturating_mul(keys.div_ceil(16)) <= MOST_SIZED_PAGES
                    && requests * queries <= MOST_SIZED_QUERIES =>
            {
                let config = Config::new(DType::BF16, 32, 8, 128).with_causal(true).with_page_size(16);
                let lens = vec![(queries, keys); requests];
                let job = Job::Attend { config, lens, paged: true, bias: None, sinks: false };
                Ok(Self { name: name.into(), job })
            }
            _ => Err(Error::invalid(
                "workload",
                format_args!("{name:?}"),
                format_args!(
                    "requests x queries x keys, such as 8x512x4000: each at least 1, no more queries than keys, \
                     and in all at most {MOST_SIZED_QUERIES} queries and {MOST_SIZED_PAGES} pages of 16 keys"
                ),
            )),
        }
    }

    /// The workloads that suit a CPU.
    pub fn for_cpu() -> Vec<Self> {
        let model = Config::new(DType::BF16, 32, 8, 128).with_causal(true).with_page_size(16);
        let mla =
            Config::new(DType::BF16, 16, 1, LATENT + ROPE).with_values_in_keys(LATENT).with_page_size(64);
        let workload = |name: &str, config: &Config, lens, paged| Self {
            name: name.into(),
            job: Job::Attend { config: config.clone(), lens, paged, bias: None, sinks: false },
        };
        vec![
            workload("C1", &model, vec![(1, 4096); 16], true),
            workload("C2", &model, vec![(1, 32768)], true),
            workload("C3", &mla, vec![(1, 4096); 16], true),
            workload("C4", &model, vec![(2048, 2048)], false),
        ]
    }

    /// Those that are named, of any device or size.
    pub fn named(names: &[String]) -> Result<Vec<Self>> {
        let sizes = BTreeSet::from_iter(names.iter().filter(|name| name.starts_with(char::is_numeric)));
        let sized = sizes.into_iter().map(|name| Self::sized(name)).collect::<Result<_>>()?;
        Self::select([Self::all(), Self::for_cpu(), sized].concat(), names)
    }

    /// Those of `all` that are named, or whose names start with a name and a `-`. No names means all.
    pub fn select(all: Vec<Self>, names: &[String]) -> Result<Vec<Self>> {
        let mut selected = Vec::new();
        for name in names {
            let is_named = |workload: &&Self| {
                [&workload.name[..], workload.name.split('-').next().unwrap_or_default()]
                    .iter()
                    .any(|own| own.eq_ignore_ascii_case(name))
            };
            if !all.iter().any(|workload| is_named(&workload)) {
                let known: Vec<_> = all.iter().map(|workload| &workload.name[..]).collect();
                return Err(Error::invalid(
                    "workload",
                    format_args!("{name:?}"),
                    format_args!("one of {}", known.join(", ")),
                ));
            }
            selected.extend(all.iter().filter(is_named).cloned());
        }
        Ok(if names.is_empty() { all } else { selected })
    }

    /// The floating-point operations on visible keys.
    pub fn flops(&self) -> usize {
        let Job::Attend { config, lens, .. } = &self.job else { return 0 };
        let seen =
            |&(q, kv): &(usize, usize)| (kv - q..kv).map(move |position| visible(config, position, kv).len());
        let pairs: usize = lens.iter().flat_map(seen).sum();
        2 * pairs * config.heads * (config.head_size + config.value_size)
    }

    /// The bytes of keys and values that attention reads, or all that a write reads and writes.
    pub fn bytes(&self) -> usize {
        match &self.job {
            Job::Attend { config, lens, .. } => {
                let keys: usize = lens.iter().map(|(q, kv)| kv - visible(config, kv - q, *kv).start).sum();
                keys * key_bytes(config)
            }
            Job::Write(format, _) => {
                WRITTEN_TOKENS * (2 * (LATENT + ROPE) + format.row_len(LATENT + ROPE) * format.bytes())
            }
        }
    }

    /// Refuses a workload whose [random case](Self::random_case) and results the host has no memory for.
    pub fn require_memory(&self) -> Result<()> {
        let Job::Attend { config, lens, paged, .. } = &self.job else {
            return memory::require(2 * self.bytes());
        };
        let page_size = if *paged { config.page_size } else { 1 };
        let queries: usize = lens.iter().map(|len| len.0).sum();
        let slots: usize = lens.iter().map(|len| held_pages(config, page_size, *len).len() * page_size).sum();
        // An output exists before the call, after it, and once checked.
        let query_bytes =
            config.heads * (config.head_size + 3 * config.value_size) * config.query_type.bytes();
        memory::require(slots.saturating_mul(key_bytes(config)).saturating_add(queries * query_bytes))
    }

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

fn visible(config: &Config, position: usize, kv_len: usize) -> std::ops::Range<usize> {
    position.saturating_sub(config.window_left.unwrap_or(position))..if config.causal {
        position + 1
    } else {
        kv_len
    }
}

/// What a cache holds for one token.
fn key_bytes(config: &Config) -> usize {
    let width = config.head_size + if config.values_in_keys { 0 } else { config.value_size };
    config.kv_heads * config.cache_type.row_len(width) * config.cache_type.bytes()
}

/// The pages of a request that some query sees.
fn held_pages(config: &Config, page_size: usize, (q, kv): (usize, usize)) -> std::ops::Range<usize> {
    visible(config, kv - q, kv).start / page_size..kv.div_ceil(page_size)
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
