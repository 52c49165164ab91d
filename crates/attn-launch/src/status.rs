//! Faults that only kernels can see, on their way to the caller.
//!
//! Each kind has a word on the device, which kernels only set. The host clears only those that it has seen set, so
//! no kind is lost to another thread's kernel.

use crate::Gpu;
use crate::executor::Executor;
use crate::faults::Seen;
use crate::lock::lock;
use attn_spec::{DType, Error, PageCopy, Result, Status, Tensor};
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

/// The least time from one look at them to the next, for calls that must not wait.
const LOOK_EVERY: Duration = Duration::from_millis(2);

impl<E: Executor> Gpu<E> {
    /// Waits for earlier calls, and gives the faults that they met since the status was last taken. No later call
    /// then gives those as an error.
    pub fn take_status(&self) -> Result<Status> {
        self.executor().wait()?;
        Ok(std::mem::take(&mut *self.collect_faults()?).untaken)
    }

    /// Gives each fault once, as an error. It waits for earlier calls.
    pub(crate) fn require_no_faults(&self) -> Result<()> {
        let faults = std::mem::take(&mut self.collect_faults()?.untold);
        if faults.is_ok() { Ok(()) } else { Err(Error::Reported(faults)) }
    }

    /// For frameworks, which do their own waiting: makes `call`, unless a fault of an earlier one has come to light
    /// by now. Only then does it wait.
    #[doc(hidden)]
    pub fn watched<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let watch = || lock(&self.faults().watch);
        if watch().as_ref().is_some_and(|(watch, _)| watch.is_raised()) {
            self.require_no_faults()?;
        }
        let result = call()?;
        let mut watching = watch();
        let (watch, due) = match &mut *watching {
            Some(watching) => watching,
            none => none.insert((self.executor().watch(self.status_words().buffer)?, Instant::now())),
        };
        if Instant::now() >= *due {
            *due = Instant::now() + LOOK_EVERY;
            watch.refresh()?;
        }
        Ok(result)
    }

    fn collect_faults(&self) -> Result<MutexGuard<'_, Seen>> {
        let mut seen = lock(&self.faults().seen);
        if !E::RUNS {
            return Ok(seen);
        }
        let (executor, status) = (self.executor(), self.status_words().buffer);
        let words = executor
            .download(status)
            .or_else(|_| self.revive_status().and_then(|()| executor.download(status)))?;
        for fault in Status::all().iter().filter(|fault| words[4 * fault.word()] != 0) {
            (seen.untold, seen.untaken) = (seen.untold | fault, seen.untaken | fault);
            executor.clear(status, 4 * fault.word()..4 * fault.word() + 4)?;
            executor.wait()?;
        }
        Ok(seen)
    }

    /// On wgpu, CubeCL marks the words as failed if it skips a launch, until another launch writes it. A copy of
    /// no pages does so, and changes no word.
    fn revive_status(&self) -> Result<()> {
        let none = |dtype, shape: &[usize]| Tensor::new(self.spare().buffer, dtype, shape);
        let (pages, list) = (none(DType::BF16, &[0, 1, 1, 8]), none(DType::I32, &[0]));
        self.copy_pages(&PageCopy::new(pages.clone(), pages, list.clone(), list))
    }
}
