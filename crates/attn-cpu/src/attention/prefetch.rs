//! Asks memory for the next tile, evenly over the arithmetic of this one: a burst of requests would stall it.

use crate::isa::CacheLevel;

const CACHE_LINE: usize = 64;
/// A processor's own prefetcher runs only a little ahead in each page of memory, so several pages take turns.
const STREAMS: usize = 4;

/// A run of bytes for each stream. A step asks for one line of each.
#[derive(Clone, Copy, Default)]
struct Runs {
    starts: [usize; STREAMS],
    lines: usize,
}

#[derive(Default)]
pub struct Prefetcher {
    level: CacheLevel,
    wanted: Vec<Runs>,
    /// How many of those were begun, the latest of them, and its next line.
    begun: usize,
    current: Runs,
    line: usize,
    /// This tile's steps are spread over as many ticks as the last tile had.
    steps: isize,
    expected_ticks: isize,
    ticks: isize,
    /// The steps that are due, times `expected_ticks`.
    due: isize,
}

impl Prefetcher {
    /// Starts on a new tile, with nothing wanted.
    #[inline(always)]
    pub fn restart(&mut self) {
        let mut wanted = std::mem::take(&mut self.wanted);
        wanted.clear();
        *self = Self { level: self.level, wanted, expected_ticks: self.ticks.max(1), ..Self::default() };
    }

    /// Adds `count` runs of `bytes`, whose addresses `start` gives.
    #[inline(always)]
    pub fn want(&mut self, count: usize, bytes: usize, start: impl Fn(usize) -> usize) {
        let per_stream = count.div_ceil(STREAMS);
        for first in 0..per_stream {
            let mut runs = Runs::default();
            for (stream, own) in runs.starts.iter_mut().enumerate() {
                *own = start((stream * per_stream + first).min(count - 1));
                runs.lines = runs.lines.max((*own % CACHE_LINE + bytes).div_ceil(CACHE_LINE));
            }
            self.steps += runs.lines as isize;
            self.wanted.push(runs);
        }
    }

    /// Marks a block of arithmetic. Blocks should take about equal times.
    #[inline(always)]
    pub fn tick(&mut self) {
        self.ticks += 1;
        self.due += self.steps;
        while self.due > 0 {
            self.due -= self.expected_ticks;
            if self.line == self.current.lines {
                let Some(next) = self.wanted.get(self.begun) else { return };
                (self.begun, self.current, self.line) = (self.begun + 1, *next, 0);
            }
            self.level.prefetch(self.current.starts, self.line * CACHE_LINE);
            self.line += 1;
        }
    }
}
