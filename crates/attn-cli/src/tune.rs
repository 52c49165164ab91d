//! `attn tune`.

use crate::Outcome;
use crate::destination::Destination;
use crate::device::{self, Device};
use crate::loaded::Loaded;
use crate::locked::Locked;
use crate::model::ModelArgs;
use crate::timing::Queue;
use anyhow::{Context, Result, ensure};
use attn_cases::method::median;
use attn_cases::{Job, Operation, Workload};
use attn_launch::strategy::Choice;
use attn_launch::strategy::tuning::{Entry, Shape, Table, Trial};
use attn_launch::{Executor, Gpu, Tensor};
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// One burst is noisy, so the fastest candidates meet the heuristics' choice again, in alternating rounds.
const FINALISTS: usize = 2;
/// How much faster than the heuristics' choice another must be to replace it.
const MARGIN: f64 = 1.01;

#[derive(clap::Args)]
pub struct Args {
    /// The table to write, or to go on with; in a folder, it is named after the GPU.
    #[arg(long, value_name = "PATH", default_value = ".")]
    table: PathBuf,
    /// Names such as P1, or for a model decode-16 or prefill [default: all].
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<String>,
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
        all.retain(|workload| matches!(&workload.job, Job::Attend { config, .. } if !config.batch_invariant));
        let selected = Workload::select(all, &self.workloads)?;
        for workload in &selected {
            workload.require_memory().with_context(|| workload.name.clone())?;
        }
        Ok(selected)
    }
}

/// A table that is saved whole after every measurement.
struct Search<'a, E: Executor> {
    gpu: &'a Gpu<E>,
    queue: &'a dyn Queue,
    table: Table,
    file: Locked,
    deadline: Option<Instant>,
    rounds: u16,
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
    let (table, file) = open(destination, gpu).with_context(|| path.display().to_string())?;
    let deadline = args.budget.and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    let mut search = Search { gpu, queue, table, file, deadline, rounds: args.rounds };
    search.save()?;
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
            entry.choice
        )?;
        gains.push(gain.ln());
    }
    let mean = (gains.iter().sum::<f64>() / gains.len() as f64).exp();
    writeln!(stdout(), "done: {mean:.3} times as fast as the heuristics, as a geometric mean")?;
    Ok(outcome)
}

/// The table in a file, or a new one, and the lock on it.
fn open(destination: Destination, gpu: &Gpu<impl Executor>) -> Result<(Table, Locked)> {
    let (file, bytes) = Locked::open(destination)?;
    let mut table =
        if bytes.is_empty() { Table::new(gpu.device().clone()) } else { Table::parse(&bytes, gpu.device())? };
    table.remove_stale().iter().for_each(|warning| eprintln!("attn: warning: {warning}"));
    Ok((table, file))
}

fn shape_of(workload: &Workload, gpu: &Gpu<impl Executor>) -> Result<Shape> {
    let outline = workload
        .case(|buffers, dtype, shape| Tensor::new(buffers.add(dtype, &[], Vec::new()).buffer, dtype, shape));
    let Operation::Attend { config, batch, .. } = &outline.operation else {
        anyhow::bail!("there is nothing to tune")
    };
    Ok(Shape::new(gpu.target_for(config), config, batch))
}

impl<E: Executor> Search<'_, E> {
    fn save(&mut self) -> Result<()> {
        self.file.save(&[serde_json::to_vec_pretty(&self.table)?, b"\n".into()].concat())
    }

    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// The choices that were right for a shape, from the fastest.
    fn ranking(&self, shape: Shape) -> Vec<Choice> {
        let trials = self.table.trials.iter().filter(|trial| trial.shape == shape);
        let mut timed: Vec<_> = trials.filter_map(|trial| Some((trial.us?, trial.choice))).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, choice)| choice).collect()
    }

    /// Checks and times those of `choices` that have not been, and says whether there was time for all.
    fn try_all(
        &mut self,
        loaded: &Loaded<E>,
        shape: Shape,
        choices: impl IntoIterator<Item = Choice>,
        outcome: &mut Outcome,
    ) -> Result<bool> {
        for choice in choices {
            if self.table.trials.iter().any(|trial| (trial.shape, trial.choice) == (shape, choice)) {
                continue;
            } else if self.is_late() {
                return Ok(false);
            }
            let checked = loaded.check(Some(choice)).with_context(|| choice.to_string())?;
            let us =
                checked.is_right.then(|| loaded.time(Some(choice), &checked, 1, || Ok(()))).transpose()?;
            self.table.trials.push(Trial { shape, choice, us });
            self.save()?;
            match us {
                Some(us) => writeln!(stdout(), "       {us:9.1} µs  {choice}")?,
                None => {
                    writeln!(stdout(), "  WRONG, error {:.1e}  {choice}", checked.error)?;
                    *outcome = Outcome::WrongResult;
                }
            }
        }
        Ok(!self.is_late())
    }

    /// The workload's entry, once all tiles and then all splits of the best have been tried.
    fn entry(&mut self, workload: &Workload, outcome: &mut Outcome) -> Result<Option<Entry>> {
        let shape = shape_of(workload, self.gpu)?;
        let known = self.table.entries.iter().find(|entry| entry.shape == shape);
        if known.is_some() || self.is_late() {
            return Ok(known.cloned());
        }
        let (loaded, candidates) =
            (Loaded::new(self.gpu, self.queue, workload)?, shape.candidates(self.gpu.device()));
        if !self.try_all(&loaded, shape, candidates.iter().copied(), outcome)? {
            return Ok(None);
        }
        let ranking = self.ranking(shape);
        ensure!(ranking.contains(&candidates[0]), "the heuristics' own choice gives a wrong result");
        let best_tiles = ranking.into_iter().find(|choice| choice.waves.is_none());
        if !self.try_all(&loaded, shape, best_tiles.into_iter().flat_map(Choice::with_all_waves), outcome)? {
            return Ok(None);
        }

        let challengers =
            self.ranking(shape).into_iter().filter(|choice| *choice != candidates[0]).take(FINALISTS);
        let entry = run_final(
            &loaded,
            shape,
            &Vec::from_iter([candidates[0]].into_iter().chain(challengers)),
            self.rounds,
        )?;
        self.table.trials.retain(|trial| trial.shape != shape);
        self.table.entries.push(entry.clone());
        self.save().map(|()| Some(entry))
    }
}

/// The first finalist is the heuristics' choice.
fn run_final(
    loaded: &Loaded<impl Executor>,
    shape: Shape,
    finalists: &[Choice],
    rounds: u16,
) -> Result<Entry> {
    let checks = finalists.iter().map(|choice| loaded.check(Some(*choice))).collect::<Result<Vec<_>>>()?;
    ensure!(checks.iter().all(|checked| checked.is_right), "a finalist gave a wrong result");
    let mut times = vec![Vec::new(); finalists.len()];
    for i in (0..rounds).flat_map(|_| 0..finalists.len()) {
        times[i].push(loaded.time(Some(finalists[i]), &checks[i], 1, || Ok(()))?);
    }
    let times: Vec<_> = times.into_iter().map(median).collect();
    let handicapped = |i: &usize| times[*i] * if *i == 0 { 1.0 } else { MARGIN };
    let best = (0..times.len()).min_by(|a, b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0);
    Ok(Entry { shape, choice: finalists[best], us: times[best], heuristic_us: times[0] })
}
