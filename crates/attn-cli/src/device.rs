//! Choosing a device, and `attn devices`.

use crate::Outcome;
use anyhow::{Context, Result, bail, ensure};
use attn_cpu::Cpu;
use attn_launch::{Driver, Executor, Gpu, OwnStream, Target};
use clap::ValueEnum;
use cubecl::client::Client;
use std::fmt;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

type Open = fn(usize) -> Result<Device>;

const RUNTIMES: [(&str, Open); 3] = [("cuda", cuda_stream), ("hip", hip), ("wgpu", wgpu)];

pub enum Device {
    Client(Box<Gpu<Client>>),
    Stream(Box<Gpu<Driver>>, OwnStream),
    Cpu(Cpu),
    Reference,
}

fn describe<E: Executor>(gpu: &Gpu<E>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    write!(f, "{}, target {}", gpu.device(), gpu.target())
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client(gpu) => describe(gpu, f),
            Self::Stream(gpu, _) => describe(gpu, f),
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
    /// The first Vulkan, Metal or DirectX device.
    Wgpu,
    /// The same with kernels in WGSL, as in a browser, even in a build that has SPIR-V.
    Wgsl,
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
    /// Force hopper, sm80, gfx950, gfx942, rdna, coopmat or portable on a GPU; or amx, avx512bf16, avx512, avx2, neonbf16, neon or scalar on the CPU.
    #[arg(long)]
    target: Option<String>,
    /// On NVIDIA, launch through a CubeCL client, as Burn does, rather than on a CUDA stream.
    #[arg(long)]
    client: bool,
}

impl Choice {
    pub fn open(&self) -> Result<Device> {
        let cuda = if self.client { cuda_client } else { cuda_stream };
        let device = match self.device {
            Kind::Auto => first_usable(cuda),
            Kind::Cuda => cuda(0)?,
            Kind::Hip => hip(0)?,
            Kind::Wgpu => wgpu(0)?,
            Kind::Wgsl => Device::Client(Gpu::wgsl(0)?.into()),
            Kind::Cpu => Device::Cpu(Cpu::new()),
            Kind::Ref => Device::Reference,
        };
        let is_gpu = matches!(device, Device::Client(_) | Device::Stream(..));
        ensure!(is_gpu || !self.client, "--client needs a GPU; `attn devices` lists what was found");
        let Some(target) = &self.target else { return Ok(device) };
        Ok(match device {
            Device::Client(gpu) => Device::Client(gpu.with_target(target.parse()?)?.into()),
            Device::Stream(gpu, stream) => Device::Stream(gpu.with_target(target.parse()?)?.into(), stream),
            Device::Cpu(cpu) if target.parse::<Target>().is_err() => {
                Device::Cpu(cpu.with_isa(target.parse()?)?)
            }
            _ => bail!("--target {target} needs another device; `attn devices` lists what was found"),
        })
    }
}

/// Says why it passes over a vendor whose library or device file is there.
fn first_usable(cuda: Open) -> Device {
    let attempt = |vendor: &str, open: Open, is_installed: fn() -> bool, device_file: &str| {
        let warn = |cause: &anyhow::Error| {
            if is_installed() || Path::new(device_file).exists() {
                eprintln!("attn: warning: not using an {vendor} GPU: {cause:#}");
            }
        };
        open(0).inspect_err(warn).ok()
    };
    attempt("NVIDIA", cuda, OwnStream::has_cuda, "/dev/nvidiactl")
        .or_else(|| attempt("AMD", hip, OwnStream::has_hip, "/dev/kfd"))
        .unwrap_or_else(|| Device::Cpu(Cpu::new()))
}

fn on_stream((driver, stream): (Driver, OwnStream)) -> Result<Device> {
    Ok(Device::Stream(Gpu::new(driver)?.into(), stream))
}

fn cuda_stream(index: usize) -> Result<Device> {
    on_stream(OwnStream::cuda(index)?)
}

fn cuda_client(index: usize) -> Result<Device> {
    Ok(Device::Client(Gpu::cuda(index)?.into()))
}

fn hip(index: usize) -> Result<Device> {
    on_stream(OwnStream::hip(index)?)
}

fn wgpu(index: usize) -> Result<Device> {
    Ok(Device::Client(Gpu::wgpu(index)?.into()))
}

#[derive(clap::Args)]
pub struct TunedChoice {
    #[command(flatten)]
    choice: Choice,
    /// Use a table that `attn tune` wrote.
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
}

impl TunedChoice {
    pub fn open(&self) -> Result<Device> {
        let mut device = self.choice.open()?;
        if let Some(path) = &self.tuning {
            let table = || std::fs::read(path).map_err(anyhow::Error::from);
            let loaded = match &mut device {
                Device::Client(gpu) => table().and_then(|table| Ok(gpu.load_tuning(&table)?)),
                Device::Stream(gpu, _) => table().and_then(|table| Ok(gpu.load_tuning(&table)?)),
                _ => bail!("--tuning needs a GPU; `attn devices` lists what was found"),
            };
            let warnings = loaded.with_context(|| path.display().to_string())?;
            warnings.iter().for_each(|warning| eprintln!("attn: warning: {warning}"));
        }
        Ok(device)
    }
}

pub fn list() -> Result<Outcome> {
    for (runtime, open) in RUNTIMES {
        for index in 0.. {
            match open(index) {
                Ok(device) => writeln!(stdout(), "{runtime} {index}: {device}")?,
                Err(cause) => {
                    if index == 0 {
                        writeln!(stdout(), "{runtime}: {cause:#}")?;
                    }
                    break;
                }
            }
        }
    }
    writeln!(stdout(), "cpu: {}\nref: {}", Device::Cpu(Cpu::new()), Device::Reference)?;
    Ok(Outcome::Success)
}
