//! Asks memory for the next tile, evenly over the arithmetic of this one: a burst of requests would stall it.

use crate::isa::CacheLevel;
use std::ops::Range;

const CACHE_LINE: usize = 64;

pub struct Prefetcher {
    level: CacheLevel,
    /// Runs of cache lines by number, the last first.
    waiting: Vec<Range<usize>>,
    current: Range<usize>,
    lines_per_tick: usize,
    ticks: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new() -> Self {
        Self { level: CacheLevel::fastest(), waiting: Vec::new(), current: 0..0, lines_per_tick: 0, ticks: 0 }
    }

    /// Starts on the addresses of a tile, at the pace that would have suited the last.
    #[inline(always)]
    pub fn restart(&mut self, wanted: impl Iterator<Item = Range<usize>>) {
        self.waiting.clear();
        wanted.for_each(|run| self.waiting.push(run.start / CACHE_LINE..run.end.div_ceil(CACHE_LINE)));
        self.waiting.reverse();
        let lines: usize = self.waiting.iter().map(Range::len).sum();
        (self.lines_per_tick, self.current, self.ticks) = (lines.div_ceil(self.ticks.max(1)), 0..0, 0);
    }

    /// Marks one block of arithmetic.
    #[inline(always)]
    pub fn tick(&mut self) {
        self.ticks += 1;
        let mut owed = self.lines_per_tick;
        loop {
            let lines = self.current.start..self.current.end.min(self.current.start + owed);
            (self.current.start, owed) = (lines.end, owed - (lines.end - lines.start));
            lines.for_each(|line| self.level.prefetch(std::ptr::without_provenance(line * CACHE_LINE)));
            let Some(next) = self.waiting.pop_if(|_| owed > 0) else { return };
            self.current = next;
        }
    }
}
