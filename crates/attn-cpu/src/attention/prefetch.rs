//! Asks memory for the next tile, evenly over the arithmetic of this one: a burst of requests would stall it.

use crate::isa::Prefetching;
use std::ops::Range;

const CACHE_LINE: usize = 64;

/// A place in the tile from which lines are asked for in order.
#[derive(Clone, Default)]
struct Stream {
    lines: Range<usize>,
    /// Its runs after those lines.
    runs: Range<usize>,
}

pub struct Prefetcher {
    how: Prefetching,
    /// Runs of cache lines by number.
    runs: Vec<Range<usize>>,
    /// They take the ticks in turn.
    streams: Vec<Stream>,
    lines_per_tick: usize,
    ticks: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new() -> Self {
        let how = Prefetching::fastest();
        Self {
            how,
            runs: Vec::new(),
            streams: vec![Stream::default(); how.streams],
            lines_per_tick: 0,
            ticks: 0,
        }
    }

    /// Starts on the addresses of a tile, at the pace that would have suited the last.
    #[inline(always)]
    pub fn restart(&mut self, wanted: impl Iterator<Item = Range<usize>>) {
        self.runs.clear();
        wanted.for_each(|run| self.runs.push(run.start / CACHE_LINE..run.end.div_ceil(CACHE_LINE)));
        let first_run = |stream: usize| stream * self.runs.len() / self.how.streams;
        for (n, stream) in self.streams.iter_mut().enumerate() {
            *stream = Stream { lines: 0..0, runs: first_run(n)..first_run(n + 1) };
        }
        let lines: usize = self.runs.iter().map(Range::len).sum();
        (self.lines_per_tick, self.ticks) = (lines.div_ceil(self.ticks.max(1)), 0);
    }

    /// Marks one block of arithmetic.
    #[inline(always)]
    pub fn tick(&mut self) {
        let Stream { lines, runs } = &mut self.streams[self.ticks & (self.how.streams - 1)];
        self.ticks += 1;
        let mut owed = self.lines_per_tick;
        loop {
            let asked = lines.start..lines.end.min(lines.start + owed);
            (lines.start, owed) = (asked.end, owed - (asked.end - asked.start));
            asked.for_each(|line| self.how.prefetch(std::ptr::without_provenance(line * CACHE_LINE)));
            let Some(next) = (owed > 0).then(|| runs.next()).flatten() else { return };
            *lines = self.runs[next].clone();
        }
    }
}
