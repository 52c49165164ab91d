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

/// [`gather`] in a quarter of the instructions, for a tile that is readable throughout and whose pages exist. They must
/// be dense or scalar.
#[cube]
pub fn gather_plain(
    item: &Item,
    from: &Cursor,
    pages: &Pages,
    tile: &Tile,
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let map = comptime![ThreadMap::copying(tile.ty)];
    let strides = strides(tile.ty.operand, args);
    let first = strides.offset(item.request, from.first_key() + Place::copying(tile, 0u32).row, item.kv_head);
    #[unroll]
    for pass in 0..map.passes() {
        let to = Place::copying(tile, pass);
        let slot = slot_of(from.first_key() + to.row, args);
        let start = if comptime![pages.lookups.are_scalar] {
            strides.offset(pages.ids[pass as usize], slot, item.kv_head)
        } else {
            first + strides.offset(0u32, pass * map.pass_rows, 0u32)
        };
        copy_row(Row { start, slot, live: true }, &to, args, smem, block.arch);
    }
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
    let is_plain = if comptime![args.problem.paging.is_none() && block.tma_keys.is_none()] {
        are_readable(item, first_key, block.tiles.keys, args)
    } else if comptime![pages.lookups.are_scalar && !tile.ty.is_held] {
        are_readable(item, first_key, block.tiles.keys, args) & (pages.highest() < args.scalars.pages)
    } else {
        false.runtime()
    };
    if is_plain {
        gather_plain(item, from, pages, tile, args, smem, block);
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
