//! The search for a workload's fastest tiles and splits.

use super::progress::Progress;
use crate::Outcome;
use crate::loaded::Loaded;
use crate::timing::Queue;
use anyhow::{Context, Result, ensure};
use attn_cases::method::alternate;
use attn_cases::{Operation, Workload};
use attn_launch::strategy::tuning::{Entry, Shape};
use attn_launch::strategy::{Arch, Choice, Strategy};
use attn_launch::{Executor, Gpu, Tensor};
use std::io::{Write, stdout};
use std::time::Instant;

/// One burst is noisy, so the fastest candidates meet the heuristics' choice again, in alternating rounds.
const FINALISTS: usize = 2;
/// How much faster than the heuristics' choice another must be to replace it.
const MARGIN: f64 = 1.01;

pub struct Search<'a, E: Executor> {
    pub gpu: &'a Gpu<E>,
    pub queue: &'a dyn Queue,
    pub progress: Progress,
    pub deadline: Option<Instant>,
    pub rounds: u16,
}

/// Its shape, and all that may be chosen for that, with the heuristics' choice first.
fn choices(workload: &Workload, gpu: &Gpu<impl Executor>) -> Result<(Shape, Vec<Choice>)> {
    let outline = workload
        .case(|buffers, dtype, shape| Tensor::new(buffers.add(dtype, &[], Vec::new()).buffer, dtype, shape));
    let Operation::Attend { config, batch, .. } = &outline.operation else {
        anyhow::bail!("there is nothing to tune")
    };
    let (device, target) = (gpu.device(), gpu.target_for(config));
    let untuned = Choice {
        tiles: Strategy::untuned(device, Arch::of(device, target), config, batch)?.tiles,
        waves: None,
    };
    let shape = Shape::new(target, config, batch);
    let others = shape.candidates(device).into_iter().filter(|choice| *choice != untuned);
    Ok((shape, [untuned].into_iter().chain(others).collect()))
}

impl<E: Executor> Search<'_, E> {
    fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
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
            if self.progress.has_tried(shape, choice) {
                continue;
            } else if self.is_late() {
                return Ok(false);
            }
            let checked = loaded.check(Some(choice)).with_context(|| choice.to_string())?;
            let us =
                checked.is_right.then(|| loaded.time(Some(choice), &checked, 1, || Ok(()))).transpose()?;
            self.progress.add_trial(shape, choice, us)?;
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
    pub fn entry(&mut self, workload: &Workload, outcome: &mut Outcome) -> Result<Option<Entry>> {
        let (shape, candidates) = choices(workload, self.gpu)?;
        let known = self.progress.entry(shape);
        if known.is_some() || self.is_late() {
            return Ok(known);
        }
        let loaded = Loaded::new(self.gpu, self.queue, workload)?;
        if !self.try_all(&loaded, shape, candidates.iter().copied(), outcome)? {
            return Ok(None);
        }
        let ranking = self.progress.ranking(shape);
        ensure!(ranking.contains(&candidates[0]), "the heuristics' own choice gives a wrong result");
        let best_tiles = ranking.into_iter().find(|choice| choice.waves.is_none());
        if !self.try_all(&loaded, shape, best_tiles.into_iter().flat_map(Choice::with_all_waves), outcome)? {
            return Ok(None);
        }

        let challengers = self
            .progress
            .ranking(shape)
            .into_iter()
            .filter(|choice| *choice != candidates[0])
            .take(FINALISTS);
        let entry = run_final(
            &loaded,
            shape,
            &Vec::from_iter([candidates[0]].into_iter().chain(challengers)),
            self.rounds,
        )?;
        self.progress.finish(entry).map(|()| Some(entry))
    }
}

/// The first finalist is the heuristics' choice.
fn run_final(
    loaded: &Loaded<impl Executor>,
    shape: Shape,
    finalists: &[Choice],
    rounds: u16,
) -> Result<Entry> {
    let check = |choice: &Choice| loaded.check(Some(*choice)).map(|checked| (*choice, checked));
    let sides = finalists.iter().map(check).collect::<Result<Vec<_>>>()?;
    ensure!(sides.iter().all(|(_, checked)| checked.is_right), "a finalist gave a wrong result");
    let times = alternate(rounds.into(), &sides, |(choice, checked)| {
        loaded.time(Some(*choice), checked, 1, || Ok(()))
    })?;
    let handicapped = |i: &usize| times[*i] * if *i == 0 { 1.0 } else { MARGIN };
    let best = (0..times.len()).min_by(|a, b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0);
    Ok(Entry { shape, choice: finalists[best].into(), us: times[best], heuristic_us: times[0] })
}
