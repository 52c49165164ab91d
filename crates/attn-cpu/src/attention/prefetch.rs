//! Asks memory for the next tile, evenly over the arithmetic of this one: a burst of requests would stall it.

use crate::isa::prefetch;

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Prefetcher {
    /// The start and bytes of each row.
    rows: Vec<(*const u8, usize)>,
    next: usize,
    rows_per_tick: usize,
    ticks: usize,
}

impl Prefetcher {
    /// Starts on a tile, at the pace that would have suited the last.
    #[inline(always)]
    pub fn restart(&mut self, list: impl FnOnce(&mut Vec<(*const u8, usize)>)) {
        self.rows.clear();
        list(&mut self.rows);
        (self.rows_per_tick, self.next, self.ticks) = (self.rows.len().div_ceil(self.ticks.max(1)), 0, 0);
    }

    /// Marks one block of arithmetic.
    #[inline(always)]
    pub fn tick(&mut self) {
        let end = self.rows.len().min(self.next + self.rows_per_tick);
        for &(start, bytes) in &self.rows[self.next..end] {
            for line in 0..(start.addr() % CACHE_LINE + bytes).div_ceil(CACHE_LINE) {
                prefetch(start.wrapping_add(line * CACHE_LINE));
            }
        }
        (self.next, self.ticks) = (end, self.ticks + 1);
    }
}
