//! The producers' loop.

use super::Rings;
use crate::arch::hopper::{self, Ring, WARPGROUP};
use crate::arch::tile::Smem;
use crate::attention::args::Args;
use crate::attention::source::{Operand, Pages, are_readable, copy_queries, gathered_key, slot_of};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

/// How many tiles before its last an item draws the next. Later keeps blocks better balanced, but the round
/// trips for the ticket, the item and its queries must be hidden.
const LEAD: u32 = 3;

/// Page ids, in batches of tiles. A lookup takes as long as the copies ahead of it, so the batch bounds how
/// many tiles can be in flight.
#[derive(CubeType)]
struct Lookups {
    previous: Pages,
    ready: Sequence<Pages>,
    requested: Sequence<Pages>,
}

#[cube]
impl Lookups {
    fn new(#[comptime] bp: Blueprint) -> Lookups {
        let (mut ready, mut requested) = (Sequence::<Pages>::new(), Sequence::<Pages>::new());
        #[unroll]
        for _ in 0..comptime![if bp.has_spare_registers() || bp.expands_late() { 4u32 } else { 1u32 }] {
            ready.push(Pages::new(bp));
            requested.push(Pages::new(bp));
        }
        Lookups { previous: Pages::new(bp), ready, requested }
    }

    fn request(&mut self, item: &Item, first_tile: u32, args: &Args, #[comptime] bp: Blueprint) {
        #[unroll]
        for i in 0..self.requested.len() {
            self.requested.index_mut(i).set(&look_up(item, first_tile + i as u32, args, bp));
        }
    }

    /// Moves on to an item's `n`th tile.
    fn advance(&mut self, item: &Item, n: u32, args: &Args, #[comptime] bp: Blueprint) {
        let batch = self.ready.len();
        if n % batch as u32 == 0 {
            #[unroll]
            for i in 0..batch {
                self.ready.index_mut(i).set(self.requested.index(i));
            }
            self.request(item, item.first_tile + n + batch as u32, args, bp);
        } else {
            #[unroll]
            for i in 1..batch {
                let mut next = Pages::new(bp);
                next.set(self.ready.index(i));
                self.ready.index_mut(i - 1).set(&next);
            }
        }
    }

    fn latest(&self) -> &Pages {
        self.ready.index(0usize)
    }
}

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    // With one stage, the next queries must wait until this item's last scores are in.
    let early_queries = bp.tiles.overlapped && bp.tiles.query_stages > 1;
    let mut turn = 0u32;
    let mut step = 0u32;
    let mut pages = Lookups::new(bp);
    start_item(&mut pages, rings, turn, args, smem, bp);
    loop {
        let tiles = hopper::uniform(queue::item(turn, smem, bp).tiles);
        if tiles == 0 {
            break;
        }
        let mut ticket = 0u32;
        let drawn_at = tiles.max(LEAD + 1) - (LEAD + 1);
        for n in 0..tiles {
            pages.advance(&queue::item(turn, smem, bp), n, args, bp);
            if n == drawn_at {
                ticket = queue::draw(turn, 0u32, args, smem, bp);
            }
            fill(&rings.k, step, pages.latest(), turn, n, Operand::Keys, args, smem, bp);
            // Tiles come in the order that consumers free and need them.
            if !bp.tiles.overlapped {
                fill(&rings.v, step, pages.latest(), turn, n, Operand::Values, args, smem, bp);
            } else if n > 0 {
                fill(&rings.v, step - 1, &pages.previous, turn, n - 1, Operand::Values, args, smem, bp);
            }
            if n == (drawn_at + 1).min(tiles - 1) {
                queue::post_next(turn, ticket, args, smem, bp);
            }
            pages.previous.set(pages.ready.index(0usize));
            step += 1;
        }
        if early_queries {
            start_item(&mut pages, rings, turn + 1, args, smem, bp);
        }
        if bp.tiles.overlapped {
            fill(&rings.v, step - 1, &pages.previous, turn, tiles - 1, Operand::Values, args, smem, bp);
        }
        if !early_queries {
            start_item(&mut pages, rings, turn + 1, args, smem, bp);
        }
        turn += 1;
    }
    hopper::finish_copies();
}

/// Stages the queries of `turn`, which also tells the other warpgroups that its item has been posted.
#[cube]
fn start_item(
    pages: &mut Lookups,
    rings: &Rings,
    turn: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    hopper::sync_producers();
    let item = queue::item(turn, smem, bp);
    pages.request(&item, item.first_tile, args, bp);
    let stage = rings.q.reserve(turn);
    if hopper::uniform(item.tiles) > 0 {
        copy_queries(&item, stage, args, smem, bp);
    }
    rings.q.publish(turn);
}

/// The copy engine moves tiles that are readable throughout; threads gather the others row by row.
#[cube]
fn is_bulk(item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) -> bool {
    if bp.gathers() {
        hopper::uniform(are_readable(item, tile * bp.tiles.keys, bp.tiles.keys, args, bp) as u32) == 1
    } else {
        true.runtime()
    }
}

/// The (first row, panel) of the box that this thread has the copy engine move.
#[cube]
fn own_box(#[comptime] bp: Blueprint) -> (u32, u32) {
    let box_keys = bp.bulk_keys.unwrap();
    // A warp issues its lanes' copies one after another, so neighbouring boxes go to different warps.
    let index = UNIT_POS_X % 32 * 4 + UNIT_POS_X % WARPGROUP / 32;
    (index % (bp.tiles.keys / box_keys) * box_keys, index / (bp.tiles.keys / box_keys))
}

#[cube]
fn look_up(item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) -> Pages {
    let mut key = gathered_key(tile, bp);
    if bp.bulk_keys.is_some() {
        key = select(is_bulk(item, tile, args, bp), tile * bp.tiles.keys + own_box(bp).0, key);
    }
    Pages::look_up(item, key, args, bp)
}

/// Stages the `n`th tile of the item of `turn`.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fill(
    ring: &Ring,
    step: u32,
    pages: &Pages,
    turn: u32,
    n: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    if operand == Operand::Keys || !bp.values_in_keys {
        // Reading the item again is cheaper than the registers that would keep it.
        let item = queue::item(turn, smem, bp);
        let tile = item.first_tile + n;
        let mut gathered = true;
        if bp.bulk_keys.is_some() {
            if is_bulk(&item, tile, args, bp) {
                let (row, panel) = own_box(bp);
                let key = tile * bp.tiles.keys + row;
                let checked = pages.checked(&item, key, 1u32, args, smem, bp);
                let map = if operand == Operand::Keys { args.k_map } else { args.v_map };
                let place = (checked[0], slot_of(key, bp), item.kv_head);
                ring.fill(step, map, row, panel, place, item.streams);
                gathered = false;
            }
        }
        if bp.gathers() {
            if gathered {
                pages.gather(&item, tile, operand, ring.reserve(step), args, smem, bp);
                ring.publish(step);
            }
        }
    }
}
