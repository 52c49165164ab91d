//! Top-k, a block to a row. Histograms of the scores' bits find the least that is chosen, and bitmaps put the chosen in order.
//! Atomics only count and set bits, so their order changes nothing.

use super::flat::flat_block;
use crate::abi::declare::{buffers, reborrow, scalars};
use crate::abi::{IndexList, NOWHERE, chunk, report};
use crate::chip::{self, Arch};
use crate::layout::Smem;
use attn_spec::Status;
use cubecl::prelude::*;

/// (the lowest bit, the bits) of a rank that each histogram goes by.
const DIGITS: [(u32, u32); 3] = [(21, 11), (10, 11), (0, 10)];
const BINS: u32 = 2048;
/// That of minus infinity.
const HIDDEN_RANK: u32 = 0x8000_0000 - 0x7f80_0000;
/// The scores that a thread has in flight together.
const BATCH: u32 = 8;
/// The lanes that trade words, on any chip.
const WARP: u32 = 32;

/// The compile-time parameters of top-k.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TopKBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// Those of a block: a power of two from 32 to 1024.
    pub threads: u32,
}

buffers! {
    /// The buffers of top-k.
    pub struct TopKBuffers for TopKSlices {
        scores: u32,
        lens: u32,
        lists: u32,
        list_lens: u32,
        status: Atomic<u32>,
    }
}

reborrow!(TopKSlicesExpand);

scalars! {
    /// The scalars of top-k. Flags are 0 or 1.
    pub struct TopKScalars {
        rows: u32,
        columns: u32,
        score_stride: u32,
        has_lens: u32,
        lens: IndexList,
        /// The row of the outputs that the first row of scores fills.
        first_list: u32,
        entries: u32,
        list_stride: u32,
        has_list_lens: u32,
        list_len_stride: u32,
    }
}

type Counts = Shared<[Atomic<u32>]>;

/// A number that rises with the score. Both zeros have the same, and NaN has the greatest.
#[cube]
fn rank(bits: u32) -> u32 {
    let size = bits & 0x7fff_ffff;
    select(
        size > 0x7f80_0000,
        u32::MAX,
        select(bits >> 31 == 1, 0x8000_0000u32 - size, 0x8000_0000u32 + size),
    )
}

#[derive(CubeType)]
struct Row {
    start: usize,
    len: u32,
}

#[cube]
impl Row {
    /// The ranks of the columns `first + UNIT_POS_X + n * threads`. Those past the end are hidden.
    fn ranks(&self, first: u32, scores: &[u32], #[comptime] threads: u32) -> Array<u32> {
        let (mut ranks, own) = (Array::<u32>::new(BATCH as usize), first + UNIT_POS_X);
        if first + BATCH * threads <= self.len {
            #[unroll]
            for n in 0..BATCH {
                ranks[n as usize] = rank(scores[self.start + own as usize + (n * threads) as usize]);
            }
        } else {
            #[unroll]
            for n in 0..BATCH {
                let bits = scores[self.start + (own + n * threads).min(self.len - 1) as usize];
                ranks[n as usize] = select(own + n * threads < self.len, rank(bits), HIDDEN_RANK);
            }
        }
        ranks
    }
}

/// (the sum of the earlier lanes' numbers, that of all) in a warp.
#[cube]
fn scan_warp(own: u32, smem: &mut Smem, #[comptime] arch: Arch) -> (u32, u32) {
    let mut before = 0u32;
    let mut all = own;
    #[unroll]
    for level in 0..WARP.ilog2() {
        let theirs = chip::exchange(all, comptime![1u32 << level], smem, arch);
        before += select((UNIT_POS_X >> level) % 2 == 1, theirs, 0u32);
        all += theirs;
    }
    (before, all)
}

/// The same in the block. A barrier must lie between two calls.
#[cube]
fn scan(own: u32, smem: &mut Smem, #[comptime] bp: TopKBlueprint) -> (u32, u32) {
    let (totals, warp, lane) = (comptime![bp.threads as usize + 4], UNIT_POS_X / WARP, UNIT_POS_X % WARP);
    let (before, all) = scan_warp(own, smem, bp.arch);
    if lane == 0 {
        smem.words[totals + warp as usize] = all;
    }
    sync_cube();
    let total =
        select(lane < bp.threads / WARP, smem.words[totals + (lane % (bp.threads / WARP)) as usize], 0u32);
    (before + scan_warp(select(lane < warp, total, 0u32), smem, bp.arch).1, scan_warp(total, smem, bp.arch).1)
}

#[cube]
fn clear(counts: &Counts, #[comptime] threads: u32) {
    #[unroll]
    for n in 0..BINS / threads {
        counts[(UNIT_POS_X + n * threads) as usize].store(0u32);
    }
    sync_cube();
}

/// Gives (a rank, a count): the chosen are all above that rank, and so many of the first that have it.
#[cube]
fn find_least(
    row: &Row,
    entries: u32,
    scores: &[u32],
    counts: &mut Counts,
    smem: &mut Smem,
    #[comptime] bp: TopKBlueprint,
) -> (u32, u32) {
    // So many are still wanted among the ranks that start like `least`.
    let mut least = 0u32;
    let mut wanted = select(row.len > entries, entries, 0u32);
    #[unroll]
    for digit in 0..DIGITS.len() {
        let (shift, bits, own_bins) = comptime![(DIGITS[digit].0, DIGITS[digit].1, BINS / bp.threads)];
        if wanted > 0 {
            clear(&*counts, bp.threads);
            for first in range_stepped(0u32, row.len, BATCH * bp.threads) {
                let ranks = row.ranks(first, scores, bp.threads);
                #[unroll]
                for n in 0..BATCH as usize {
                    let bin = (ranks[n] - least) >> shift;
                    if bin < comptime![1u32 << bits] && ranks[n] > HIDDEN_RANK {
                        chip::tally(counts, bin, bp.arch);
                    }
                }
            }
            sync_cube();
            // Threads take the bins from the highest. Unless one of them finds enough, all are chosen.
            let (highest, mut found) =
                (BINS - 1 - UNIT_POS_X * own_bins, Array::<u32>::new(own_bins as usize));
            let mut own = 0u32;
            #[unroll]
            for n in 0..own_bins {
                found[n as usize] = counts[(highest - n) as usize].load();
                own += found[n as usize];
            }
            if UNIT_POS_X == 0 {
                smem.chunks[digit] = chunk(0u32, 0u32, 0u32, 0u32);
            }
            let mut above = scan(own, smem, bp).0;
            #[unroll]
            for n in 0..own_bins {
                let (count, start) = (found[n as usize], least + ((highest - n) << shift));
                if above < wanted && wanted <= above + count {
                    // A bin that is wanted whole needs no closer look.
                    let is_whole = wanted == above + count;
                    smem.chunks[digit] =
                        chunk(start - is_whole as u32, select(is_whole, 0u32, wanted - above), 0u32, 0u32);
                }
                above += count;
            }
            sync_cube();
            let next = chip::read_together(smem, digit, bp.arch);
            least = next.extract(0usize);
            wanted = next.extract(1usize);
        }
    }
    (least.max(HIDDEN_RANK), wanted)
}

#[cube]
pub fn top_k(slices: &mut TopKSlices, scalars: &TopKScalars, #[comptime] bp: TopKBlueprint) {
    let (number, threads) = (flat_block(), bp.threads);
    if number >= scalars.rows {
        terminate!();
    }
    let mut smem = Smem::new(4u32, comptime![threads + 4 + WARP], comptime![(1, 1)], 0u32);
    let mut counts = Counts::new_slice(BINS as usize);
    if UNIT_POS_X == 0 {
        let mut len = scalars.columns;
        if scalars.has_lens != 0 {
            len = scalars.lens.entry(&slices.lens, number);
        }
        if len > scalars.columns {
            report(&slices.status, Status::BAD_LENGTH);
        }
        smem.chunks[3] = chunk(select(len > scalars.columns, 0u32, len), 0u32, 0u32, 0u32);
    }
    sync_cube();
    let row = Row {
        start: number as usize * scalars.score_stride as usize,
        len: chip::read_together(&smem, 3usize, bp.arch).extract(0usize),
    };
    let (least, ties) = find_least(&row, scalars.entries, &slices.scores, &mut counts, &mut smem, bp);

    let list = (scalars.first_list + number) as usize * scalars.list_stride as usize;
    let mut above = 0u32;
    let mut equal = 0u32;
    for window in range_stepped(0u32, row.len, 32 * threads) {
        let (own_above, own_equal) = mark(&row, window, (least, ties), &slices.scores, &counts, threads);
        let (before, all) = scan(own_above.count_ones() | (own_equal.count_ones() << 16), &mut smem, bp);
        let mut tie = equal + (before >> 16);
        let mut at = above + (before & 0xffff) + tie.min(ties);
        let mut left = own_above | own_equal;
        while left != 0 {
            let bit = left & (0u32 - left);
            let is_tie = own_equal & bit != 0;
            // Scores that change while they are read could otherwise overrun the list.
            if (!is_tie || tie < ties) && at < scalars.entries {
                slices.lists[list + at as usize] = window + 32 * UNIT_POS_X + (bit - 1).count_ones();
                at += 1;
            }
            tie += is_tie as u32;
            left ^= bit;
        }
        above += all & 0xffff;
        equal += all >> 16;
    }
    let chosen = (above + equal.min(ties)).min(scalars.entries);
    for at in range_stepped(chosen + UNIT_POS_X, scalars.entries, threads) {
        slices.lists[list + at as usize] = NOWHERE;
    }
    if UNIT_POS_X == 0 && scalars.has_list_lens != 0 {
        slices.list_lens[(scalars.first_list + number) as usize * scalars.list_len_stride as usize] = chosen;
    }
    chip::report_cut_loops(&slices.status, bp.arch);
}

/// Each thread's 32 columns of the `window` from there, as the bits of those above the `least` rank and of those that tie.
#[cube]
fn mark(
    row: &Row,
    window: u32,
    least: (u32, u32),
    scores: &[u32],
    bitmaps: &Counts,
    #[comptime] threads: u32,
) -> (u32, u32) {
    clear(bitmaps, threads);
    let lowest = least.0 - least.1.min(1);
    for first in range_stepped(window, row.len.min(window + 32 * threads), BATCH * threads) {
        let ranks = row.ranks(first, scores, threads);
        #[unroll]
        for n in 0..BATCH {
            if ranks[n as usize] > lowest {
                let word = (first - window + UNIT_POS_X) / 32 + n * (threads / 32);
                bitmaps[(word + select(ranks[n as usize] == least.0, threads, 0u32)) as usize]
                    .fetch_or(1u32 << (UNIT_POS_X % 32));
            }
        }
    }
    sync_cube();
    (bitmaps[UNIT_POS_X as usize].load(), bitmaps[(threads + UNIT_POS_X) as usize].load())
}
