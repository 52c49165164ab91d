//! `attn tune`.

mod locked;
mod model;
mod progress;
mod search;

use crate::Outcome;
use crate::destination::Destination;
use crate::device::{self, Device};
use crate::draws::Draws;
use crate::timing::Queue;
use anyhow::{Context, Result, ensure};
use attn_cases::{Group, Job, Step, Workload};
use attn_launch::strategy::Choice;
use attn_launch::strategy::tuning::Entry;
use attn_launch::{Executor, Gpu};
use model::ModelArgs;
use progress::Progress;
use search::Search;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Args {
    /// The table to write, or to go on with; in a folder, it is named after the GPU.
    #[arg(long, value_name = "PATH", default_value = ".")]
    table: PathBuf,
    /// Names such as P1, or for a model decode-16 or prefill [default: all].
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<String>,
    #[command(flatten)]
    draws: Draws,
    /// Start nothing new after this many seconds. The same command goes on from there.
    #[arg(long, value_name = "SECONDS")]
    budget: Option<u64>,
    /// Rounds in which the finalists alternate.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    #[command(flatten)]
    choice: device::Choice,
    #[command(flatten)]
    model: ModelArgs,
}

impl Args {
    fn workloads(&self) -> Result<Vec<Workload>> {
        let mut all = self.model.workloads()?.unwrap_or_else(Workload::all);
        // An entry is for a shape, whatever masks and biases it is run with.
        all.retain(|workload| {
            !matches!(workload.group, Group::Edges | Group::Forms)
                && matches!(&workload.job, Job::Attend(step) if !step.config.batch_invariant && step.config.sparsity.is_none())
        });
        for workload in &all {
            if let Job::Attend(Step { config, .. }) = &workload.job {
                let (sizes, cause) =
                    ((config.head_size, config.value_size), "a table holds only multiples of 8");
                ensure!(
                    config.has_whole_eights(),
                    "heads of {}/{} cannot be tuned: {cause}",
                    sizes.0,
                    sizes.1
                );
            }
        }
        let drawn = Vec::from_iter(self.draws.workloads());
        let has_only_draws = self.workloads.is_empty() && !drawn.is_empty();
        let selected =
            if has_only_draws { drawn } else { [Workload::select(all, &self.workloads)?, drawn].concat() };
        for workload in &selected {
            workload.require_memory().with_context(|| workload.name.clone())?;
        }
        Ok(selected)
    }
}

pub fn main(args: &Args) -> Result<Outcome> {
    let (workloads, device) = (args.workloads()?, args.choice.open()?);
    match &device {
        Device::Client(gpu) => tune(&device, gpu, gpu.executor(), &workloads, args),
        Device::Stream(gpu, stream) => tune(&device, gpu, stream, &workloads, args),
        _ => anyhow::bail!("tune needs a GPU; `attn devices` says why none was found"),
    }
}

fn tune<E: Executor>(
    device: &Device,
    gpu: &Gpu<E>,
    queue: &dyn Queue,
    workloads: &[Workload],
    args: &Args,
) -> Result<Outcome> {
    let name = gpu.device().name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = if args.table.is_dir() { args.table.join(format!("{name}.json")) } else { args.table.clone() };
    let destination = Destination::new("--table", &path, args.model.model.as_deref())?;
    let progress = Progress::open(destination, gpu.device()).with_context(|| path.display().to_string())?;
    for Entry { shape, choice, .. } in progress.unusable() {
        let choice = Choice::from(*choice);
        eprintln!(
            "attn: warning: {shape} keep their entry until tuned again: the kernels do not accept {choice}"
        );
    }
    let deadline = args.budget.and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    let mut search = Search { gpu, queue, progress, deadline, rounds: args.rounds };
    writeln!(stdout(), "device: {device}\ntable: {}", path.display())?;

    let (mut gains, mut outcome) = (Vec::new(), Outcome::Success);
    for (done, workload) in workloads.iter().enumerate() {
        writeln!(stdout(), "[{}/{}] {}", done + 1, workloads.len(), workload.name)?;
        let Some(entry) = search.entry(workload, &mut outcome).with_context(|| workload.name.clone())? else {
            writeln!(stdout(), "out of time: the same command goes on from here")?;
            return Ok(outcome);
        };
        let gain = entry.heuristic_us / entry.us;
        writeln!(
            stdout(),
            "  best {:9.1} µs  {}: {gain:.2} times as fast as the heuristics",
            entry.us,
            Choice::from(entry.choice)
        )?;
        gains.push(gain.ln());
    }
    let mean = (gains.iter().sum::<f64>() / gains.len() as f64).exp();
    writeln!(stdout(), "done: {mean:.3} times as fast as the heuristics, as a geometric mean")?;
    Ok(outcome)
}
