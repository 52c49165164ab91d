//! A model's shapes of attention, and the workloads that stand for them.

mod config_json;
mod settings;

use crate::{Group, Job, Step, Workload};
use attn_spec::{Config, DType, Result};
use std::fmt;

/// The keys that each request has, unless the model's context is shorter.
const CONTEXT: usize = 4096;
const DECODES: [usize; 5] = [1, 4, 16, 64, 128];
const CHUNKS: [usize; 3] = [256, 1024, 4096];

/// What attention depends on in a model.
#[derive(Debug)]
pub struct Model {
    /// The type of the queries.
    pub dtype: DType,
    /// The most keys of a request, if that is known.
    pub positions: Option<usize>,
    /// One of each shape.
    pub layers: Vec<Layer>,
}

/// The shape of a layer's attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements in a query or key.
    pub head_size: usize,
    /// Elements in a value.
    pub value_size: usize,
    /// The keys that a query sees, its own included.
    pub window: Option<usize>,
    /// For MLA, the sizes of a cached token's latent and rope part. The sizes above are then those of prefill.
    pub latent: Option<(usize, usize)>,
}

impl Layer {
    /// The configs of (decode, prefill). MLA decodes from its latent cache and prefills from expanded heads.
    fn configs(&self, dtype: DType) -> (Config, Config) {
        let prefill =
            Config::new(dtype, self.heads, self.kv_heads, self.head_size).with_value_size(self.value_size);
        let of_latent = |(latent, rope): (usize, usize)| {
            Config::new(dtype, self.heads, 1, latent.saturating_add(rope)).with_values_in_keys(latent)
        };
        (self.latent.map_or_else(|| prefill.clone(), of_latent), prefill)
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { heads, kv_heads, head_size, value_size, .. } = self;
        write!(f, "heads {heads}, KV heads {kv_heads}, head size {head_size}, value size {value_size}")?;
        if let Some((latent, rope)) = self.latent {
            write!(f, ", latent {latent}, rope size {rope}")?;
        }
        self.window.map_or(Ok(()), |keys| write!(f, ", window {keys}"))
    }
}

impl Model {
    /// What tells the workloads of layer `index` from the others'.
    fn suffix(&self, index: usize) -> String {
        let is_windowed = |layer: &Layer| layer.window.is_some();
        let windowed = is_windowed(&self.layers[index]);
        let kind = if windowed && !self.layers.iter().all(is_windowed) { "-windowed" } else { "" };
        match self.layers[..index].iter().filter(|layer| is_windowed(layer) == windowed).count() {
            0 => kind.into(),
            earlier => format!("{kind}-shape{}", earlier + 1),
        }
    }

    /// Decodes and prefill chunks of several sizes, for each shape.
    pub fn workloads(&self, page_size: usize, cache_type: Option<DType>) -> Result<Vec<Workload>> {
        let context = self.positions.unwrap_or(CONTEXT).clamp(1, CONTEXT);
        let mut workloads = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            let (decode, prefill) = layer.configs(self.dtype);
            let decodes =
                DECODES.map(|requests| (format!("decode-{requests}"), &decode, vec![(1, context); requests]));
            let chunks = CHUNKS
                .map(|len| len.min(context))
                .map(|len| (format!("prefill-{len}"), &prefill, vec![(len, context)]));
            for (name, config, lens) in decodes.into_iter().chain(chunks) {
                let mut config = config.clone().with_causal(true).with_page_size(page_size);
                config.cache_type = cache_type.unwrap_or(config.cache_type);
                config.window_left = layer.window.map(|keys| keys.saturating_sub(1));
                config.check()?;
                workloads.push(Workload {
                    name: name + &self.suffix(index),
                    group: Group::Custom,
                    job: Job::Attend(Step::paged(config, lens)),
                });
            }
        }
        workloads.dedup_by(|a, b| a.name == b.name);
        Ok(workloads)
    }
}
