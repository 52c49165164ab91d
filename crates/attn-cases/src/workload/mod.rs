//! The benchmark's workloads, and the work and memory that each stands for.

mod draw;
mod inputs;
mod list;
mod sparse;
mod step;

use crate::memory;
use attn_spec::{CacheLayout, DType, Result};
use serde::Serialize;
pub use step::{Extra, Step};
use step::{LATENT, ROPE};

const INDEX_HEADS: usize = 64;
const INDEX_SIZE: usize = 128;
/// The keys that DeepSeek V3.2 chooses.
const CHOSEN_KEYS: usize = 2048;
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
    Attend(Step),
    /// An MLA cache write to consecutive slots of shuffled blocks.
    Write(DType, CacheLayout),
    /// A write of so many tokens from a packed projection of 32 query and 8 KV heads of 128, to consecutive slots of shuffled
    /// pages. One that is fused has the queries too, and gives them and the keys a norm and RoPE.
    Append {
        /// How many.
        tokens: usize,
        /// Whether it is fused.
        is_fused: bool,
    },
    /// The scores of an indexer of 64 heads of 128, from shuffled pages of 64 that hold their scales too.
    Index {
        /// How many there are.
        requests: usize,
        /// Those of each.
        queries: usize,
        /// Likewise.
        keys: usize,
    },
    /// The best 2048 of so many scores in each row.
    TopK {
        /// How many there are.
        rows: usize,
        /// The scores in each.
        columns: usize,
    },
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
    /// Other kinds of work that engines run.
    Edges,
    /// Those that are set against llama.cpp.
    Vulkan,
    /// Other forms of keys, scores and writes, each of which has a plainer twin.
    Forms,
    /// Sparse attention, and what chooses its keys.
    Sparse,
    /// Random steps of real models.
    Draws,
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
        match &self.job {
            Job::Attend(step) => step.flops(),
            Job::Index { requests, queries, keys } => {
                requests * queries * (2 * keys - queries + 1) * INDEX_HEADS * INDEX_SIZE
            }
            _ => 0,
        }
    }

    /// The bytes of keys and values that attention or an indexer reads, or all that a write reads and writes.
    pub fn bytes(&self) -> usize {
        match &self.job {
            Job::Attend(step) => step.bytes(),
            Job::Append { tokens, is_fused } => 4 * tokens * 128 * if *is_fused { 48 } else { 16 },
            Job::Index { requests, keys, .. } => requests * keys * (INDEX_SIZE + 4),
            Job::TopK { rows, columns } => 4 * rows * columns,
            Job::Write(format, _) => {
                WRITTEN_TOKENS * (2 * (LATENT + ROPE) + format.row_len(LATENT + ROPE) * format.bytes())
            }
        }
    }

    /// The copies of its inputs that launches must take turns on to find the L2 cache cold.
    pub fn input_copies(&self, on_hopper: bool) -> usize {
        let Job::Attend(step @ Step { config, lens, .. }) = &self.job else {
            return ROTATED_BYTES.div_ceil(self.bytes() + self.score_bytes());
        };
        let query_bytes = step.queries() * config.heads * config.head_size * config.query_type.bytes();
        let is_decode = lens.iter().all(|len| len.0 <= MOST_DECODE_QUERIES);
        let least = if is_decode && on_hopper { LEAST_DECODE_COPIES } else { 1 };
        ROTATED_BYTES.div_ceil(self.bytes() + query_bytes).max(least)
    }

    /// Refuses a workload whose [random case](Self::random_case) and results the host has no memory for.
    pub fn require_memory(&self) -> Result<()> {
        memory::require(if let Job::Attend(step) = &self.job {
            step.host_bytes()
        } else {
            2 * self.bytes() + 3 * self.score_bytes()
        })
    }

    /// What an indexer writes.
    fn score_bytes(&self) -> usize {
        if let Job::Index { requests, queries, keys } = self.job { 4 * requests * queries * keys } else { 0 }
    }
}
