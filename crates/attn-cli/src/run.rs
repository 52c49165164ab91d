//! `attn run`.

use crate::destination::Destination;
use crate::device::{Device, TunedChoice};
use crate::{Outcome, complain};
use anyhow::{Context, Result, ensure};
use attn_cases::{Case, CaseFile};
use attn_launch::{Executor, Gpu};
use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    /// Safetensors files, each of one operation.
    #[arg(required = true, value_name = "CASE")]
    cases: Vec<PathBuf>,
    #[command(flatten)]
    choice: TunedChoice,
    /// Write the outputs of the one case to this safetensors file.
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn main(args: &Args) -> Result<Outcome> {
    ensure!(args.out.is_none() || args.cases.len() == 1, "--out takes one case, not {}", args.cases.len());
    let inputs = args.cases.iter().map(PathBuf::as_path).chain(args.choice.tuning.as_deref());
    let out = args.out.as_ref().map(|out| Destination::new("--out", out, inputs)).transpose()?;
    let device = args.choice.open()?;
    let mut announced = false;
    let mut worst = Outcome::Success;
    for path in &args.cases {
        let outcome = read(path).and_then(|file| {
            if !std::mem::replace(&mut announced, true) {
                writeln!(stdout(), "device: {device}")?;
            }
            run(path, &file, &device, out.as_ref())
        });
        worst = worst.max(
            outcome.with_context(|| path.display().to_string()).unwrap_or_else(|error| complain(&error)),
        );
    }
    Ok(worst)
}

fn read(path: &Path) -> Result<CaseFile> {
    Ok(CaseFile::parse(&fs::read(path)?)?)
}

fn run_on_gpu<E: Executor>(case: &Case, gpu: &Gpu<E>) -> Result<Vec<Vec<u8>>> {
    let (results, status) = (case.run(gpu), gpu.take_status());
    let (results, status) = (results?, status?);
    ensure!(status.is_ok(), "the device reported {status}");
    Ok(results)
}

fn run(path: &Path, file: &CaseFile, device: &Device, out: Option<&Destination>) -> Result<Outcome> {
    let results = match device {
        // There is nothing to compute, however many requests or pages the other axes count.
        _ if file.outputs.iter().all(|output| output.shape.contains(&0)) => file.case.initial_outputs(),
        Device::Client(gpu) => run_on_gpu(&file.case, gpu)?,
        Device::Stream(gpu, _) => run_on_gpu(&file.case, gpu)?,
        Device::Cpu(cpu) => file.case.run_on_cpu(cpu)?,
        Device::Reference => file.case.reference()?,
    };
    if let Some(out) = out {
        out.write(&file.serialize(&results)?)?;
    }

    let comparisons = file.compare(&results);
    let passed = comparisons.iter().all(|(_, comparison)| comparison.passed());
    let details: Vec<_> =
        comparisons.iter().map(|(name, comparison)| format!("{name} {comparison}")).collect();
    let (verdict, details) = match passed {
        _ if details.is_empty() => ("ran", "no expected tensors".into()),
        true => ("ok", details.join("; ")),
        false => ("MISMATCH", details.join("; ")),
    };
    writeln!(stdout(), "{verdict} {}: {details}", path.display())?;
    Ok(if passed { Outcome::Success } else { Outcome::WrongResult })
}
