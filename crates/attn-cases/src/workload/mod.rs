//! The benchmark's workloads, and the work and memory that each stands for.

mod draw;
mod inputs;
mod list;
mod step;

use crate::memory;
use attn_spec::{CacheLayout, DType, Result};
use serde::Serialize;
pub use step::{Extra, Step};
use step::{LATENT, ROPE};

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
        if let Job::Attend(step) = &self.job { step.flops() } else { 0 }
    }

    /// The bytes of keys and values that attention reads, or all that a write reads and writes.
    pub fn bytes(&self) -> usize {
        match &self.job {
            Job::Attend(step) => step.bytes(),
            Job::Append { tokens, is_fused } => 4 * tokens * 128 * if *is_fused { 48 } else { 16 },
            Job::Write(format, _) => {
                WRITTEN_TOKENS * (2 * (LATENT + ROPE) + format.row_len(LATENT + ROPE) * format.bytes())
            }
        }
    }

    /// The copies of its inputs that launches must take turns on to find the L2 cache cold.
    pub fn input_copies(&self, on_hopper: bool) -> usize {
        let Job::Attend(step @ Step { config, lens, .. }) = &self.job else {
            return ROTATED_BYTES.div_ceil(self.bytes());
        };
        let query_bytes = step.queries() * config.heads * config.head_size * config.query_type.bytes();
        let is_decode = lens.iter().all(|len| len.0 <= MOST_DECODE_QUERIES);
        let least = if is_decode && on_hopper { LEAST_DECODE_COPIES } else { 1 };
        ROTATED_BYTES.div_ceil(self.bytes() + query_bytes).max(least)
    }

    /// Refuses a workload whose [random case](Self::random_case) and results the host has no memory for.
    pub fn require_memory(&self) -> Result<()> {
        memory::require(if let Job::Attend(step) = &self.job { step.host_bytes() } else { 2 * self.bytes() })
    }
}
