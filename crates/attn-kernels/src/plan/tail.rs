//! The last wave of items.

use super::cost::share_out;
use super::divide::Share;
use super::order::{Classes, Order};
use super::request::Request;
use super::work::Work;
use crate::abi::{PlanScalars, PlanSlices};
use cubecl::prelude::*;

/// Where nothing else is split, the units of a last wave that is at most half full share out the idle blocks.
#[derive(CubeType)]
pub struct Tail {
    /// The place of its first item, or the end of the list.
    pub first: u32,
    pub splits: u32,
}

#[cube]
impl Tail {
    pub fn new(
        order: &Order,
        classes: &Classes,
        count: u32,
        work: &Work,
        slices: &PlanSlices,
        scalars: &PlanScalars,
    ) -> Tail {
        let (end, left_over) = (order.at(count), classes.end % scalars.blocks);
        let first = classes.end - left_over;
        let is_last = end.request == scalars.batch.all_requests() && first >= classes.first;
        let is_whole = end.first_partial == 0 && scalars.batch_invariant == 0;
        let room = scalars
            .blocks
            .min(scalars.item_capacity - first)
            .min(scalars.partial_capacity / scalars.item_rows);
        let mut splits = 1u32;
        if is_last && is_whole && first > 0 && left_over > 0 && 2 * left_over <= room {
            let last = order.owner(classes.item_at(classes.end - 1), count);
            let shortest = Request::read(last.request, work.fall, slices, scalars).shortest(scalars);
            splits = share_out(room / left_over, shortest as f32, scalars).0;
        }
        Tail { first: select(splits > 1, first, classes.end), splits }
    }

    /// Where the item at `place` would be if the tail were not split.
    pub fn unsplit(&self, place: u32) -> u32 {
        place.min(self.first) + (place.max(self.first) - self.first) / self.splits
    }

    /// `share`, unless `place` is in the tail.
    pub fn share(&self, place: u32, share: &Share, scalars: &PlanScalars) -> Share {
        let (inside, split) = (place >= self.first, (place - self.first) % self.splits);
        Share {
            split: select(inside, split, share.split),
            splits: select(inside, self.splits, share.splits),
            partials: select(inside, self.splits, share.partials),
            partial_row: select(inside, (place - self.first - split) * scalars.item_rows, share.partial_row),
            first_item: select(inside, place - split, share.first_item),
        }
    }
}
