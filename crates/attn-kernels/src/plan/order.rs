//! The order in which the items of up to [`PLAN_THREADS`] requests are listed.
//!
//! Requests that stream their keys and those that compute form two classes, whose items alternate so that memory
//! and tensor cores are busy together. In each class long items come first, and short ones fill the last gaps.

use super::divide::count_splits;
use super::reduce::list;
use super::request::Request;
use super::work::Work;
use crate::abi::{PLAN_THREADS, PlanScalars, div_ceil};
use cubecl::prelude::*;

/// The requests that a thread looks at together, to hide the latency of shared memory.
const SCAN: u32 = 8;
/// Items this long all count as the longest, which leaves a priority room for a class and a thread's number.
const LONGEST: u32 = (1 << 23) - 1;

/// A request, and where its items and partial results start.
#[derive(CubeType)]
pub struct Placement {
    pub request: u32,
    pub first_item: u32,
    pub first_partial: u32,
}

#[derive(CubeType)]
pub struct Order {
    /// By thread.
    priorities: Shared<[u32]>,
    /// By thread: what [`count_splits`] gave.
    splits: Shared<[u32]>,
    row_partials: Shared<[u32]>,
    /// By rank: 1 for a request that computes.
    computes: Shared<[u32]>,
    /// By rank: each [`Placement`], and after the last, where everything ends.
    requests: Shared<[u32]>,
    first_items: Shared<[u32]>,
    first_partials: Shared<[u32]>,
}

#[cube]
impl Order {
    pub fn new() -> Order {
        Order {
            priorities: list::<u32>(),
            splits: list::<u32>(),
            row_partials: list::<u32>(),
            computes: list::<u32>(),
            requests: list::<u32>(),
            first_items: list::<u32>(),
            first_partials: list::<u32>(),
        }
    }

    /// Ranks the requests of the first `count` threads, and places them one after another from `start`.
    pub fn arrange(
        &mut self,
        request: &Request,
        start: &Placement,
        count: u32,
        density: f32,
        work: &Work,
        scalars: &PlanScalars,
    ) {
        let (me, streams) = (UNIT_POS_X, request.streams(scalars) as u32);
        let (splits, row_partials) = count_splits(request, density, work, scalars);
        let tiles = div_ceil(request.longest(scalars), splits).min(LONGEST);
        let priority = (streams * (LONGEST + 1) + tiles) * PLAN_THREADS + (PLAN_THREADS - 1 - me);
        let items = (request.units(scalars) * splits).min(scalars.item_capacity);
        let partials = request.rows * scalars.kv_heads * row_partials;
        self.priorities[me as usize] = select(me < count, priority, 0u32);
        sync_cube();

        let mut rank = 0u32;
        for others in range_stepped(0u32, count, SCAN) {
            #[unroll]
            for i in 0..SCAN {
                rank += (self.priorities[(others + i) as usize] > priority) as u32;
            }
        }
        self.splits[me as usize] = splits;
        self.row_partials[me as usize] = row_partials;
        // Each leaves its demands at the next rank, so that running totals make them starts.
        if me < count {
            self.requests[rank as usize] = start.request + me;
            self.computes[rank as usize] = 1 - streams;
            self.first_items[rank as usize + 1] = items;
            self.first_partials[rank as usize + 1] = partials;
        }
        if me == 0 {
            self.requests[count as usize] = start.request + count;
            self.first_items[0] = start.first_item;
            self.first_partials[0] = start.first_partial;
        }
        sync_cube();
        self.total_up(count, scalars);
    }

    /// Adds to each rank's items and partial results those of all before it, over distances that double.
    fn total_up(&mut self, count: u32, scalars: &PlanScalars) {
        let own = UNIT_POS_X as usize + 1;
        let mut distance = 1usize;
        while distance <= count as usize {
            let (adds, before) = (distance <= own && own <= count as usize, own.max(distance) - distance);
            let items = (self.first_items[before] + self.first_items[own]).min(scalars.item_capacity);
            let partials = self.first_partials[before] + self.first_partials[own];
            sync_cube();
            if adds {
                self.first_items[own] = items;
                self.first_partials[own] = partials;
            }
            sync_cube();
            distance *= 2;
        }
    }

    pub fn at(&self, rank: u32) -> Placement {
        Placement {
            request: self.requests[rank as usize],
            first_item: self.first_items[rank as usize],
            first_partial: self.first_partials[rank as usize],
        }
    }

    /// The request that an item belongs to.
    pub fn owner(&self, item: u32, count: u32) -> Placement {
        self.at(count_up_to(item, &self.first_items, count) - 1)
    }

    /// The [`count_splits`] of a request of this round.
    pub fn splits_of(&self, request: u32) -> (u32, u32) {
        let thread = (request % PLAN_THREADS) as usize;
        (self.splits[thread], self.row_partials[thread])
    }

    pub fn classes(&self, count: u32) -> Classes {
        let computing = self.at(count_up_to(0u32, &self.computes, count)).first_item;
        Classes { first: self.at(0u32).first_item, computing, end: self.at(count).first_item }
    }
}

/// How many of the first `count` of `rising` are at most `limit`.
#[cube]
fn count_up_to(limit: u32, rising: &Shared<[u32]>, count: u32) -> u32 {
    let mut low = 0u32;
    let mut high = count;
    while low < high {
        let middle = (low + high) / 2;
        let is_within = rising[middle as usize] <= limit;
        low = select(is_within, middle + 1, low);
        high = select(is_within, high, middle);
    }
    low
}

/// The items of one round, by number: those that stream from `first`, and those that compute from `computing`.
#[derive(CubeType)]
pub struct Classes {
    pub first: u32,
    pub computing: u32,
    pub end: u32,
}

#[cube]
impl Classes {
    /// The item that is listed at `place`.
    pub fn item_at(&self, place: u32) -> u32 {
        let (n, streaming) = (place - self.first, self.computing - self.first);
        let pairs = streaming.min(self.end - self.computing);
        let alternating = select(n % 2 == 0, self.first, self.computing) + n / 2;
        select(n < 2 * pairs, alternating, select(streaming > pairs, place - pairs, place))
    }
}
