//! The model that `attn tune` works for: from its `config.json`, or from flags.

use anyhow::{Context, Result, anyhow};
use attn_cases::{Layer, Model, Workload};
use attn_launch::DType;
use clap::builder::RangedU64ValueParser;
use std::io::{Write, stdout};
use std::path::PathBuf;

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..)
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "A model, instead of the standard workloads")]
#[command(group = clap::ArgGroup::new("shape").args(["model", "heads"]))]
pub struct ModelArgs {
    /// The model's config.json.
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["kv_heads", "head_size", "value_size", "window", "latent", "rope_size"])]
    pub model: Option<PathBuf>,
    /// Query heads, if the shape is given by flags.
    #[arg(long, value_name = "N", value_parser = count(), requires = "head_size")]
    heads: Option<usize>,
    /// Key and value heads [default: one for each head].
    #[arg(long, value_name = "N", value_parser = count(), requires = "heads", conflicts_with = "latent")]
    kv_heads: Option<usize>,
    /// Elements in a query or key; in MLA, as prefill has them, with the rope part.
    #[arg(long, value_name = "N", value_parser = count(), requires = "heads")]
    head_size: Option<usize>,
    /// Elements in a value [default: the head size, less MLA's rope part].
    #[arg(long, value_name = "N", value_parser = count(), requires = "heads")]
    value_size: Option<usize>,
    /// The keys that a query sees, its own included.
    #[arg(long, value_name = "N", value_parser = count(), requires = "heads")]
    window: Option<usize>,
    /// For MLA, elements in a token's latent.
    #[arg(long, value_name = "N", value_parser = count(), requires = "heads")]
    latent: Option<usize>,
    /// For MLA, elements in a token's rope part.
    #[arg(long, value_name = "N", default_value_t = 64, requires = "latent")]
    rope_size: usize,
    /// The model runs in f16 [default: as its file says, or bf16].
    #[arg(long, requires = "shape")]
    f16: bool,
    /// Tokens in a page of the model's cache.
    #[arg(long, value_name = "N", default_value_t = 16, requires = "shape")]
    page_size: usize,
    /// The model's cache is e4m3.
    #[arg(long, requires = "shape")]
    fp8: bool,
}

impl ModelArgs {
    fn read(&self) -> Result<Option<Model>> {
        if let Some(path) = &self.model {
            let named = || path.display().to_string();
            let model = Model::parse(&std::fs::read(path).with_context(named)?);
            let hint =
                |error| anyhow!("{error}; or give the shape by flags: --heads, --kv-heads, --head-size, ...");
            return model.map(Some).map_err(hint).with_context(named);
        }
        let Some((heads, head_size)) = self.heads.zip(self.head_size) else { return Ok(None) };
        let latent = self.latent.map(|latent| (latent, self.rope_size));
        let value_size =
            self.value_size.unwrap_or(head_size.saturating_sub(latent.map_or(0, |sizes| sizes.1)));
        let kv_heads = self.kv_heads.unwrap_or(heads);
        let layer = Layer { heads, kv_heads, head_size, value_size, window: self.window, latent };
        Ok(Some(Model { dtype: DType::BF16, positions: None, layers: vec![layer] }))
    }

    /// Prints the model's shapes and gives its workloads, if there is a model.
    pub fn workloads(&self) -> Result<Option<Vec<Workload>>> {
        let Some(mut model) = self.read()? else { return Ok(None) };
        model.dtype = if self.f16 { DType::F16 } else { model.dtype };
        for layer in &model.layers {
            writeln!(stdout(), "shape: {}, {layer}", model.dtype)?;
        }
        Ok(Some(model.workloads(self.page_size, self.fp8.then_some(DType::E4M3))?))
    }
}
