//! Every thread both copies and computes. Each product runs while the next operand is in flight.

use crate::arch::tile::{Smem, stage_of};
use crate::arch::{self, fragment::warp_row};
use crate::attention::piece::expand_tile;
use crate::attention::source::{Operand, Pages, copy_queries, gathered_key};
use crate::attention::{Attention, args::Args};
use crate::blueprint::Blueprint;
use crate::schedule::{Item, queue};
use cubecl::prelude::*;

#[cube]
pub fn run(args: &mut Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let mut turn = 0u32;
    let mut ticket = CUBE_POS_X - CUBE_COUNT_X;
    loop {
        sync_cube();
        let item = queue::uniform_item(turn, smem, bp);
        if item.is_end() {
            break;
        }
        let mut attention = Attention::new(bp);
        walk(&mut attention, &item, turn, args, smem, bp);
        ticket = queue::draw(turn, ticket, args, smem, bp);
        queue::post_next(turn, ticket, args, smem, bp);
        attention.finish(&queue::uniform_item(turn, smem, bp), args, smem, bp);
        turn += 1;
    }
    arch::report_cut_loops(&args.slices.status, bp.arch);
}

/// The pages of the latest keys, which their values share, and of the next.
#[derive(CubeType)]
struct Lookups {
    latest: Pages,
    next: Pages,
}

/// Starts the copy of an item's `step`th keys or values. A group is closed even past the last tile, so
/// that waits can count groups.
#[cube]
fn fetch(
    pages: &mut Lookups,
    turn: u32,
    step: u32,
    #[comptime] operand: Operand,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let item = queue::item(turn, smem, bp);
    if step < item.tiles {
        let tile = item.first_tile + step;
        if !bp.arch.looks_ahead() {
            pages.latest.set(&Pages::look_up(&item, gathered_key(tile, bp), args, bp));
        } else if operand == Operand::Keys {
            pages.latest.set(&pages.next);
            pages.next.set(&Pages::look_up(&item, gathered_key(tile + 1, bp), args, bp));
        }
        pages.latest.gather(&item, tile, operand, stage_of(step, operand.stages(bp)), args, smem, bp);
    }
    arch::commit_copies(bp.arch);
}

/// Waits until every thread can read an item's `step`th keys or values.
#[cube]
fn receive(step: u32, tiles: u32, #[comptime] operand: Operand, smem: &mut Smem, #[comptime] bp: Blueprint) {
    arch::await_copies(step + bp.tiles.stages <= tiles, bp);
    if bp.expands_late() {
        sync_cube();
        expand_tile(stage_of(step, operand.stages(bp)), smem, operand.stages(bp), bp);
    }
    sync_cube();
}

#[cube]
fn walk(
    attention: &mut Attention,
    item: &Item,
    turn: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let stages = bp.tiles.stages;
    let separate = !bp.values_in_keys;
    let q = bp.queries().first;
    let next = Pages::look_up(item, gathered_key(item.first_tile, bp), args, bp);
    let mut pages = Lookups { latest: Pages::new(bp), next };
    copy_queries(item, q, args, smem, bp);
    for step in 0..stages {
        fetch(&mut pages, turn, step, Operand::Keys, args, smem, bp);
        if separate {
            if step + 1 < stages {
                fetch(&mut pages, turn, step, Operand::Values, args, smem, bp);
            }
        }
    }

    // A decode in a batch of prefills has rows for one warp only.
    let may_idle = bp.arch.has_independent_warps() && bp.row_warps() > 1;
    let busy = if may_idle { arch::same_for_warp(warp_row(bp), bp.arch) < item.rows } else { true.runtime() };
    for step in 0..item.tiles {
        receive(step, item.tiles, Operand::Keys, smem, bp);
        if separate {
            fetch(&mut pages, turn, step + (stages - 1), Operand::Values, args, smem, bp);
        }
        if busy {
            arch::scores(&mut attention.scores, smem, q, stage_of(step, bp.keys()), bp);
        }
        if separate {
            receive(step, item.tiles, Operand::Values, smem, bp);
            fetch(&mut pages, turn, step + stages, Operand::Keys, args, smem, bp);
        }
        if busy {
            // Reading the item again is cheaper than the registers that would keep it.
            let item = queue::item(turn, smem, bp);
            attention.weigh(&item, item.first_tile + step, args, smem, bp);
            attention.round_weights(bp);
            attention.rescale();
            arch::values(&mut attention.sums, &attention.weights, smem, stage_of(step, bp.values()), bp);
        }
        if !separate {
            sync_cube();
            fetch(&mut pages, turn, step + stages, Operand::Keys, args, smem, bp);
        }
    }
}
