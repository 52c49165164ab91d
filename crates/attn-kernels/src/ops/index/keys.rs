//! How a tile of keys and their scales are fetched.

use super::blueprint::IndexArgs;
use super::run::Run;
use crate::abi::{NOWHERE, QueryWords, report};
use crate::chip::{self, Block};
use crate::kv::{Row, copy_pieces, hold_row};
use crate::layout::{Place, Smem, ThreadMap, Tile, copied_row, lane_row, part};
use attn_spec::Status;
use cubecl::prelude::*;

pub const NAN: u32 = 0x7fc0_0000;

/// Partners divide the rows whose scores they write. A lane has so many.
pub fn own_rows(block: Block) -> usize {
    block.warps.fragment.rows.div_ceil(block.warps.fragment.partners as usize)
}

#[cube]
pub fn own_row(#[comptime] i: usize, #[comptime] block: Block) -> u32 {
    let fragment = comptime![block.warps.fragment];
    lane_row(i * fragment.partners as usize, block.warps)
        + part(block.warps) % fragment.rows as u32 * fragment.row_stride()
}

/// The page ids of one tile: those of a lane's rows, then of the rows that it copies; or just one, if they are all the same.
#[cube]
pub fn look_up(run: &Run, tile: u32, args: &IndexArgs, #[comptime] block: Block) -> Array<u32> {
    let (ty, own) = comptime![(block.queries.ty, own_rows(block))];
    let copied = comptime![if ty.is_held { 0 } else { ThreadMap::copying(ty).passes() as usize }];
    let count = comptime![if args.bp.has_whole_tiles() { 1 } else { own + copied }];
    let mut pages = Array::<u32>::new(count);
    #[unroll]
    for i in 0..count {
        let row = if comptime![args.bp.has_whole_tiles()] {
            0u32.runtime()
        } else if comptime![i < own] {
            own_row(i, block)
        } else {
            copied_row(UNIT_POS_X, comptime![(i - own) as u32].runtime(), ty)
        };
        pages[i] = run.page_of(tile * ty.rows + row, args);
    }
    pages
}

/// Starts to fetch a tile of keys, and gives the scales of a lane's own. Those of a bad page are NaN.
#[cube]
pub fn fetch(
    run: &Run,
    tile: u32,
    pages: &Array<u32>,
    args: &IndexArgs,
    smem: &mut Smem,
    #[comptime] block: Block,
) -> Array<u32> {
    let mut scales = Array::<u32>::new(comptime![own_rows(block)]);
    if comptime![args.bp.page_size.is_none() || !args.bp.has_whole_tiles() || block.queries.ty.is_held] {
        fetch_rows(run, tile, pages, &mut scales, args, smem, block);
    } else if pages[0] < args.scalars.pages {
        fetch_whole(run, tile, pages[0], &mut scales, args, smem, block);
    } else {
        report(&args.slices.status, Status::BAD_PAGE);
        #[unroll]
        for i in 0..scales.len() {
            scales[i] = NAN;
        }
    }
    chip::commit_copies(block.arch);
    scales
}

/// For a tile that is all in one `page`. Rows past the run's keys may hold anything, as their scores are not written.
#[cube]
fn fetch_whole(
    run: &Run,
    tile: u32,
    page: u32,
    scales: &mut Array<u32>,
    args: &IndexArgs,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (map, view) = (comptime![ThreadMap::copying(block.queries.ty)], args.views.index(1usize));
    let (stage, slot) = (Tile::staged(tile, block.queries), run.slot_of(tile * block.tiles.rows, args));
    #[unroll]
    for i in 0..scales.len() {
        scales[i] = view.words[view.row(page, slot + own_row(i, block), 0u32)];
    }
    let first = args.scalars.k.offset(page, slot + Place::copying(&stage, 0u32).row, 0u32);
    #[unroll]
    for pass in 0..comptime![map.passes()] {
        let row = Row {
            start: first + args.scalars.k.offset(0u32, pass * comptime![map.pass_rows], 0u32),
            slot: 0u32,
            live: true,
        };
        copy_pieces::<QueryWords>(
            &args.slices.k,
            0u32,
            row,
            &Place::copying(&stage, pass),
            &args.slices.table,
            smem,
            block.arch,
        );
    }
}

#[cube]
fn fetch_rows(
    run: &Run,
    tile: u32,
    pages: &Array<u32>,
    scales: &mut Array<u32>,
    args: &IndexArgs,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (ty, own) = comptime![(block.queries.ty, own_rows(block))];
    let last = pages.len().comptime() - 1;
    let (stage, first) = (Tile::staged(tile, block.queries), tile * ty.rows);
    #[unroll]
    for i in 0..own {
        let key = first + own_row(i, block);
        let (page, slot, view) = (
            run.checked(pages[comptime![i.min(last)]], key, args),
            run.slot_of(key, args),
            args.views.index(1usize),
        );
        scales[i] = NAN;
        if page != NOWHERE {
            scales[i] = view.words[view.row(page, slot, 0u32)];
        } else if key < run.keys {
            report(&args.slices.status, Status::BAD_PAGE);
        }
        if ty.is_held {
            hold_row(
                &args.slices.k,
                select(page != NOWHERE, args.scalars.k.offset(page, slot, 0u32), 0usize),
                0u32,
                &stage,
                smem,
                block,
            );
        }
    }
    #[unroll]
    for pass in 0..comptime![if ty.is_held { 0 } else { ThreadMap::copying(ty).passes() }] {
        let to = Place::copying(&stage, pass);
        let page = run.checked(pages[comptime![(own + pass as usize).min(last)]], first + to.row, args);
        let start = select(
            page != NOWHERE,
            args.scalars.k.offset(page, run.slot_of(first + to.row, args), 0u32),
            0usize,
        );
        let row = Row { start, slot: 0u32, live: page != NOWHERE };
        copy_pieces::<QueryWords>(&args.slices.k, 0u32, row, &to, &args.slices.table, smem, block.arch);
    }
}
