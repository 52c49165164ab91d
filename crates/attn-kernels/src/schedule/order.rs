//! The order in which the items of up to [`PLAN_THREADS`] requests are listed.
//!
//! Requests that stream their keys and those that compute form two classes, whose items alternate so that memory
//! and tensor cores are busy together. In each class long items come first, and short ones fill the last gaps.

use super::divide::count_splits;
use super::plan::{PLAN_THREADS, PlanScalars, SCAN};
use super::range::div_ceil;
use super::request::Request;
use crate::signature::{Chunk, chunk};
use cubecl::prelude::*;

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
    /// Each thread's request: its priority, items and rows of partial results.
    demands: Shared<[Chunk]>,
    /// By rank: a [`Placement`], and 1 for a request that computes. After the last, where everything ends.
    placements: Shared<[Chunk]>,
}

#[cube]
impl Order {
    pub fn new() -> Order {
        Order {
            demands: Shared::<[Chunk]>::new_slice(PLAN_THREADS as usize),
            placements: Shared::<[Chunk]>::new_slice(PLAN_THREADS as usize + 1),
        }
    }

    /// Ranks the requests of the first `count` threads, and places them one after another from `start`.
    pub fn arrange(
        &mut self,
        request: &Request,
        start: &Placement,
        count: u32,
        work: f32,
        scalars: &PlanScalars,
    ) {
        let (me, streams) = (UNIT_POS_X, request.streams(scalars) as u32);
        let (splits, row_partials) = count_splits(request, work, scalars);
        let tiles = div_ceil(request.longest(scalars), splits).min(LONGEST);
        let priority = (streams * (LONGEST + 1) + tiles) * PLAN_THREADS + (PLAN_THREADS - 1 - me);
        let items = (request.row_tiles(scalars) * scalars.kv_heads * splits).min(scalars.item_capacity);
        let partials = request.rows * scalars.kv_heads * row_partials;
        self.demands[me as usize] = chunk(select(me < count, priority, 0u32), items, partials, 0u32);
        sync_cube();

        if me < count {
            let mut rank = 0u32;
            let mut first_item = start.first_item;
            let mut first_partial = start.first_partial;
            for others in range_stepped(0u32, count, SCAN) {
                #[unroll]
                for i in 0..SCAN {
                    let other = self.demands[(others + i) as usize];
                    let ahead = (other.extract(0usize) > priority) as u32;
                    rank += ahead;
                    first_item += ahead * other.extract(1usize);
                    first_partial += ahead * other.extract(2usize);
                }
                first_item = first_item.min(scalars.item_capacity);
            }
            self.placements[rank as usize] =
                chunk(start.request + me, first_item, first_partial, 1 - streams);
            if rank == count - 1 {
                let end = (first_item + items).min(scalars.item_capacity);
                self.placements[count as usize] =
                    chunk(start.request + count, end, first_partial + partials, 1u32);
            }
        }
        sync_cube();
    }

    pub fn at(&self, rank: u32) -> Placement {
        let words = self.placements[rank as usize];
        Placement {
            request: words.extract(0usize),
            first_item: words.extract(1usize),
            first_partial: words.extract(2usize),
        }
    }

    /// The request that an item belongs to.
    pub fn owner(&self, item: u32, count: u32) -> Placement {
        self.at(self.count_up_to(item, 1usize, count) - 1)
    }

    pub fn classes(&self, count: u32) -> Classes {
        let computing = self.at(self.count_up_to(0u32, 3usize, count)).first_item;
        Classes { first: self.at(0u32).first_item, computing, end: self.at(count).first_item }
    }

    /// How many of `count` placements have a `word`, which rises with rank, of at most `limit`.
    fn count_up_to(&self, limit: u32, #[comptime] word: usize, count: u32) -> u32 {
        let mut low = 0u32;
        let mut high = count;
        while low < high {
            let middle = (low + high) / 2;
            let is_within = self.placements[middle as usize].extract(word) <= limit;
            low = select(is_within, middle + 1, low);
            high = select(is_within, high, middle);
        }
        low
    }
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
