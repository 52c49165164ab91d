//! One warpgroup copies, running ahead across work items, while others compute. With a narrow cache a third
//! kind stands between them.

mod in_order;
mod overlapped;
mod prefetch;
mod produce;

use crate::arch::hopper::{self, Ring, Role, WARPGROUP};
use crate::arch::tile::Smem;
use crate::attention::{args::Args, piece::expand_tile};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

/// Queries are numbered by `turn`, and key tiles by `step`: both count from the start of the kernel.
#[derive(CubeType)]
pub struct Rings {
    q: Ring,
    k: Ring,
    v: Ring,
}

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let (q, k, v) = Ring::all(smem, bp);
    if UNIT_POS_X == 0 {
        q.init(bp.threads() - WARPGROUP);
        k.init(bp.workers());
        if !bp.values_in_keys {
            v.init(bp.workers());
        }
        if bp.shares_weights() {
            hopper::Relay::new(smem, bp).init();
        }
        hopper::publish_barriers();
        if bp.bulk_keys.is_some() {
            hopper::prefetch_map(args.k_map);
            hopper::prefetch_map(args.v_map);
        }
    }
    sync_cube();

    let rings = Rings { q, k, v };
    let warpgroup = hopper::warpgroup_index();
    // So far only the plan has been read. Admitting the next kernel after the wait keeps at most one ahead.
    if warpgroup < bp.workers() / WARPGROUP {
        prefetch::first_rows(&queue::item(0u32, smem, bp), args, bp);
    }
    hopper::await_previous_kernel();
    hopper::admit_next_kernel();
    if warpgroup < bp.workers() / WARPGROUP {
        hopper::assume_role(Role::Consumer, bp);
        hopper::start_turns(bp);
        if bp.tiles.overlapped {
            overlapped::run(&rings, args, smem, bp);
        } else {
            in_order::run(&rings, args, smem, bp);
        }
    } else if warpgroup == bp.threads() / WARPGROUP - 1 {
        hopper::assume_role(Role::Producer, bp);
        produce::run(&rings, args, smem, bp);
    } else if bp.expands_late() {
        hopper::assume_role(Role::Expander, bp);
        expand(&rings, warpgroup - bp.workers() / WARPGROUP, smem, bp);
    }
}

#[cube]
impl Rings {
    /// The item of `turn`, once the tensor cores may read its queries.
    fn acquire_item(&self, turn: u32, smem: &Smem, #[comptime] bp: Blueprint) -> Item {
        self.q.acquire(turn);
        hopper::fence_copies();
        queue::item(turn, smem, bp)
    }

    /// Frees keys whose scores are in, unless they hold values too, and with an item's last its queries.
    fn release_scored(&self, turn: u32, step: u32, is_last: bool, #[comptime] bp: Blueprint) {
        if !bp.values_in_keys {
            self.k.release(step);
        }
        if is_last {
            self.q.release(turn);
        }
    }
}

/// Waits until the tensor cores may read `step`, which is an item's `n`th tile.
#[cube]
fn acquire_tile(ring: &Ring, step: u32, item: &Item, n: u32, #[comptime] bp: Blueprint) {
    ring.acquire(step);
    // Expanders fence what they write themselves.
    if bp.gathers() && !bp.expands_late() {
        let may_be_gathered =
            if bp.bulk_keys.is_some() { !item.is_clear(item.first_tile + n) } else { true.runtime() };
        if may_be_gathered {
            hopper::fence_copies();
        }
    }
}

#[cube]
fn expand(rings: &Rings, expander: u32, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let mut turn = 0u32;
    let mut step = 0u32;
    loop {
        rings.q.acquire(turn);
        let item = queue::item(turn, smem, bp);
        let (is_end, end) = (item.is_end(), step + hopper::uniform(item.tiles));
        rings.q.release(turn);
        if is_end {
            break;
        }
        while step < end {
            if expander == 0 {
                expand_tile(rings.k.acquire_pieces(step), smem, bp.keys(), bp);
                rings.k.publish_expanded(step);
            }
            if !bp.values_in_keys {
                if expander == bp.expanders() - 1 {
                    expand_tile(rings.v.acquire_pieces(step), smem, bp.values(), bp);
                    rings.v.publish_expanded(step);
                }
            }
            step += 1;
        }
        turn += 1;
    }
}
