//! `attn run`.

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
    if let Some(out) = &args.out {
        ensure!(args.cases.len() == 1, "--out takes one case, not {}", args.cases.len());
        let same_file =
            out.canonicalize().is_ok_and(|out| args.cases[0].canonicalize().is_ok_and(|case| case == out));
        ensure!(!same_file, "--out {} would overwrite the case's inputs", out.display());
    }
    let device = args.choice.open()?;
    let mut announced = false;
    let mut worst = Outcome::Success;
    for path in &args.cases {
        let outcome = read(path).and_then(|file| {
            if !std::mem::replace(&mut announced, true) {
                writeln!(stdout(), "device: {device}")?;
            }
            run(path, &file, &device, args.out.as_deref())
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

fn run(path: &Path, file: &CaseFile, device: &Device, out: Option<&Path>) -> Result<Outcome> {
    let results = match device {
        Device::Client(gpu) => run_on_gpu(&file.case, gpu)?,
        Device::Stream(gpu, _) => run_on_gpu(&file.case, gpu)?,
        Device::Cpu(cpu) => file.case.run_on_cpu(cpu)?,
        Device::Reference => file.case.reference()?,
    };
    if let Some(out) = out {
        write_whole(out, &file.serialize(&results)?)?;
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

/// Replaces a file only once all of its new contents are written. Pipes and devices are written directly.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        if fs::symlink_metadata(path).is_ok_and(|existing| !existing.is_file()) {
            return fs::write(path, bytes);
        }
        let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
        fs::write(&partial, bytes)
            .and_then(|()| fs::rename(&partial, path))
            .inspect_err(|_| drop(fs::remove_file(&partial)))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
