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

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    // With one stage, the next queries must wait until this item's last scores are in.
    let early_queries = bp.tiles.overlapped && bp.tiles.query_stages > 1;
    let mut turn = 0u32;
    let mut step = 0u32;
    let mut behind = Pages::new(bp);
    let mut pages = Pages::new(bp);
    start_item(&mut pages, rings, turn, args, smem, bp);
    loop {
        let item = queue::item(turn, smem, bp);
        if item.is_end() {
            break;
        }
        let mut ticket = 0u32;
        let drawn_at = item.tiles.max(LEAD + 1) - (LEAD + 1);
        for n in 0..item.tiles {
            let tile = item.first_tile + n;
            let ahead = look_up(&item, tile + 1, args, bp);
            if n == drawn_at {
                ticket = queue::draw(turn, args, smem, bp);
            }
            fill(&rings.k, step, &pages, &item, tile, Operand::Keys, args, smem, bp);
            // Tiles come in the order that consumers free and need them.
            if !bp.tiles.overlapped {
                fill(&rings.v, step, &pages, &item, tile, Operand::Values, args, smem, bp);
            } else if n > 0 {
                fill(&rings.v, step - 1, &behind, &item, tile - 1, Operand::Values, args, smem, bp);
            }
            if n == (drawn_at + 1).min(item.tiles - 1) {
                queue::post_next(turn, ticket, args, smem, bp);
            }
            behind.set(&pages);
            pages.set(&ahead);
            step += 1;
        }
        turn += 1;
        if early_queries {
            start_item(&mut pages, rings, turn, args, smem, bp);
        }
        if bp.tiles.overlapped {
            fill(
                &rings.v,
                step - 1,
                &behind,
                &item,
                item.first_tile + item.tiles - 1,
                Operand::Values,
                args,
                smem,
                bp,
            );
        }
        if !early_queries {
            start_item(&mut pages, rings, turn, args, smem, bp);
        }
    }
    hopper::finish_copies();
}

/// Stages the queries of `turn`, which also tells the other warpgroups that its item has been posted.
#[cube]
fn start_item(
    pages: &mut Pages,
    rings: &Rings,
    turn: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    hopper::sync_producers();
    let item = queue::item(turn, smem, bp);
    pages.set(&look_up(&item, item.first_tile, args, bp));
    let stage = rings.q.reserve(turn);
    if !item.is_end() {
        copy_queries(&item, stage, args, smem, bp);
    }
    rings.q.publish(turn);
}

/// The copy engine moves tiles that are readable throughout; threads gather the others row by row.
#[cube]
fn is_bulk(item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) -> bool {
    if bp.gathers() {
        are_readable(item, tile * bp.tiles.keys, bp.tiles.keys, args, bp)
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

#[cube]
#[allow(clippy::too_many_arguments)]
fn fill(
    ring: &Ring,
    step: u32,
    pages: &Pages,
    item: &Item,
    tile: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    if operand == Operand::Keys || !bp.values_in_keys {
        let mut gathered = true;
        if bp.bulk_keys.is_some() {
            if is_bulk(item, tile, args, bp) {
                let (row, panel) = own_box(bp);
                let key = tile * bp.tiles.keys + row;
                let checked = pages.checked(item, key, 1u32, args, bp);
                let map = if operand == Operand::Keys { args.k_map } else { args.v_map };
                ring.fill(step, map, row, panel, (checked[0], slot_of(key, bp), item.kv_head));
                gathered = false;
            }
        }
        if bp.gathers() {
            if gathered {
                pages.gather(item, tile, operand, ring.reserve(step), args, smem, bp);
                ring.publish(step);
            }
        }
    }
}
