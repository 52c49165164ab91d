//! Every thread both copies and computes. Each product runs while the next operand is in flight.

use super::queue;
use crate::abi::{Args, Item};
use crate::algorithm::Attention;
use crate::chip::{self, Block};
use crate::kv::{Cursor, Pages, copy_queries, expand_tile, gather, gathered_key, hold_queries, land_tile};
use crate::layout::{Operand, Smem, Stages, Tile, warp_row};
use cubecl::prelude::*;

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] block: Block) {
    let mut turn = 0u32;
    let mut ticket = CUBE_POS_X - CUBE_COUNT_X;
    loop {
        sync_cube();
        let item = queue::uniform_item(turn, smem, block);
        if item.is_end() {
            break;
        }
        let mut attention = Attention::new(args, block);
        walk(&mut attention, &item, turn, args, smem, block);
        ticket = queue::draw(turn, ticket, args, smem, block);
        queue::post_next(turn, ticket, args, smem, block);
        attention.finish(&queue::uniform_item(turn, smem, block), args, smem);
        turn += 1;
    }
    chip::report_cut_loops(&args.slices.status, block.arch);
}

#[cube]
fn walk(
    attention: &mut Attention,
    item: &Item,
    turn: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (keys, values, stages) = (block.keys, block.values, block.tiles.stages);
    let q = Tile::staged(0u32, block.queries);
    let mut copies = Copies::start(item, turn, args, block);
    if block.queries.ty.is_held {
        hold_queries(item, &q, args, smem, block);
    } else {
        copy_queries(item, &q, args, smem, block);
    }
    for n in 0..stages {
        copies.fetch(keys, n, args, smem);
        if block.has_values() {
            if n + comptime![u32::from(!keys.ty.is_held)] < stages {
                copies.fetch(values, n, args, smem);
            }
        }
    }

    // A decode in a batch of prefills has rows for one warp only.
    let may_idle = block.arch.has_independent_warps && block.warps.down > 1;
    let busy = if may_idle {
        chip::same_for_warp(warp_row(block.warps), block.arch) < item.rows
    } else {
        true.runtime()
    };
    for n in 0..item.tiles {
        copies.receive(keys, n, item, args, smem);
        if block.queries.ty.expands_late() && !block.queries.ty.is_held {
            if n == 0 {
                expand_tile(&q, smem, block);
                sync_cube();
            }
        }
        if block.has_values() {
            copies.refill(values, n + (stages - 1), args, smem);
        }
        if busy {
            attention.qk(&q, &Tile::staged(n, keys), smem);
        }
        if block.has_values() {
            copies.receive(values, n, item, args, smem);
            copies.refill(keys, n + stages, args, smem);
        }
        if busy {
            attention.update_softmax(&queue::item(turn, smem, block), n, args, smem);
            attention.round_probs();
            attention.rescale(n, smem);
            attention.pv(&Tile::staged(n, values), smem);
        }
        if !block.has_values() {
            sync_cube();
            copies.refill(keys, n + stages, args, smem);
        }
    }
}

/// The copies of one item's keys and values.
#[derive(CubeType)]
struct Copies {
    turn: u32,
    /// The pages of the latest keys, which their values share, and of the next.
    latest: Pages,
    next: Pages,
    #[cube(comptime)]
    block: Block,
}

#[cube]
impl Copies {
    fn start(item: &Item, turn: u32, args: &Args, #[comptime] block: Block) -> Copies {
        let next =
            Pages::look_up(item, gathered_key(&Cursor::at(item, 0u32, block), args, block), args, block);
        Copies { turn, latest: Pages::new(args, block), next, block }
    }

    /// Starts the copy of the `n`th tile. A group is closed even past the last, so that waits can count groups.
    fn fetch(&mut self, #[comptime] stages: Stages, n: u32, args: &Args, smem: &mut Smem) {
        let block = comptime![self.block];
        let item = queue::item(self.turn, smem, block);
        // The compiler counts held loads, and can leave them in flight only if none is skipped. So the last tile repeats.
        let n = if stages.ty.is_held { n.min(item.tiles - 1) } else { n };
        let exists = if stages.ty.is_held { true.runtime() } else { n < item.tiles };
        if exists {
            let tile = Cursor::at(&item, n, block);
            if !block.arch.looks_ahead {
                self.latest.set(&Pages::look_up(&item, gathered_key(&tile, args, block), args, block));
            } else if stages.ty.operand == Operand::Keys {
                self.latest.set(&self.next);
                self.next.set(&Pages::look_up(
                    &item,
                    gathered_key(&Cursor::at(&item, n + 1, block), args, block),
                    args,
                    block,
                ));
            }
            gather(&item, &tile, &self.latest, &Tile::staged(n, stages), args, smem, block);
        }
        chip::commit_copies(block.arch);
    }

    /// The same, into a stage that has become free. Held pieces have not waited for that.
    fn refill(&mut self, #[comptime] stages: Stages, n: u32, args: &Args, smem: &mut Smem) {
        if !stages.ty.is_held {
            self.fetch(stages, n, args, smem);
        }
    }

    /// Waits until every thread can read the `n`th tile.
    fn receive(&mut self, #[comptime] stages: Stages, n: u32, item: &Item, args: &Args, smem: &mut Smem) {
        if stages.ty.is_held {
            land_tile(&Tile::staged(n, stages), smem, comptime![self.block.arch]);
            self.fetch(stages, n + 1, args, smem);
        }
        chip::await_copies(n + stages.count <= item.tiles, self.block);
        if stages.ty.expands_late() {
            sync_cube();
            expand_tile(&Tile::staged(n, stages), smem, self.block);
        }
        sync_cube();
    }
}
