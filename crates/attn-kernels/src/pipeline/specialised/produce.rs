//! The producers' loop.

use super::prefetch;
use super::rings::Rings;
use crate::abi::{Args, Item};
use crate::chip::{self, Block, Ring, WARPGROUP, uniform};
use crate::kv::{
    Cursor, Pages, are_readable, copy_queries, copy_scales, gather, gather_scales, gathered_key, parts_of,
    slot_of,
};
use crate::layout::{Operand, Smem};
use crate::pipeline::queue;
use cubecl::prelude::*;

/// How many tiles before its last an item draws the next. Later keeps blocks better balanced, but the round
/// trips for the ticket, the item and its queries must be hidden.
const LEAD: u32 = 3;

/// Page ids, in batches of tiles. A lookup takes as long as the copies ahead of it, so the batch bounds how
/// many tiles can be in flight.
#[derive(CubeType)]
struct Lookahead {
    previous: Pages,
    ready: Sequence<Pages>,
    requested: Sequence<Pages>,
}

#[cube]
impl Lookahead {
    fn new(args: &Args, #[comptime] block: Block) -> Lookahead {
        let (mut ready, mut requested) = (Sequence::<Pages>::new(), Sequence::<Pages>::new());
        #[unroll]
        for _ in 0..comptime![if block.has_spare_registers() || block.widens_late() { 4u32 } else { 1u32 }] {
            ready.push(Pages::new(args, block));
            requested.push(Pages::new(args, block));
        }
        Lookahead { previous: Pages::new(args, block), ready, requested }
    }

    fn request(&mut self, item: &Item, first: u32, args: &Args, #[comptime] block: Block) {
        #[unroll]
        for i in 0..self.requested.len() {
            self.requested.index_mut(i).set(&look_up(
                item,
                &Cursor::at(item, first + i as u32, args, block),
                args,
                block,
            ));
        }
    }

    /// Moves on to an item's `n`th tile.
    fn advance(&mut self, item: &Item, n: u32, args: &Args, #[comptime] block: Block) {
        let batch = self.ready.len();
        if n % batch as u32 == 0 {
            #[unroll]
            for i in 0..batch {
                self.ready.index_mut(i).set(self.requested.index(i));
            }
            self.request(item, n + batch as u32, args, block);
        } else {
            #[unroll]
            for i in 1..batch {
                let mut next = Pages::new(args, block);
                next.set(self.ready.index(i));
                self.ready.index_mut(i - 1).set(&next);
            }
        }
    }

    /// Those of the tile after the `n`th, which is the latest.
    fn next(&self, n: u32, args: &Args, #[comptime] block: Block) -> Pages {
        let (batch, mut next) = (self.ready.len(), Pages::new(args, block));
        next.set(self.ready.index(comptime![1 % batch]));
        if (n + 1) % batch as u32 == 0 {
            next.set(self.requested.index(0usize));
        }
        next
    }

    fn latest(&self) -> &Pages {
        self.ready.index(0usize)
    }
}

#[cube]
pub fn run(rings: &Rings, args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    // With one stage, the next queries must wait until this item's last scores are in.
    let early_queries = block.tiles.overlapped && block.tiles.query_stages > 1;
    let mut turn = 0u32;
    let mut step = 0u32;
    let mut pages = Lookahead::new(args, block);
    queue::open_first(args, smem, block);
    start_item(&mut pages, rings, turn, args, smem);
    loop {
        let tiles = uniform(queue::item(turn, smem, block).tiles);
        if tiles == 0 {
            break;
        }
        let mut ticket = 0u32;
        let drawn_at = tiles.max(LEAD + 1) - (LEAD + 1);
        for n in 0..tiles {
            pages.advance(&queue::item(turn, smem, block), n, args, block);
            if n == drawn_at {
                ticket = queue::draw(turn, 0u32, args, smem, block);
            }
            fill(&rings.k, step, pages.latest(), (turn, n), args, smem, block);
            if comptime![block.scatters && block.widens_late()] {
                if n + 1 < tiles {
                    prefetch::listed_rows(
                        &queue::item(turn, smem, block),
                        &pages.next(n, args, block),
                        args,
                        block,
                    );
                }
            }
            // Tiles come in the order that consumers free and need them.
            if block.tiles.overlapped {
                if n > 0 {
                    fill(&rings.v, step - 1, &pages.previous, (turn, n - 1), args, smem, block);
                }
            } else if block.has_values() {
                fill(&rings.v, step, pages.latest(), (turn, n), args, smem, block);
            }
            if n == (drawn_at + 1).min(tiles - 1) {
                queue::post_next(turn, ticket, args, smem, block);
            }
            pages.previous.set(pages.ready.index(0usize));
            step += 1;
        }
        if early_queries {
            start_item(&mut pages, rings, turn + 1, args, smem);
        }
        if block.tiles.overlapped {
            fill(&rings.v, step - 1, &pages.previous, (turn, tiles - 1), args, smem, block);
        }
        if !early_queries {
            start_item(&mut pages, rings, turn + 1, args, smem);
        }
        turn += 1;
    }
    chip::finish_copies();
}

/// Stages the queries of `turn`, which also tells the other warpgroups that its item has been posted.
#[cube]
fn start_item(pages: &mut Lookahead, rings: &Rings, turn: u32, args: &Args, smem: &mut Smem) {
    let block = comptime![rings.block];
    chip::sync_producers();
    let item = queue::item(turn, smem, block);
    pages.request(&item, 0u32, args, block);
    let tile = rings.q.reserve(turn);
    if uniform(item.tiles) > 0 {
        copy_queries(&item, &tile, args, smem, block);
    }
    rings.q.publish(turn);
}

/// TMA moves tiles that are readable throughout; threads gather the others row by row.
#[cube]
fn goes_by_tma(item: &Item, tile: &Cursor, args: &Args, #[comptime] block: Block) -> bool {
    if block.gathers {
        uniform(are_readable(item, tile.first_key(), block.tiles.keys, args) as u32) == 1
    } else {
        true.runtime()
    }
}

/// The (first row, panel) of the box that this thread has TMA move.
#[cube]
fn own_box(#[comptime] block: Block) -> (u32, u32) {
    let box_keys = block.tma_keys.unwrap();
    // A warp issues its lanes' copies one after another, so neighbouring boxes go to different warps.
    let index = UNIT_POS_X % 32 * 4 + UNIT_POS_X % WARPGROUP / 32;
    (index % (block.tiles.keys / box_keys) * box_keys, index / (block.tiles.keys / box_keys))
}

#[cube]
fn look_up(item: &Item, tile: &Cursor, args: &Args, #[comptime] block: Block) -> Pages {
    let mut key = gathered_key(tile, args, block);
    if block.tma_keys.is_some() {
        key = select(goes_by_tma(item, tile, args, block), tile.first_key() + own_box(block).0, key);
    }
    Pages::look_up(item, key, args, block)
}

/// Stages one tile, given as (the turn of its item, its number in that).
#[cube]
fn fill(
    ring: &Ring,
    step: u32,
    pages: &Pages,
    at: (u32, u32),
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let item = queue::item(at.0, smem, block);
    let tile = Cursor::at(&item, at.1, args, block);
    let has_scales = comptime![block.token_scales.is_some() && ring.stages.ty.operand == Operand::Keys];
    let mut gathered = true;
    if block.tma_keys.is_some() {
        if goes_by_tma(&item, &tile, args, block) {
            let (row, panel) = own_box(block);
            let key = tile.first_key() + row;
            let checked = pages.checked(&item, key, 1u32, args, smem);
            let (place, stage) = ((checked[0], slot_of(&item, key, args), item.kv_head), ring.reserve(step));
            if has_scales {
                copy_box_scales(step, place, args, smem, block);
                ring.include_copies(step);
            }
            ring.fill(
                step,
                &parts_of(&stage, block),
                (args.k_map, args.second_map),
                (row, panel),
                place,
                item.streams,
            );
            gathered = false;
        }
    }
    if block.gathers {
        if gathered {
            gather(&item, &tile, pages, &ring.reserve(step), args, smem, block);
            if has_scales {
                gather_scales(&item, &tile, pages, step, args, smem, block);
            }
            ring.publish(step);
        }
    }
}

/// The threads that have a box's page, and its (page, slot, head) as their `place`, take turns at its keys' scales.
#[cube]
fn copy_box_scales(
    step: u32,
    place: (u32, u32, u32),
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let box_keys = block.tma_keys.unwrap();
    let sharers = comptime![WARPGROUP / (block.tiles.keys / box_keys)];
    let (row, rank) = own_box(block);
    #[unroll]
    for round in 0..box_keys.div_ceil(sharers) {
        let key = rank + round * sharers;
        if rank < sharers && key < box_keys {
            copy_scales(step, row + key, (place.0, place.1 + key, place.2), args, smem, block);
        }
    }
}
