//! The workloads of a model, from its Hugging Face `config.json`.

use crate::{Job, Workload};
use attn_spec::{Config, DType, Error, Result};
use serde::Deserialize;
use serde_json::Value;

/// The keys that each request has, unless the model's context is shorter.
const CONTEXT: usize = 4096;
const DECODES: [usize; 5] = [1, 4, 16, 64, 128];
const CHUNKS: [usize; 3] = [256, 1024, 4096];

/// The fields that attention depends on.
#[derive(Debug, Deserialize)]
pub struct Model {
    #[serde(alias = "n_head")]
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(alias = "n_embd")]
    hidden_size: Option<usize>,
    #[serde(alias = "n_positions")]
    max_position_embeddings: Option<usize>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    kv_lora_rank: Option<usize>,
    qk_rope_head_dim: Option<usize>,
    qk_nope_head_dim: Option<usize>,
    v_head_dim: Option<usize>,
    #[serde(skip)]
    is_f16: bool,
}

impl Model {
    /// Reads a `config.json`; of a multimodal one, the `text_config`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged =
            |cause| Error::invalid("model", format_args!("an unusable file ({cause})"), "a config.json");
        let whole: Value = serde_json::from_slice(bytes).map_err(damaged)?;
        let text = whole.get("text_config").unwrap_or(&whole);
        let dtype = [text, &whole]
            .into_iter()
            .find_map(|level| level.get("dtype").or(level.get("torch_dtype"))?.as_str());
        Ok(Self { is_f16: dtype == Some("float16"), ..Self::deserialize(text).map_err(damaged)? })
    }

    /// The configs of (decode, prefill). MLA decodes from its latent cache and prefills from expanded heads.
    fn configs(&self) -> Result<(Config, Config)> {
        let (heads, dtype) = (self.num_attention_heads, if self.is_f16 { DType::F16 } else { DType::BF16 });
        let missing = |key| Error::invalid(key, "nothing", "a count");
        let Some(latent) = self.kv_lora_rank else {
            let shared_out = self.hidden_size.map(|hidden| hidden / heads.max(1));
            let size = self.head_dim.or(shared_out).ok_or_else(|| missing("head_dim or hidden_size"))?;
            let config = Config::new(dtype, heads, self.num_key_value_heads.unwrap_or(heads), size);
            return Ok((config.clone(), config));
        };
        let rope = self.qk_rope_head_dim.ok_or_else(|| missing("qk_rope_head_dim"))?;
        let nope = self.qk_nope_head_dim.ok_or_else(|| missing("qk_nope_head_dim"))?;
        let decode = Config::new(dtype, heads, 1, latent.saturating_add(rope)).with_values_in_keys(latent);
        Ok((
            decode,
            Config::new(dtype, heads, heads, nope.saturating_add(rope))
                .with_value_size(self.v_head_dim.unwrap_or(nope)),
        ))
    }

    /// Decodes and prefill chunks of several sizes, for layers with and without the model's window.
    pub fn workloads(&self, page_size: usize, cache_type: Option<DType>) -> Result<Vec<Workload>> {
        let (decode, prefill) = self.configs()?;
        let context = self.max_position_embeddings.unwrap_or(CONTEXT).clamp(1, CONTEXT);
        let window = self
            .sliding_window
            .filter(|keys| self.use_sliding_window != Some(false) && (1..context).contains(keys));
        let decodes =
            DECODES.map(|requests| (format!("decode-{requests}"), &decode, vec![(1, context); requests]));
        let chunks = CHUNKS
            .map(|len| len.min(context))
            .map(|len| (format!("prefill-{len}"), &prefill, vec![(len, context)]));

        let mut workloads = Vec::new();
        for window in [None].into_iter().chain(window.map(Some)) {
            for (name, config, lens) in decodes.iter().chain(&chunks) {
                let mut config = (*config).clone().with_causal(true).with_page_size(page_size);
                (config.cache_type, config.window_left) =
                    (cache_type.unwrap_or(config.cache_type), window.map(|keys| keys - 1));
                config.check()?;
                let name = if window.is_some() { format!("{name}-windowed") } else { name.clone() };
                workloads.push(Workload {
                    name,
                    job: Job::Attend { config, lens: lens.clone(), paged: true, bias: None, sinks: false },
                });
            }
        }
        workloads.dedup_by(|a, b| a.name == b.name);
        Ok(workloads)
    }
}
