//! Threads copy a tile, row by row.
//!
//! Rows that must not be read arrive as zeros: masking a score is not enough, since 0 x NaN is NaN.

use super::address::{Pages, are_readable, gathered_key, slot_of};
use super::cursor::Cursor;
use super::owner::Owner;
use super::piece::{Row, copy_row};
use crate::abi::{Args, Item, NOWHERE, Strides};
use crate::chip::{self, Block};
use crate::layout::{Operand, Place, Smem, ThreadMap, Tile};
use cubecl::prelude::*;

#[cube]
fn strides(#[comptime] operand: Operand, args: &Args) -> &Strides {
    match operand {
        Operand::Queries => &args.scalars.q,
        Operand::QueryRope => &args.scalars.q_rope,
        Operand::Keys => &args.scalars.k,
        Operand::Values => &args.scalars.v,
    }
}

/// Rows past the item's keep whatever they held: no row affects another, and theirs are never written.
#[cube]
pub fn copy_queries(item: &Item, tile: &Tile, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let problem = comptime![args.problem];
    let (first, rope) = tile.split(problem.head_size - problem.rope_size, Operand::QueryRope);
    for pass in 0..(item.rows - 1) / comptime![ThreadMap::copying(first.ty).pass_rows] + 1 {
        copy_query(item, &Place::copying(&first, pass), args, smem, block);
        if problem.rope_size > 0 {
            copy_query(item, &Place::copying(&rope, pass), args, smem, block);
        }
    }
}

#[cube]
fn copy_query(item: &Item, to: &Place, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let start = Owner::of(item, to.row, args, block).offset(strides(to.ty.operand, args));
    copy_row(Row { start, slot: 0u32, live: to.row < item.rows }, to, args, smem, block.arch);
}

/// Copies this loader's rows of the keys or values of `from`.
#[cube]
pub fn gather(
    item: &Item,
    from: &Cursor,
    pages: &Pages,
    tile: &Tile,
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (map, sharers) = comptime![(ThreadMap::copying(tile.ty), pages.lookups.sharers)];
    let (first_key, strides) = (from.first_key(), strides(tile.ty.operand, args));
    let may_be_one_run = comptime![args.problem.paging.is_none() && block.tma_keys.is_none()];
    let is_one_run =
        if may_be_one_run { are_readable(item, first_key, block.tiles.keys, args) } else { false.runtime() };
    if is_one_run {
        // Rows that need no checks, a fixed step apart, take a quarter of the instructions.
        let first = strides.offset(item.request, first_key + Place::copying(tile, 0u32).row, item.kv_head);
        #[unroll]
        for pass in 0..map.passes() {
            let start = first + strides.offset(0u32, pass * map.pass_rows, 0u32);
            copy_row(
                Row { start, slot: 0u32, live: true },
                &Place::copying(tile, pass),
                args,
                smem,
                block.arch,
            );
        }
    } else {
        let pages = pages.checked(item, gathered_key(from, args, block), pages.lookups.count, args, smem);
        #[unroll]
        for pass in 0..map.passes() {
            let own = pages[(pass / sharers) as usize];
            let page = if sharers > 1 { chip::broadcast(own, pass % sharers, sharers) } else { own };
            let to = Place::copying(tile, pass);
            let (slot, live) = (slot_of(first_key + to.row, args), page != NOWHERE);
            let start = select(live, strides.offset(page, slot, item.kv_head), 0usize);
            copy_row(Row { start, slot, live }, &to, args, smem, block.arch);
        }
    }
}
