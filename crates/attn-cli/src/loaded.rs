//! A workload on the GPU, ready to be checked and timed.

use crate::timing::Queue;
use anyhow::{Result, ensure};
use attn_cases::method::{FP8_TOLERANCE, LEAST_LAUNCHES, TOLERANCE, repeat};
use attn_cases::{Case, Job, Operation, Sample, Workload};
use attn_launch::strategy::Choice;
use attn_launch::{Attention, Executor, Gpu, Target};
use std::time::{Duration, Instant};

/// Launches that together take this long gain nothing from a cache, and lose nothing to starting a graph.
const LONG_ENOUGH: Duration = Duration::from_millis(50);

type Launch<'a, B> = &'a dyn Fn(&[&B]) -> attn_launch::Result<()>;

pub struct Loaded<'g, E: Executor> {
    gpu: &'g Gpu<E>,
    queue: &'g dyn Queue,
    workload: &'g Workload,
    case: Case,
    sample: Sample,
    /// Copies of the case's buffers.
    sets: Vec<Vec<E::Buffer>>,
    launches: usize,
}

/// A result's error, and its bytes.
pub struct Checked {
    pub error: f64,
    pub is_right: bool,
    output: Vec<u8>,
}

impl Checked {
    pub fn new(workload: &Workload, case: &Case, sample: &Sample, output: Vec<u8>) -> Result<Self> {
        let error = case.sampled_error(sample, &output)?;
        let is_right = match &workload.job {
            Job::Write(..) | Job::Append { .. } | Job::TopK { .. } => error == 0.0,
            Job::Attend(step) if step.config.fp8_products => error < FP8_TOLERANCE,
            Job::Attend(_) | Job::Index { .. } => error < TOLERANCE,
        };
        Ok(Self { error, is_right, output })
    }
}

impl<'g, E: Executor> Loaded<'g, E> {
    pub fn new(gpu: &'g Gpu<E>, queue: &'g dyn Queue, workload: &'g Workload) -> Result<Self> {
        let case = workload.random_case();
        let mut loaded = Self {
            gpu,
            queue,
            workload,
            sets: vec![case.upload(gpu)?],
            sample: case.sample()?,
            case,
            launches: 1,
        };
        let enough = loaded.with_launch(None, |launch| {
            let once = || {
                let start = Instant::now();
                launch(&loaded.set(0))?;
                queue.wait()?;
                anyhow::Ok(start.elapsed())
            };
            // The first launch also compiles.
            Ok(LONG_ENOUGH.div_duration_f64(once()?.min(once()?).min(once()?)).ceil() as usize)
        })?;
        for _ in 1..workload.input_copies(gpu.target() == Target::Hopper).min(enough) {
            loaded.sets.push(loaded.case.upload(gpu)?);
        }
        loaded.launches = LEAST_LAUNCHES.min(enough).next_multiple_of(loaded.sets.len());
        Ok(loaded)
    }

    /// Plans, and lends `body` the launch of one set of buffers.
    fn with_launch<T>(
        &self,
        choice: Option<Choice>,
        body: impl FnOnce(Launch<E::Buffer>) -> Result<T>,
    ) -> Result<T> {
        let Operation::Attend { config, batch, operands } = &self.case.operation else {
            return body(&|set| self.case.operation.launch(self.gpu, set));
        };
        let attention = Attention::new(self.gpu, config.clone())?.with_choice(choice);
        let batch = batch.map(|id| &self.sets[0][*id]);
        let mut workspace = self.gpu.allocate(attention.workspace_bytes(&batch)?)?;
        let plan = attention.plan(&batch, &mut workspace)?;
        body(&|set| attention.run(&plan, &operands.map(|id| set[*id])))
    }

    /// The buffers of the `n`th launch.
    fn set(&self, n: usize) -> Vec<&E::Buffer> {
        self.sets[n % self.sets.len()].iter().collect()
    }

    fn output(&self, set: &[&E::Buffer]) -> attn_launch::Result<Vec<u8>> {
        self.gpu.download(set[self.case.operation.outputs()[0].buffer])
    }

    /// Runs on a fresh output, so that nothing is left of another choice's.
    pub fn check(&self, choice: Option<Choice>) -> Result<Checked> {
        let (mut set, id) = (self.set(0), self.case.operation.outputs()[0].buffer);
        let fresh = self.gpu.upload(self.case.bytes(&id))?;
        set[id] = &fresh;
        self.with_launch(choice, |launch| Ok(launch(&set)?))?;
        Checked::new(self.workload, &self.case, &self.sample, self.output(&set)?)
    }

    /// The µs of a launch: the median of `rounds` bursts, each of which `before` precedes.
    pub fn time(
        &self,
        choice: Option<Choice>,
        checked: &Checked,
        rounds: usize,
        before: impl Fn() -> Result<()>,
    ) -> Result<f64> {
        let seconds = self.with_launch(choice, |launch| {
            let launch_all = || (0..self.launches).try_for_each(|n| launch(&self.set(n)));
            let timer = self.queue.capture(&launch_all)?;
            repeat(rounds, || before().and_then(|()| timer.burst()))
        })?;
        let same = self.output(&self.set(self.launches - 1))? == checked.output;
        ensure!(same, "the timed launches gave other bits than the checked one");
        Ok(1e6 * seconds / self.launches as f64)
    }

    pub fn check_and_time(&self, rounds: usize, before: impl Fn() -> Result<()>) -> Result<(f64, Checked)> {
        let checked = self.check(None)?;
        Ok((self.time(None, &checked, rounds, before)?, checked))
    }
}
