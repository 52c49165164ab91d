//! How finely to split a batch's keys: the block estimates the time of several ways, and takes the quickest.
//!
//! A way is a density, of splits for each key tile. Its time is the longer of the blocks' mean time and the last block's.
//! For that there is a bound at each length: if more than `k` items a block are at least so long, some block runs `k + 1`.
//! Each team of threads takes a way, and each of its threads a length.

use super::reduce::{Reduce, TEAM, by_team, list};
use super::request::Request;
use super::work::Work;
use crate::abi::{MAX_SPLITS, MERGE_BATCH, PLAN_THREADS, PlanScalars, PlanSlices};
use cubecl::prelude::*;

/// The part of the last block's time that counts even if the mean is longer, since a block goes slower among busy ones.
const CAUTION: f32 = 0.2;
/// Where blocks take several items, the last ends about this part of a short one after the mean.
const GRAIN: f32 = 0.4;
/// How much quicker a way must seem than one with fewer splits.
const MARGIN: f32 = 1.005;
/// Longer than any time.
const NEVER: f32 = 1e30;
/// The requests that a thread looks at together, to hide the latency of shared memory.
const SCAN: u32 = 4;

#[cube]
pub fn round_up(x: f32) -> f32 {
    f32::cast_from((x + 0.999) as u32)
}

#[cube]
pub fn splits_at(density: f32, tiles: f32) -> f32 {
    round_up(tiles * density).max(1.0)
}

/// The ways run from no splits, in eighths, to items that fill the device once; and then on to four times.
#[cube]
fn longest_splits(way: u32, work: &Work, scalars: &PlanScalars) -> f32 {
    let eighths = select(way <= 8, way, select(way <= 10, 2 * way - 8, 4 * way - 28));
    let splits = 0.125 * (eighths * scalars.blocks) as f32 * work.longest / work.all;
    f32::cast_from(((splits + 0.001).min(work.longest) as u32).clamp(1, MAX_SPLITS))
}

/// (splits, time) for the units of a last wave that leaves so many `blocks` to each.
#[cube]
pub fn share_out(blocks: u32, tiles: f32, scalars: &PlanScalars) -> (u32, f32) {
    let costs = &scalars.costs;
    let splits = ((tiles / costs.merge).sqrt().min(tiles) as u32).min(blocks).clamp(1, MAX_SPLITS);
    let time = tiles / splits as f32 + costs.split + splits as f32 * costs.merge;
    (select(time < tiles, splits, 1u32), time.min(tiles))
}

/// What one way makes of the requests so far.
#[derive(CubeType)]
struct Tally {
    items: f32,
    splits: f32,
    /// The items of at least the thread's length, and the least time of those.
    long: f32,
    least: f32,
}

#[cube]
impl Tally {
    /// A request's units have lengths that are evenly spread.
    fn add(&mut self, units: f32, tiles: (f32, f32), density: f32, length: f32, scalars: &PlanScalars) {
        let splits = splits_at(density, tiles.1);
        let (items, least, most) = (units * splits, round_up(tiles.0 / splits), round_up(tiles.1 / splits));
        let long = items * ((most - length + 1.0) / (most - least + 1.0)).clamp(0.0, 1.0);
        let time = least.max(length) + select(splits > 1.0, scalars.costs.split, 0.0f32);
        self.items += items;
        self.splits += select(splits > 1.0, items, 0.0f32);
        self.long += long;
        self.least = self.least.min(select(long > 0.0, time, NEVER));
    }

    fn time(&self, longest_splits: f32, work: &Work, scalars: &PlanScalars) -> f32 {
        let (costs, blocks) = (&scalars.costs, scalars.blocks as f32);
        let busy = work.time + self.splits * costs.split + self.items * costs.item;
        let short = 1.0 + costs.item + select(self.splits > 0.0, costs.split, 0.0f32);
        let mean = busy.max(work.streaming + self.splits * costs.streamed_split) / blocks
            + select(self.items > blocks, GRAIN * short, 0.0f32);
        let earlier_waves = round_up(self.long / blocks).max(1.0) - 1.0;
        let last_wave = (self.items - earlier_waves * blocks).max(1.0);
        let is_tail = self.splits == 0.0 && last_wave < blocks && earlier_waves > 0.0;
        let least = select(self.long > 0.0, self.least, 0.0f32);
        let last = share_out(select(is_tail, (blocks / last_wave) as u32, 1u32), least, scalars).1;
        let span = earlier_waves * (least + costs.item) + last + costs.item;
        let caution = CAUTION * (work.streaming / work.time.max(1.0)).max(1.0);
        let is_late = longest_splits > MERGE_BATCH as f32 && 2.0 * self.items > blocks;
        let merge = select(longest_splits > 1.0, longest_splits * costs.merge, 0.0f32)
            + select(is_late, costs.late_merge, 0.0f32);
        select(self.splits > scalars.split_capacity as f32, NEVER, mean.max(span) + caution * span + merge)
    }
}

/// For all threads together.
#[cube]
pub fn best_density(work: &Work, slices: &PlanSlices, scalars: &PlanScalars) -> f32 {
    let own_splits = longest_splits(UNIT_POS_X / TEAM, work, scalars);
    let length = round_up(round_up(work.longest / own_splits) * (UNIT_POS_X % TEAM + 1) as f32 / TEAM as f32);
    let has_choice = longest_splits(TEAM - 1, work, scalars) > 1.0;
    let mut tally = Tally { items: 0.0f32, splits: 0.0f32, long: 0.0f32, least: NEVER };
    let (mut units, mut shortest, mut longest) = (list::<f32>(), list::<f32>(), list::<f32>());
    for first in range_stepped(0u32, scalars.batch.requests, PLAN_THREADS) {
        let (me, count) = (UNIT_POS_X as usize, (scalars.batch.requests - first).min(PLAN_THREADS));
        let request = Request::read(first + UNIT_POS_X.min(count - 1), false, slices, scalars);
        sync_cube();
        units[me] = select(UNIT_POS_X < count, request.units(scalars), 0u32) as f32;
        shortest[me] = request.shortest(scalars) as f32;
        longest[me] = request.longest(scalars) as f32;
        sync_cube();
        for others in range_stepped(0u32, select(has_choice, count, 0u32), SCAN) {
            #[unroll]
            for i in 0..SCAN {
                let at = (others + i) as usize;
                tally.add(units[at], (shortest[at], longest[at]), own_splits / work.longest, length, scalars);
            }
        }
    }

    let times = by_team(tally.time(own_splits, work, scalars), &mut units, Reduce::Max);
    let mut best = 0u32;
    for way in 1..TEAM {
        best = select(times[way as usize] * MARGIN < times[best as usize], way, best);
    }
    longest_splits(best, work, scalars) / work.longest
}
