//! From a key's number to its address, and from global memory to a tile.
//!
//! Eight neighbouring loaders copy a row. Rows that must not be read arrive as zeros: masking a score is
//! not enough, since 0 x NaN is NaN.

use super::args::{Args, CacheWords, QueryWords, Strides};
use crate::arch::tile::{Smem, swizzle};
use crate::arch::{self};
use crate::blueprint::{Blueprint, Stages};
use crate::schedule::Item;
use crate::signature::{NOWHERE, chunk_of, index_at, report};
use attn_spec::Status;
use cubecl::prelude::*;

/// The row of a tile that this thread helps to copy in a pass.
#[cube]
fn loader_row(pass: u32, #[comptime] bp: Blueprint) -> u32 {
    UNIT_POS_X % bp.loaders() / 8 + pass * (bp.loaders() / 8)
}

/// A row of an operand in global memory. One that is not `live` must still have an `offset` in range.
#[derive(CubeType)]
struct Row {
    offset: usize,
    live: bool,
}

#[cube]
fn copy_row<N: Size>(
    source: &[Vector<u32, N>],
    from: Row,
    smem: &mut Smem,
    tile: u32,
    row: u32,
    #[comptime] stages: Stages,
    #[comptime] bp: Blueprint,
) {
    // Loaders write in order, as gfx950's copies must, and apply the swizzle to what they read.
    let eighth = (UNIT_POS_X % 8) ^ swizzle(row, bp.arch);
    if row < stages.rows {
        #[unroll]
        for panel in 0..stages.panels {
            let to = tile + row * 8 + UNIT_POS_X % 8 + panel * stages.panel_size();
            let filled = eighth + panel * 8 < stages.filled;
            let at = from.offset + select(filled, eighth as usize + panel as usize * 8, 0usize);
            if stages.stored.is_fp8() {
                let stored = source[at];
                let mut words = Array::<u32>::new(4usize);
                #[unroll]
                for i in 0..4usize {
                    let two = select(from.live && filled, stored.extract(i / 2) >> (i as u32 % 2 * 16), 0u32);
                    words[i] = arch::widen(two, stages.stored, bp.compute_type(), bp.arch);
                }
                smem.chunks[to as usize] = chunk_of(&words, 0usize);
            } else {
                arch::copy::<N>(smem, to, source, at, from.live && filled, bp.arch);
            }
        }
    }
}

/// Rows past the item's keep whatever they held: no row affects another, and theirs are never written.
#[cube]
pub fn copy_queries(item: &Item, tile: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    for pass in 0..(item.rows - 1) / (bp.loaders() / 8) + 1 {
        let row = loader_row(pass, bp);
        let from = Row { offset: args.scalars.q.row(item, row, bp.group), live: row < item.rows };
        copy_row::<QueryWords>(&args.slices.q, from, smem, tile, row, bp.queries(), bp);
    }
}

/// Whether all of `first .. first + count` may be read. Slots past a request's length, or left of all its
/// windows, may hold anything, and so may their table entries.
#[cube]
pub fn are_readable(item: &Item, first: u32, count: u32, args: &Args, #[comptime] bp: Blueprint) -> bool {
    let inside = first + count <= item.kv_len;
    if bp.windowed { inside && first >= args.scalars.window.first_key(item.position) } else { inside }
}

/// The page that holds `key`, unchecked. Dense keys are one page a request.
#[cube]
fn page_of(item: &Item, key: u32, args: &Args, #[comptime] bp: Blueprint) -> u32 {
    if let Some(paging) = bp.paging {
        let entry = item.first_entry + key.min(item.kv_len - 1) / paging.page_size;
        let entry = if paging.page_size % 8 == 0 { arch::same_for_eight_rows(entry, bp.arch) } else { entry };
        index_at(&args.slices.table, entry as usize * (1 + paging.wide as usize), paging.wide)
    } else {
        item.request
    }
}

#[cube]
pub fn slot_of(key: u32, #[comptime] bp: Blueprint) -> u32 {
    if let Some(paging) = bp.paging { key % paging.page_size } else { key }
}

/// The pages of `count` keys, `stride` apart, with [`NOWHERE`] for a key that must not be read.
#[cube]
pub fn find_pages(
    item: &Item,
    first_key: u32,
    #[comptime] count: u32,
    #[comptime] stride: u32,
    args: &Args,
    #[comptime] bp: Blueprint,
) -> Array<u32> {
    let mut pages = Array::<u32>::new(count as usize);
    let mut corrupt = false;
    #[unroll]
    for i in 0..count {
        let key = first_key + i * stride;
        let page = page_of(item, key, args, bp);
        let readable = are_readable(item, key, 1u32, args, bp);
        let exists = page < args.scalars.pages;
        corrupt = corrupt || (readable && !exists);
        pages[i as usize] = select(readable && exists, page, NOWHERE);
    }
    if corrupt {
        report(&args.slices.status, Status::BAD_PAGE);
    }
    pages
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Keys,
    Values,
}

/// The rows of a key tile that this thread copies.
#[derive(CubeType)]
pub struct KeyRows {
    pages: Array<u32>,
    first_key: u32,
    kv_head: u32,
}

#[cube]
impl KeyRows {
    pub fn find(item: &Item, tile: u32, args: &Args, #[comptime] bp: Blueprint) -> KeyRows {
        let first_key = tile * bp.tiles.keys;
        let passes = bp.tiles.keys.div_ceil(bp.loaders() / 8);
        let pages = find_pages(item, first_key + loader_row(0u32, bp), passes, bp.loaders() / 8, args, bp);
        KeyRows { pages, first_key, kv_head: item.kv_head }
    }

    pub fn copy(
        &self,
        #[comptime] operand: Operand,
        tile: u32,
        args: &Args,
        smem: &mut Smem,
        #[comptime] bp: Blueprint,
    ) {
        match operand {
            Operand::Keys => self.copy_from(&args.slices.k, &args.scalars.k, tile, smem, bp.keys(), bp),
            Operand::Values => self.copy_from(&args.slices.v, &args.scalars.v, tile, smem, bp.values(), bp),
        }
    }

    fn copy_from(
        &self,
        source: &[Vector<u32, CacheWords>],
        strides: &Strides,
        tile: u32,
        smem: &mut Smem,
        #[comptime] stages: Stages,
        #[comptime] bp: Blueprint,
    ) {
        #[unroll]
        for pass in 0..self.pages.len() {
            let row = loader_row(pass as u32, bp);
            let live = self.pages[pass] != NOWHERE;
            let offset = strides.offset(self.pages[pass], slot_of(self.first_key + row, bp), self.kv_head);
            copy_row::<CacheWords>(
                source,
                Row { offset: select(live, offset, 0usize), live },
                smem,
                tile,
                row,
                stages,
                bp,
            );
        }
    }
}
