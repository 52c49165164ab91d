//! Running a block. Each wave runs alone, up to its next barrier.

use super::hazards::Hazards;
use super::memory::Memory;
use super::ops::Action;
use super::pending::Pending;
use super::program::Step;
use super::wave::Wave;
use anyhow::{Context, Result, ensure};

struct Runner<'a> {
    number: usize,
    wave: Wave,
    next: usize,
    pending: Pending,
    hazards: Hazards<'a>,
}

enum Stop {
    Barrier,
    End,
}

impl<'a> Runner<'a> {
    fn execute(&mut self, step: &'a Step, memory: &mut Memory) -> Result<Option<Stop>> {
        self.pending.require_arrived(&step.reads)?;
        self.hazards.issue(&step.instruction, &step.reads, &step.writes)?;
        match &step.action {
            Action::Compute(compute) => {
                self.pending.require_arrived(&step.writes)?;
                compute(&mut self.wave)?;
            }
            Action::Access(start) => self.pending.start(start(&mut self.wave, memory)?, &step.writes),
            Action::Wait { vmcnt, lgkmcnt } => self.pending.wait(*vmcnt, *lgkmcnt, &mut memory.lds),
            Action::Branch(is_taken, target) if is_taken(&self.wave) => self.next = *target,
            Action::Branch(..) | Action::Nothing => {}
            Action::Barrier => return Ok(Some(Stop::Barrier)),
            Action::End => return Ok(Some(Stop::End)),
        }
        Ok(None)
    }

    /// Says whether it stopped at a barrier.
    fn run(&mut self, steps: &'a [Step], memory: &mut Memory) -> Result<bool> {
        let place = |number, step: &Step| {
            format!("wave {number}, at {:x}, `{}`", step.instruction.address, step.instruction.text)
        };
        self.pending.resume(&mut memory.lds).with_context(|| place(self.number, &steps[self.next - 1]))?;
        loop {
            let step = steps.get(self.next).context("a wave ran past the end of the code")?;
            self.next += 1;
            if let Some(stop) = self.execute(step, memory).with_context(|| place(self.number, step))? {
                self.pending.suspend(&mut memory.lds);
                return Ok(matches!(stop, Stop::Barrier));
            }
        }
    }
}

/// Runs numbered waves, in the order given, from the step `entry`.
pub fn run(steps: &[Step], entry: usize, waves: Vec<(usize, Wave)>, memory: &mut Memory) -> Result<()> {
    let start = |(number, wave)| Runner {
        number,
        wave,
        next: entry,
        pending: Pending::new(),
        hazards: Hazards::new(),
    };
    let mut runners: Vec<_> = waves.into_iter().map(start).collect();
    loop {
        let mut waiting = 0;
        for runner in &mut runners {
            waiting += usize::from(runner.run(steps, memory)?);
        }
        if waiting == 0 {
            return Ok(());
        }
        ensure!(waiting == runners.len(), "some waves finished while others wait at a barrier");
    }
}
