//! The planning kernel: it turns lengths that only the device knows into a list of work items.
//!
//! A request's keys are split in proportion to their number. Requests are taken
//! [`PLAN_THREADS`] at a time. Every block works out the same order, and writes its own share of the items.

use crate::abi::{Chunk, Item, PLAN_THREADS, PlanScalars, PlanSlices, PrefixScalars, chunk, record};
use crate::chip::{self, Arch};
use crate::plan::{Order, Placement, Request, Share, Tail, Unit, Work, best_density, list_prefixes};
use cubecl::prelude::*;

/// The compile-time parameters of planning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PlanBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// Whether there may be chunks, spans, first slots, a stride of keys, lists of keys or lengths of queries.
    pub is_general: bool,
}

/// A request's items run over its units, then their splits.
#[cube]
fn locate(
    item: u32,
    placement: &Placement,
    request: &Request,
    order: &Order,
    slices: &PlanSlices,
    scalars: &PlanScalars,
) -> (Unit, Share) {
    let (splits, partials) = order.splits_of(placement.request);
    let split = (item - placement.first_item) % splits;
    let unit = Unit::new((item - placement.first_item) / splits, request, slices, scalars);
    let partial_row = placement.first_partial + partials * (unit.kv_head * request.rows + unit.first_row);
    (unit, Share { split, splits, partials, partial_row, first_item: item - split })
}

#[cube]
pub fn plan(slices: &mut PlanSlices, scalars: &PlanScalars, #[comptime] arch: Arch) {
    chip::allow_all_registers(arch);
    let work = Work::new(slices, scalars);
    let density = best_density(&work, slices, scalars);
    let mut order = Order::new();
    // Any items of shared prefixes are already there.
    let mut items = 0u32;
    if scalars.records != 0 {
        items = slices.items[scalars.records as usize].extract(0usize);
    }
    let mut partials = 0u32;
    let all_requests = scalars.batch.all_requests();
    for first in range_stepped(0u32, all_requests, PLAN_THREADS) {
        let count = (all_requests - first).min(PLAN_THREADS);
        let request = Request::read(first + UNIT_POS_X.min(count - 1), work.fall, slices, scalars);
        let start = Placement { request: first, first_item: items, first_partial: partials };
        order.arrange(&request, &start, count, density, &work, scalars);

        let classes = order.classes(count);
        let tail = Tail::new(&order, &classes, count, &work, slices, scalars);
        items = tail.first + (classes.end - tail.first) * tail.splits;
        partials = order.at(count).first_partial;
        for place in range_stepped(classes.first + ABSOLUTE_POS_X, items, CUBE_COUNT_X * PLAN_THREADS) {
            let number = classes.item_at(tail.unsplit(place));
            let placement = order.owner(number, count);
            let request = Request::read(placement.request, work.fall, slices, scalars);
            let (unit, share) = locate(number, &placement, &request, &order, slices, scalars);
            let item = unit.item(&tail.share(place, &share, scalars), &request, scalars);
            item.write(&mut slices.items, Item::place(place));
            slices.counters[place as usize + 1] = 0;
            if request.prefix_results > 0 && number == placement.first_item {
                slices.items[record(scalars.records, placement.request) + 1] =
                    chunk(share.partial_row, share.partials, item.counter, share.splits);
            }
        }
    }
    if ABSOLUTE_POS_X == 0 {
        slices.items[0] = Chunk::new(items);
        slices.counters[0] = 0;
    }
    chip::report_cut_loops(&slices.status, arch);
    if arch.has_pdl {
        chip::flush_writes();
    }
}

/// The search for shared prefixes, which may come before the plan.
#[cube]
pub fn find_prefixes(
    slices: &mut PlanSlices,
    scalars: &PlanScalars,
    table: &[u32],
    room: &PrefixScalars,
    #[comptime] arch: Arch,
) {
    chip::allow_all_registers(arch);
    list_prefixes(slices, scalars, table, room);
    chip::report_cut_loops(&slices.status, arch);
}
