//! Random steps of real models, on which nothing has been tuned.

use super::step::{heads, key_bytes, mla};
use super::{Group, Job, Step, Workload};
use attn_spec::{Config, DType};
use fastrand::Rng;

/// Each model's (heads, KV heads, head size), and the numbers of GPUs that it is commonly divided over. Those with no KV
/// heads have MLA.
const MODELS: [(usize, usize, usize, &[usize]); 14] = [
    (32, 8, 64, &[1]),         // Llama 3.2 1B
    (24, 8, 128, &[1]),        // Llama 3.2 3B
    (32, 8, 128, &[1, 2]),     // Llama 3.1 8B, Mistral, Qwen3 8B
    (64, 8, 128, &[2, 4, 8]),  // Llama 3.3 70B, Qwen3 32B
    (28, 4, 128, &[1, 2]),     // Qwen2.5 7B
    (40, 8, 128, &[1, 2, 8]),  // Qwen3 14B, Llama 4
    (32, 4, 128, &[1, 2]),     // Qwen3 30B-A3B
    (64, 4, 128, &[4, 8]),     // Qwen3 235B-A22B
    (96, 8, 128, &[4, 8]),     // GLM-4.5
    (16, 8, 256, &[1, 2]),     // Gemma 3 12B
    (32, 16, 128, &[1, 2]),    // Gemma 3 27B
    (64, 8, 64, &[1, 2, 4]),   // gpt-oss
    (128, 0, 192, &[1, 4, 8]), // DeepSeek V3
    (64, 0, 192, &[1, 4]),     // Kimi K2
];
/// A step has fewer requests where their cache would be larger.
const MOST_CACHE_BYTES: usize = 1 << 30;
const MOST_KEYS: usize = 65536;
const MOST_PROMPT_TOKENS: usize = 16384;
/// The standard deviation of the logarithms of one step's lengths.
const SPREAD: f64 = 0.6;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Decodes,
    Drafts,
    Prompts,
    Chunks,
    Mix,
}

/// A number whose logarithm is uniform.
fn between(rng: &mut Rng, least: usize, most: usize) -> usize {
    (least as f64 * ((most + 1) as f64 / least as f64).powf(rng.f64())) as usize
}

pub(super) fn standard_normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
}

/// Log-normal lengths.
fn lengths(rng: &mut Rng, count: usize, median: usize) -> Vec<usize> {
    let mut draw = || (median as f64 * (SPREAD * standard_normal(rng)).exp()) as usize;
    (0..count).map(|_| draw().clamp(16, MOST_KEYS)).collect()
}

/// MLA decodes from its latent cache, and prefills from expanded heads.
fn config(rng: &mut Rng, kind: Kind) -> Config {
    let (all_heads, kv_heads, size, gpus) = MODELS[rng.usize(..MODELS.len())];
    let gpus = gpus[rng.usize(..gpus.len())];
    let (own, cache_type) = (all_heads / gpus, if rng.u8(..4) == 0 { DType::E4M3 } else { DType::BF16 });
    match (kv_heads, kind) {
        (0, Kind::Decodes | Kind::Drafts) => mla(own).with_cache_type(cache_type),
        (0, _) => heads(own, own, size).with_value_size(128),
        _ => heads(own, kv_heads.div_ceil(gpus), size).with_cache_type(cache_type),
    }
}

fn step(rng: &mut Rng) -> Step {
    let kind = [Kind::Decodes, Kind::Drafts, Kind::Prompts, Kind::Chunks, Kind::Mix][rng.usize(..5)];
    let config = config(rng, kind);
    let (requests, median, chunk) = (between(rng, 1, 256), between(rng, 512, 32768), between(rng, 128, 2048));
    let (drafts, keys) = (rng.usize(2..=8), lengths(rng, requests, median).into_iter());
    let mut lens: Vec<_> = match kind {
        Kind::Decodes => keys.map(|keys| (1, keys)).collect(),
        Kind::Drafts => keys.map(|keys| (drafts, keys)).collect(),
        Kind::Prompts => keys.map(|keys| (keys / 4, keys / 4)).collect(),
        Kind::Chunks => keys.take(rng.usize(1..=4)).map(|keys| (chunk, chunk + keys)).collect(),
        Kind::Mix => {
            [(chunk, chunk + median)].into_iter().chain(keys.take(255).map(|keys| (1, keys))).collect()
        }
    };
    let (mut tokens, mut bytes) = (0, 0);
    let fits = |(queries, keys): &&(usize, usize)| {
        (tokens, bytes) = (tokens + queries, bytes + keys * key_bytes(&config));
        tokens <= MOST_PROMPT_TOKENS && bytes <= MOST_CACHE_BYTES
    };
    lens.truncate(lens.iter().take_while(fits).count().max(1));
    Step::paged(config, lens)
}

impl Workload {
    /// A seed's `index`th step.
    pub fn draw(seed: u32, index: u16) -> Self {
        let mut rng = Rng::with_seed(u64::from(seed) << 16 | u64::from(index));
        Self { name: format!("draw-{seed}-{index}"), group: Group::Draws, job: Job::Attend(step(&mut rng)) }
    }

    /// The draw of this name, if it is that of one.
    pub(super) fn drawn_as(name: &str) -> Option<Self> {
        let (seed, index) = name.strip_prefix("draw-")?.split_once('-')?;
        Some(Self::draw(seed.parse().ok()?, index.parse().ok()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_are_valid_steps_of_every_kind() {
        let mut kinds = std::collections::BTreeSet::new();
        for index in 0..500 {
            let Job::Attend(Step { config, lens, .. }) = Workload::draw(7, index).job else { panic!() };
            config.check().unwrap();
            assert!((1..=256).contains(&lens.len()) && lens.iter().all(|(q, kv)| (1..=*kv).contains(q)));
            kinds.insert((config.values_in_keys, config.cache_type.is_fp8(), lens[0].0 > 8));
        }
        assert_eq!(kinds.len(), 6, "MLA has no long queries, and all else occurs: {kinds:?}");
    }
}
