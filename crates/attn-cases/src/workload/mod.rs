//! The benchmark's workloads, and the work and memory that each stands for.

mod inputs;
mod list;

use crate::memory;
use attn_spec::{CacheLayout, Config, DType, Result};
use serde::Serialize;

const LATENT: usize = 512;
const ROPE: usize = 64;
const WRITTEN_TOKENS: usize = 65536;
/// Inputs are rotated until they total this much, so that no launch finds its own in the L2 cache.
const ROTATED_BYTES: usize = 512 << 20;
/// On Hopper a decode's keys leave that cache first, but for the 8 MiB that it prefetches. Those must overflow it too.
const LEAST_DECODE_COPIES: usize = 8;
const MOST_DECODE_QUERIES: usize = 16;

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

/// The workloads that are reported together.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Group {
    /// Those of the headline figure.
    Main,
    /// Options and cache writes, which are not set against peers.
    Options,
    /// Other models' shapes.
    Models,
    /// Those that suit a CPU.
    Cpu,
    /// A size or a model that the user gave.
    Custom,
}

/// A named benchmark.
#[derive(Clone, Debug)]
pub struct Workload {
    /// Its name. Variants of one workload share what comes before a `-`.
    pub name: String,
    /// Where it belongs.
    pub group: Group,
    /// What it does.
    pub job: Job,
}

impl Workload {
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

    /// The copies of its inputs that launches must take turns on to find the L2 cache cold.
    pub fn input_copies(&self, on_hopper: bool) -> usize {
        let Job::Attend { config, lens, .. } = &self.job else { return ROTATED_BYTES.div_ceil(self.bytes()) };
        let queries: usize = lens.iter().map(|len| len.0).sum();
        let query_bytes = queries * config.heads * config.head_size * config.query_type.bytes();
        let is_decode = lens.iter().all(|len| len.0 <= MOST_DECODE_QUERIES);
        let least = if is_decode && on_hopper { LEAST_DECODE_COPIES } else { 1 };
        ROTATED_BYTES.div_ceil(self.bytes() + query_bytes).max(least)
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
