//! The producers' loop.

use super::Rings;
use crate::arch::hopper::{self, Ring, WARPGROUP};
use crate::arch::tile::Smem;
use crate::attention::args::Args;
use crate::attention::source::{KeyRows, Operand, are_readable, copy_queries, find_pages, slot_of};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

/// How many tiles before its end an item draws the next. Later keeps blocks better balanced, but the round
/// trips for the ticket and the queries must be hidden.
const LEAD: u32 = 3;

#[cube]
pub fn run(rings: &Rings, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    // With one stage, the next queries must wait until this item's last scores are in.
    let early_queries = bp.tiles.query_stages > 1 || bp.tiles.held_queries;
    let mut turn = 0u32;
    let mut step = 0u32;
    stage_queries(rings, turn, args, smem, bp);
    loop {
        let item = queue::item(turn, smem, bp);
        if item.is_end() {
            break;
        }
        // Keys run a tile ahead of values, in the order that consumers free and need them.
        for n in 0..item.tiles {
            fill(&rings.k, &item, n, step, Operand::Keys, args, smem, bp);
            if n > 0 {
                fill(&rings.v, &item, n - 1, step, Operand::Values, args, smem, bp);
            }
            if n == (item.tiles.max(LEAD + 1) - LEAD).min(item.tiles - 1) {
                queue::post_next(turn, args, smem, bp);
            }
        }
        turn += 1;
        if early_queries {
            hopper::sync_producers();
            stage_queries(rings, turn, args, smem, bp);
        }
        fill(&rings.v, &item, item.tiles - 1, step, Operand::Values, args, smem, bp);
        if !early_queries {
            hopper::sync_producers();
            stage_queries(rings, turn, args, smem, bp);
        }
        step += item.tiles;
    }
    hopper::finish_copies();
}

/// This also tells the other warpgroups that the item of `turn` has been posted.
#[cube]
fn stage_queries(rings: &Rings, turn: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let item = queue::item(turn, smem, bp);
    let stage = rings.q.reserve(turn);
    if !item.is_end() {
        copy_queries(&item, stage, args, smem, bp);
    }
    rings.q.publish(turn);
}

/// Stages an item's `n`th tile. The copy engine moves those that are readable throughout; threads gather the
/// others row by row.
#[cube]
#[allow(clippy::too_many_arguments)]
fn fill(
    ring: &Ring,
    item: &Item,
    n: u32,
    first_step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let (tile, step) = (item.first_tile + n, first_step + n);
    if operand == Operand::Keys || !bp.values_in_keys {
        if !bp.gathers() {
            bulk_copy(ring, item, tile, step, operand, args, bp);
        } else if bp.bulk_keys.is_none() {
            gather(ring, KeyRows::find(item, tile, args, bp), step, operand, args, smem, bp);
        } else if are_readable(item, tile * bp.tiles.keys, bp.tiles.keys, args, bp) {
            bulk_copy(ring, item, tile, step, operand, args, bp);
        } else {
            gather(ring, KeyRows::find(item, tile, args, bp), step, operand, args, smem, bp);
        }
    }
}

#[cube]
fn gather(
    ring: &Ring,
    rows: KeyRows,
    step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    rows.copy(operand, ring.reserve(step), args, smem, bp);
    ring.publish(step);
}

#[cube]
fn bulk_copy(
    ring: &Ring,
    item: &Item,
    tile: u32,
    step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    #[comptime] bp: Blueprint,
) {
    let box_keys = bp.bulk_keys.unwrap();
    let boxes = bp.tiles.keys / box_keys;
    // A warp issues its lanes' copies one after another, so neighbouring boxes go to different warps.
    let index = UNIT_POS_X % 32 * 4 + UNIT_POS_X % WARPGROUP / 32;
    let row = index % boxes * box_keys;
    let key = tile * bp.tiles.keys + row;
    let pages = find_pages(item, key, 1u32, 0u32, args, bp);
    let map = if operand == Operand::Keys { args.k_map } else { args.v_map };
    ring.fill(step, map, row, index / boxes, (pages[0], slot_of(key, bp), item.kv_head));
}
