//! From a query's or key's number to its address.
//!
//! Rows that must not be read arrive as zeros: masking a score is not enough, since 0 x NaN is NaN.

use super::args::{Args, QueryWords};
use super::piece::{Place, Row, copy_row};
use crate::arch::{self, tile::Smem};
use crate::blueprint::{Blueprint, PANEL, Stages};
use crate::cache::PieceWords;
use crate::schedule::Item;
use crate::signature::{NOWHERE, Strides, index_at, report};
use attn_spec::Status;
use cubecl::prelude::*;

/// The panels of the query tile that come from `q`, and those from `q_rope`.
fn query_parts(bp: Blueprint) -> (Stages, Stages) {
    let part = |size: u32| Stages { panels: size.div_ceil(PANEL), filled: size / 8, ..bp.queries() };
    (part(bp.head_size - bp.rope_size), part(bp.rope_size))
}

/// Rows past the item's keep whatever they held: no row affects another, and theirs are never written.
#[cube]
pub fn copy_queries(item: &Item, tile: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let (first, rope) = comptime![query_parts(bp)];
    for pass in 0..(item.rows - 1) / first.pass_rows(bp) + 1 {
        let to = Place::new(pass, first, bp);
        let from = query_row(item, to.row, &args.scalars.q, bp);
        copy_row::<QueryWords>(&args.slices.q, &args.slices.k_words, from, &to, tile, smem, false, first, bp);
        if bp.rope_size > 0 {
            let (from, tile) = (query_row(item, to.row, &args.scalars.q_rope, bp), tile + first.size());
            copy_row::<QueryWords>(
                &args.slices.q_rope,
                &args.slices.k_words,
                from,
                &to,
                tile,
                smem,
                false,
                rope,
                bp,
            );
        }
    }
}

#[cube]
fn query_row(item: &Item, row: u32, strides: &Strides, #[comptime] bp: Blueprint) -> Row {
    Row { start: item.offset(row, strides, bp.group), slot: 0u32, live: row < item.rows }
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
        let entry = item.first_entry + key.min(item.kv_len.max(1) - 1) / paging.page_size;
        let warp_rows = bp.fragment().lanes / bp.keys().row_loaders();
        let entry =
            if paging.page_size % warp_rows == 0 { arch::same_for_warp(entry, bp.arch) } else { entry };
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

impl Operand {
    pub fn stages(self, bp: Blueprint) -> Stages {
        if self == Self::Keys { bp.keys() } else { bp.values() }
    }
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
        let stages = bp.keys();
        let first_row = Place::new(0u32, stages, bp).row;
        let pages =
            find_pages(item, first_key + first_row, stages.passes(bp), stages.pass_rows(bp), args, bp);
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
            Operand::Keys => self.copy_from(&args.slices.k, &args.scalars.k, args, tile, smem, bp.keys(), bp),
            Operand::Values => {
                self.copy_from(&args.slices.v, &args.scalars.v, args, tile, smem, bp.values(), bp)
            }
        }
    }

    #[allow(clippy::too_many_arguments)]
    fn copy_from(
        &self,
        source: &[Vector<u32, PieceWords>],
        strides: &Strides,
        args: &Args,
        tile: u32,
        smem: &mut Smem,
        #[comptime] stages: Stages,
        #[comptime] bp: Blueprint,
    ) {
        #[unroll]
        for pass in 0..self.pages.len() {
            let to = Place::new(pass as u32, stages, bp);
            let (slot, live) = (slot_of(self.first_key + to.row, bp), self.pages[pass] != NOWHERE);
            let start = select(live, strides.offset(self.pages[pass], slot, self.kv_head), 0usize);
            let from = Row { start, slot, live };
            copy_row::<PieceWords>(
                source,
                &args.slices.k_words,
                from,
                &to,
                tile,
                smem,
                bp.expands_late(),
                stages,
                bp,
            );
        }
    }
}
