//! Threads copy a tile, row by row.
//!
//! Rows that must not be read arrive as zeros: masking a score is not enough, since 0 x NaN is NaN.

use super::address::{Pages, are_readable, gathered_key, only_page, slot_of};
use super::cursor::Cursor;
use super::owner::Owner;
use super::piece::{Row, copy_row, parts_of};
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
        _ => &args.scalars.second,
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

/// [`gather`] in a quarter of the instructions, for a tile that is readable throughout and whose pages exist. Loaders must
/// not share their lookups.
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
    let parts = parts_of(tile, block);
    let first_slot = slot_of(item, from.first_key() + Place::copying(tile, 0u32).row, args);
    #[unroll]
    for n in 0..parts.len() {
        let part = parts.index(n);
        let strides = strides(part.ty.operand, args);
        let first = strides.offset(only_page(item, args), first_slot, item.kv_head);
        #[unroll]
        for pass in 0..map.passes() {
            let to = Place::copying(part, pass);
            let slot = slot_of(item, from.first_key() + to.row, args);
            let start = if comptime![args.problem.paging.is_some()] {
                strides.offset(pages.ids[pass as usize], slot, item.kv_head)
            } else {
                first + strides.offset(0u32, pass * map.pass_rows, 0u32)
            };
            copy_row(Row { start, slot, live: true }, &to, args, smem, block.arch);
        }
    }
}

/// What the loader that has looked up a `pass` has, of those that share their rows.
#[cube]
fn of_sharer(own: u32, #[comptime] pass: u32, #[comptime] sharers: u32) -> u32 {
    if sharers > 1 { chip::broadcast(own, pass % sharers, sharers) } else { own }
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
    let (first_key, parts) = (from.first_key(), parts_of(tile, block));
    let has_one_page = comptime![args.problem.paging.is_none() && block.tma_keys.is_none()];
    // AMD's compiler cannot count held loads that lie in a branch. NVIDIA's Vulkan driver delays those that do not.
    let is_plain = if block.scatters {
        false.runtime()
    } else if comptime![has_one_page && !args.problem.is_offset] {
        are_readable(item, first_key, block.tiles.keys, args)
    } else if comptime![
        has_one_page || if tile.ty.is_held { block.arch.looks_ahead } else { pages.lookups.are_scalar }
    ] {
        are_readable(item, first_key, block.tiles.keys, args) & (pages.highest() < args.scalars.pages)
    } else {
        false.runtime()
    };
    if is_plain {
        gather_plain(item, from, pages, tile, args, smem, block);
    } else {
        let ids = pages.checked(item, gathered_key(from, args, block), pages.lookups.count, args, smem);
        #[unroll]
        for pass in 0..map.passes() {
            let page = of_sharer(ids[(pass / sharers) as usize], pass, sharers);
            let key = if block.scatters {
                of_sharer(pages.key(0u32, pass / sharers), pass, sharers)
            } else {
                first_key + Place::copying(parts.index(0usize), pass).row
            };
            #[unroll]
            for n in 0..parts.len() {
                let to = Place::copying(parts.index(n), pass);
                let (slot, live) = (slot_of(item, key, args), page != NOWHERE);
                let start =
                    select(live, strides(to.ty.operand, args).offset(page, slot, item.kv_head), 0usize);
                copy_row(Row { start, slot, live }, &to, args, smem, block.arch);
            }
        }
    }
}
