//! Choosing a device, and `attn devices`.

use crate::Outcome;
use anyhow::{Context, Result, bail};
use attn_cpu::Cpu;
use clap::ValueEnum;
use std::fmt;
use std::io::{Write, stdout};
use std::path::PathBuf;

pub type Gpu = attn_launch::Gpu<cubecl::client::Client>;
type Open = fn(usize) -> attn_launch::Result<Gpu>;

const RUNTIMES: [(&str, Open); 3] = [("cuda", Gpu::cuda), ("hip", Gpu::hip), ("wgpu", Gpu::wgpu)];

pub enum Device {
    Gpu(Box<Gpu>),
    Cpu(Cpu),
    Reference,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(gpu) => write!(f, "{}, target {}", gpu.device(), gpu.target()),
            Self::Cpu(cpu) => {
                write!(f, "the CPU ({} threads), target {}", rayon::current_num_threads(), cpu.isa())
            }
            Self::Reference => f.write_str("the f64 reference on the CPU"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// An NVIDIA or AMD GPU if there is one, else the CPU.
    Auto,
    /// The first NVIDIA GPU.
    Cuda,
    /// The first AMD GPU.
    Hip,
    /// The first Vulkan, Metal or DirectX device, on the portable target.
    Wgpu,
    /// The CPU, on as many threads as RAYON_NUM_THREADS says, or all.
    Cpu,
    /// The slow f64 reference.
    Ref,
}

#[derive(clap::Args)]
pub struct Choice {
    /// Where to run.
    #[arg(long, value_enum, default_value_t = Kind::Auto)]
    device: Kind,
    /// Force hopper, sm80, gfx950 or portable on a GPU; or avx512bf16, avx512, avx2, neon or scalar on the CPU.
    #[arg(long)]
    target: Option<String>,
}

impl Choice {
    pub fn open(&self) -> Result<Device> {
        let gpu = match self.device {
            Kind::Auto => Gpu::cuda(0).or_else(|_| Gpu::hip(0)).ok(),
            Kind::Cuda => Some(Gpu::cuda(0)?),
            Kind::Hip => Some(Gpu::hip(0)?),
            Kind::Wgpu => Some(Gpu::wgpu(0)?),
            Kind::Cpu | Kind::Ref => None,
        };
        Ok(match (gpu, &self.target) {
            (Some(gpu), Some(target)) => Device::Gpu(gpu.with_target(target.parse()?)?.into()),
            (Some(gpu), None) => Device::Gpu(gpu.into()),
            (None, Some(target))
                if self.device == Kind::Ref || target.parse::<attn_launch::Target>().is_ok() =>
            {
                bail!("--target {target} needs another device; `attn devices` lists what was found")
            }
            (None, Some(isa)) => Device::Cpu(Cpu::new().with_isa(isa.parse()?)?),
            (None, None) if self.device == Kind::Ref => Device::Reference,
            (None, None) => Device::Cpu(Cpu::new()),
        })
    }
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
    pub fn open(&self) -> Result<Device> {
        let mut device = self.choice.open()?;
        if let Some(path) = &self.tuning {
            let Device::Gpu(gpu) = &mut device else {
                bail!("--tuning needs a GPU; `attn devices` lists what was found")
            };
            let mut load = || anyhow::Ok(gpu.load_tuning(&std::fs::read(path)?)?);
            let warnings = load().with_context(|| path.display().to_string())?;
            warnings.iter().for_each(|warning| eprintln!("attn: warning: {warning}"));
        }
        Ok(device)
    }
}

pub fn list() -> Result<Outcome> {
    for (runtime, open) in RUNTIMES {
        for index in 0.. {
            match open(index) {
                Ok(gpu) => writeln!(stdout(), "{runtime} {index}: {}", Device::Gpu(gpu.into()))?,
                Err(cause) => {
                    if index == 0 {
                        writeln!(stdout(), "{runtime}: {cause}")?;
                    }
                    break;
                }
            }
        }
    }
    writeln!(stdout(), "cpu: {}\nref: {}", Device::Cpu(Cpu::new()), Device::Reference)?;
    Ok(Outcome::Success)
}
