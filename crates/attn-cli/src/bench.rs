//! `attn bench`.

use crate::Outcome;
use crate::destination::Destination;
use crate::device::{Device, TunedChoice};
use crate::draws::Draws;
use crate::loaded::{Checked, Loaded};
use anyhow::{Context, Result, ensure};
use attn_cases::Workload;
use attn_cases::method::{Pace, repeat};
use serde::Serialize;
use std::io::{IsTerminal, Write, stderr, stdin, stdout};
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    /// Names such as P1, D2 or W1, or requests x queries x keys, such as 8x512x4000 [default: all that suit the device].
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<String>,
    #[command(flatten)]
    draws: Draws,
    /// Also write the results, as a list of {"workload", "us", "error"}.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Bursts to take the median of.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    choice: TunedChoice,
    /// Print `ready` and wait for a line before each burst, so that a script can alternate it with peers.
    #[arg(long)]
    paced: bool,
}

#[derive(Serialize)]
struct Measurement<'a> {
    workload: &'a str,
    us: f64,
    error: f64,
}

pub fn main(args: &Args) -> Result<Outcome> {
    let names = args.draws.after(&args.workloads);
    let mut workloads = Workload::named(&names)?;
    let json = args
        .json
        .as_ref()
        .map(|json| Destination::new("--json", json, args.choice.tuning.as_deref()))
        .transpose()?;
    let device = args.choice.open()?;
    ensure!(!matches!(device, Device::Reference), "the reference is not timed: try --device cpu");
    if names.is_empty() {
        workloads = if matches!(device, Device::Cpu(_)) { Workload::for_cpu() } else { Workload::all() };
    }
    writeln!(stdout(), "device: {device}")?;
    writeln!(
        stdout(),
        "{:7} {:16} {:>9} {:>8} {:>6} {:>8}",
        "",
        "workload",
        "µs",
        "TFLOP/s",
        "GB/s",
        "error"
    )?;

    let (mut outcome, mut measurements) = (Outcome::Success, Vec::new());
    for (done, workload) in workloads.iter().enumerate() {
        let label = format!("{:7} {:16}", format!("[{}/{}]", done + 1, workloads.len()), workload.name);
        if stderr().is_terminal() {
            eprint!("{label} ...\r");
        }
        let (us, checked) = measure(&device, workload, args).with_context(|| workload.name.clone())?;
        let (tflops, gbs) = (workload.flops() as f64 / us / 1e6, workload.bytes() as f64 / us / 1e3);
        let (error, verdict) = (checked.error, if checked.is_right { "" } else { " WRONG" });
        writeln!(stdout(), "{label:24} {us:9.1} {tflops:8.2} {gbs:6.0} {error:8.1e}{verdict}")?;
        outcome = if checked.is_right { outcome } else { Outcome::WrongResult };
        measurements.push(Measurement { workload: &workload.name, us, error });
        if let Some(json) = &json {
            json.write(&serde_json::to_vec_pretty(&measurements)?)?;
        }
    }
    Ok(outcome)
}

fn measure(device: &Device, workload: &Workload, args: &Args) -> Result<(f64, Checked)> {
    workload.require_memory()?;
    let (rounds, before) = (args.rounds.into(), || await_turn(args.paced));
    match device {
        Device::Client(gpu) => Loaded::new(gpu, gpu.executor(), workload)?.check_and_time(rounds, before),
        Device::Stream(gpu, stream) => Loaded::new(gpu, stream, workload)?.check_and_time(rounds, before),
        Device::Cpu(cpu) => {
            let case = workload.random_case();
            let mut outputs = case.run_on_cpu(cpu)?;
            let checked = Checked::new(workload, &case, &case.sample()?, outputs[0].clone())?;
            let mut call = || {
                let start = Instant::now();
                case.write_on_cpu(cpu, &mut outputs)?;
                Ok(start.elapsed().as_secs_f64())
            };
            let seconds = repeat(rounds, || {
                before()?;
                Pace::CPU.burst(|count| (0..count).map(|_| call()).collect::<Result<_>>())
            })?;
            Ok((1e6 * seconds, checked))
        }
        Device::Reference => unreachable!("refused above"),
    }
}

fn await_turn(paced: bool) -> Result<()> {
    if paced {
        writeln!(stdout(), "ready")?;
        stdin().read_line(&mut String::new())?;
    }
    Ok(())
}
