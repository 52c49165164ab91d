//! Choosing a device, and `attn devices`.

use crate::Outcome;
use anyhow::{Context, Result, bail};
use attn_launch::Target;
use clap::ValueEnum;
use std::io::{Write, stdout};
use std::path::PathBuf;

pub type Gpu = attn_launch::Gpu<cubecl::client::Client>;
type Open = fn(usize) -> attn_launch::Result<Gpu>;

const RUNTIMES: [(&str, Open); 2] = [("cuda", Gpu::cuda), ("hip", Gpu::hip)];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// A GPU if there is one, else the CPU.
    Auto,
    /// The first NVIDIA GPU.
    Cuda,
    /// The first AMD GPU.
    Hip,
    /// The slow f64 reference, on the CPU.
    Ref,
}

#[derive(clap::Args)]
pub struct Choice {
    /// Where to run.
    #[arg(long, value_enum, default_value_t = Kind::Auto)]
    device: Kind,
    /// Force hopper, sm80, gfx950 or portable instead of the GPU's fastest target.
    #[arg(long)]
    target: Option<Target>,
}

#[derive(clap::Args)]
pub struct TunedChoice {
    #[command(flatten)]
    choice: Choice,
    /// Use a table that `attn tune` wrote.
    #[arg(long, value_name = "FILE")]
    tuning: Option<PathBuf>,
}

impl TunedChoice {
    pub fn open(&self) -> Result<Option<Gpu>> {
        let mut gpu = self.choice.open()?;
        if let Some(path) = &self.tuning {
            let gpu = gpu.as_mut().context("--tuning needs a GPU; `attn devices` lists what was found")?;
            let mut load = || anyhow::Ok(gpu.load_tuning(&std::fs::read(path)?)?);
            let warnings = load().with_context(|| path.display().to_string())?;
            warnings.iter().for_each(|warning| eprintln!("attn: warning: {warning}"));
        }
        Ok(gpu)
    }
}

impl Choice {
    /// The GPU, or `None` for the reference.
    pub fn open(&self) -> Result<Option<Gpu>> {
        let gpu = match self.device {
            Kind::Auto => RUNTIMES.iter().find_map(|(_, open)| open(0).ok()),
            Kind::Cuda => Some(Gpu::cuda(0)?),
            Kind::Hip => Some(Gpu::hip(0)?),
            Kind::Ref => None,
        };
        match (gpu, self.target) {
            (Some(gpu), Some(target)) => Ok(Some(gpu.with_target(target)?)),
            (None, Some(target)) => {
                bail!("--target {target} needs a GPU; `attn devices` lists what was found")
            }
            (gpu, None) => Ok(gpu),
        }
    }
}

pub fn describe(gpu: Option<&Gpu>) -> String {
    let Some(gpu) = gpu else { return "the f64 reference on the CPU".into() };
    format!("{}, target {}", gpu.device(), gpu.target())
}

pub fn list() -> Result<Outcome> {
    for (runtime, open) in RUNTIMES {
        for index in 0.. {
            match open(index) {
                Ok(gpu) => writeln!(stdout(), "{runtime} {index}: {}", describe(Some(&gpu)))?,
                Err(cause) => {
                    if index == 0 {
                        writeln!(stdout(), "{runtime}: {cause}")?;
                    }
                    break;
                }
            }
        }
    }
    writeln!(stdout(), "ref: {}", describe(None))?;
    Ok(Outcome::Success)
}
