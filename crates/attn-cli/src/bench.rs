//! `attn bench`.

use crate::device::{Choice, Gpu, describe};
use crate::timing::{Timer, median};
use crate::{Outcome, run::write_whole};
use anyhow::{Context, Result, ensure};
use attn_cases::{Case, Job, Operation, Workload};
use attn_launch::{Attention, strategy::Tiles};
use cubecl::server::Handle;
use serde::Serialize;
use std::io::{IsTerminal, Write, stderr, stdin, stdout};
use std::path::PathBuf;

/// Inputs are rotated until they total this much, so that no launch finds its own in the L2 cache.
const ROTATED_BYTES: usize = 512 << 20;
const LEAST_LAUNCHES: usize = 4;
/// The relative error of bf16 attention is about 2e-3.
const TOLERANCE: f64 = 5e-3;

#[derive(clap::Args)]
pub struct Args {
    /// Names such as P1, D2 or W1 [default: all].
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<String>,
    /// Also write the results, as a list of {"workload", "us", "error"}.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Bursts to take the median of.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    choice: Choice,
    /// Also time other tile shapes, and show each under the chosen one.
    #[arg(long)]
    sweep: bool,
    /// Print `ready` and wait for a line before each burst, so that a script can alternate it with peers.
    #[arg(long)]
    paced: bool,
}

#[derive(Serialize)]
struct Measurement {
    workload: &'static str,
    us: f64,
    error: f64,
}

#[derive(Clone, Copy)]
struct Timing {
    us: f64,
    error: f64,
}

fn select(names: &[String]) -> Result<Vec<Workload>> {
    let all = Workload::all();
    let mut selected = Vec::new();
    for name in names {
        let is_named = |workload: &&Workload| {
            [workload.name, workload.name.split('-').next().unwrap_or_default()]
                .iter()
                .any(|own| own.eq_ignore_ascii_case(name))
        };
        let known = || all.iter().map(|workload| workload.name).collect::<Vec<_>>().join(", ");
        ensure!(
            all.iter().any(|workload| is_named(&workload)),
            "no workload {name:?}: there are {}",
            known()
        );
        selected.extend(all.iter().filter(is_named).cloned());
    }
    Ok(if names.is_empty() { all } else { selected })
}

pub fn main(args: &Args) -> Result<Outcome> {
    let workloads = select(&args.workloads)?;
    if let Some(folder) = args.json.as_ref().and_then(|json| json.parent()) {
        ensure!(folder.as_os_str().is_empty() || folder.is_dir(), "--json: no folder {}", folder.display());
    }
    let gpu = args.choice.open()?.context("bench needs a GPU; `attn devices` says why none was found")?;
    writeln!(stdout(), "device: {}", describe(Some(&gpu)))?;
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
        let (timing, alternatives) = measure(&gpu, workload, args).context(workload.name)?;
        outcome = outcome.max(show(&label, workload, timing, "")?);
        for (tiles, timing) in alternatives {
            outcome = outcome.max(show("", workload, timing, &format!("  {tiles}"))?);
        }
        measurements.push(Measurement { workload: workload.name, us: timing.us, error: timing.error });
        if let Some(json) = &args.json {
            write_whole(json, &serde_json::to_vec_pretty(&measurements)?)?;
        }
    }
    Ok(outcome)
}

fn show(label: &str, workload: &Workload, Timing { us, error }: Timing, note: &str) -> Result<Outcome> {
    let right = if matches!(workload.job, Job::Write(..)) { error == 0.0 } else { error < TOLERANCE };
    let (tflops, gbs) = (workload.flops() as f64 / us / 1e6, workload.bytes() as f64 / us / 1e3);
    let verdict = if right { "" } else { " WRONG" };
    writeln!(stdout(), "{label:24} {us:9.1} {tflops:8.0} {gbs:6.0} {error:8.1e}{verdict}{note}")?;
    Ok(if right { Outcome::Success } else { Outcome::WrongResult })
}

/// The timing with the chosen tiles, and with each alternative if those are asked for.
fn measure(gpu: &Gpu, workload: &Workload, args: &Args) -> Result<(Timing, Vec<(Tiles, Timing)>)> {
    let case = workload.random_case();
    let query_bytes = match &case.operation {
        Operation::Attend { operands, .. } => case.bytes(&operands.q.buffer).len(),
        _ => 0,
    };
    let copies = ROTATED_BYTES.div_ceil(workload.bytes() + query_bytes);
    let sets = (0..copies).map(|_| case.upload(gpu)).collect::<Result<Vec<_>, _>>()?;
    let result =
        |launch: &dyn Fn(&[_]) -> attn_launch::Result<()>| check_and_time(gpu, &case, &sets, launch, args);

    let Operation::Attend { config, batch, operands } = &case.operation else {
        return Ok((result(&|set| case.operation.launch(gpu, set))?, Vec::new()));
    };
    let (attention, batch) = (|| Attention::new(gpu, config.clone()), batch.map(|id| &sets[0][*id]));
    let with_tiles = |tiles| {
        let attention = attention()?.with_tiles(tiles);
        let mut workspace = gpu.allocate(attention.workspace_bytes(&batch)?)?;
        let plan = attention.plan(&batch, &mut workspace)?;
        result(&|set| attention.run(&plan, &operands.map(|id| &set[*id])))
    };
    let chosen = with_tiles(None)?;
    let alternatives = if args.sweep { attention()?.alternative_tiles(&batch)? } else { Vec::new() };
    let timed = alternatives.into_iter().map(|tiles| Ok((tiles, with_tiles(Some(tiles))?)));
    Ok((chosen, timed.collect::<Result<_>>()?))
}

fn check_and_time(
    gpu: &Gpu,
    case: &Case,
    sets: &[Vec<Handle>],
    launch: &dyn Fn(&[Handle]) -> attn_launch::Result<()>,
    args: &Args,
) -> Result<Timing> {
    let output = |set: &[Handle]| gpu.download(&set[case.operation.outputs()[0].buffer]);
    launch(&sets[0])?;
    let checked = output(&sets[0])?;
    let error = case.sampled_error(&checked)?;

    let launches = LEAST_LAUNCHES.next_multiple_of(sets.len());
    let launch_all = || sets.iter().cycle().take(launches).try_for_each(|set| launch(set));
    let timer = Timer::new(gpu.executor(), &launch_all)?;
    let burst = |_| {
        if args.paced {
            writeln!(stdout(), "ready")?;
            stdin().read_line(&mut String::new())?;
        }
        timer.burst()
    };
    let seconds = median((0..args.rounds).map(burst).collect::<Result<_>>()?);
    ensure!(
        output(&sets[sets.len() - 1])? == checked,
        "the timed launches gave other bits than the checked one"
    );
    Ok(Timing { us: 1e6 * seconds / launches as f64, error })
}
