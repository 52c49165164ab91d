//! From a query's or key's number to its address.
//!
//! Rows that must not be read arrive as zeros: masking a score is not enough, since 0 x NaN is NaN.

use super::args::{Args, QueryWords};
use super::piece::{Row, copy_row};
use super::place::{Place, Sweep};
use crate::arch::{self, tile::Smem};
use crate::blueprint::{Blueprint, Stages};
use crate::cache::PieceWords;
use crate::schedule::Item;
use crate::signature::{NOWHERE, Strides, index_at, report};
use attn_spec::Status;
use cubecl::prelude::*;

/// The panels of the query tile that come from `q`, and those from `q_rope`.
fn query_parts(bp: Blueprint) -> (Sweep, Sweep) {
    let part =
        |filled: u32| Sweep::copying(Stages { panels: filled.div_ceil(8), filled, ..bp.queries() }, bp);
    (part(bp.chunks(bp.head_size - bp.rope_size)), part(bp.chunks(bp.rope_size)))
}

/// Rows past the item's keep whatever they held: no row affects another, and theirs are never written.
#[cube]
pub fn copy_queries(item: &Item, tile: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    let (first, rope) = comptime![query_parts(bp)];
    for pass in 0..(item.rows - 1) / first.pass_rows + 1 {
        let to = Place::new(pass, first, bp);
        let from = query_row(item, to.row, &args.scalars.q, bp);
        copy_row::<QueryWords>(&args.slices.q, &args.slices.k_words, from, &to, tile, smem, first, bp);
        if bp.rope_size > 0 {
            let (to, tile) = (Place::new(pass, rope, bp), tile + first.stages.size());
            let from = query_row(item, to.row, &args.scalars.q_rope, bp);
            copy_row::<QueryWords>(
                &args.slices.q_rope,
                &args.slices.k_words,
                from,
                &to,
                tile,
                smem,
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

#[cube]
pub fn slot_of(key: u32, #[comptime] bp: Blueprint) -> u32 {
    if let Some(paging) = bp.paging { key % paging.page_size } else { key }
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

impl Blueprint {
    /// Values are swept like keys, but for their width.
    fn key_sweep(self) -> Sweep {
        Sweep::copying(self.keys(), self)
    }

    /// The loaders of a row that divide the lookups of their passes among them.
    fn lookup_sharers(self) -> u32 {
        if self.arch.looks_ahead() && self.paging.is_some() { self.key_sweep().across } else { 1 }
    }

    fn lookups(self) -> u32 {
        self.key_sweep().passes().div_ceil(self.lookup_sharers())
    }

    fn lookup_stride(self) -> u32 {
        self.lookup_sharers() * self.key_sweep().pass_rows
    }
}

/// The first key of a tile whose page this loader looks up for [`Pages::gather`].
#[cube]
pub fn gathered_key(tile: u32, #[comptime] bp: Blueprint) -> u32 {
    tile * bp.tiles.keys + Place::new(UNIT_POS_X % bp.lookup_sharers(), bp.key_sweep(), bp).row
}

/// One loader's page ids for one key tile. Nothing waits for their loads until they are used.
#[derive(CubeType)]
pub struct Pages {
    ids: Array<u32>,
}

#[cube]
impl Pages {
    pub fn new(#[comptime] bp: Blueprint) -> Pages {
        Pages { ids: Array::<u32>::new(bp.lookups() as usize) }
    }

    /// Any key may be asked for. Dense keys are one page a request.
    pub fn look_up(item: &Item, first_key: u32, args: &Args, #[comptime] bp: Blueprint) -> Pages {
        let mut pages = Pages::new(bp);
        #[unroll]
        for i in 0..bp.lookups() {
            pages.ids[i as usize] = if let Some(paging) = bp.paging {
                let key = (first_key + i * bp.lookup_stride()).min(item.kv_len.max(1) - 1);
                let entry = item.first_entry + key / paging.page_size;
                let warp_rows = bp.fragment().lanes.div_ceil(bp.key_sweep().across);
                let entry = if !bp.arch.looks_ahead() && paging.page_size % warp_rows == 0 {
                    arch::same_for_warp(entry, bp.arch)
                } else {
                    entry
                };
                index_at(&args.slices.table, entry as usize * (1 + paging.wide as usize), paging.wide)
            } else {
                item.request
            };
        }
        pages
    }

    pub fn set(&mut self, other: &Pages) {
        #[unroll]
        for i in 0..self.ids.len() {
            self.ids[i] = other.ids[i];
        }
    }

    /// The first `count` ids, with [`NOWHERE`] for a key that must not be read. A bad one spoils the item.
    pub fn checked(
        &self,
        item: &Item,
        first_key: u32,
        #[comptime] count: u32,
        args: &Args,
        smem: &mut Smem,
        #[comptime] bp: Blueprint,
    ) -> Array<u32> {
        let mut pages = Array::<u32>::new(count as usize);
        let mut corrupt = false;
        #[unroll]
        for i in 0..count as usize {
            let readable = are_readable(item, first_key + i as u32 * bp.lookup_stride(), 1u32, args, bp);
            let exists = self.ids[i] < args.scalars.pages;
            corrupt = corrupt || (readable && !exists);
            pages[i] = select(readable && exists, self.ids[i], NOWHERE);
        }
        if corrupt {
            report(&args.slices.status, Status::BAD_PAGE);
            item.write_mark(1u32, smem.chunks.as_mut_slice());
        }
        pages
    }

    /// Copies this loader's rows of a tile into a stage.
    #[allow(clippy::too_many_arguments)]
    pub fn gather(
        &self,
        item: &Item,
        tile: u32,
        #[comptime] operand: Operand,
        stage: u32,
        args: &Args,
        smem: &mut Smem,
        #[comptime] bp: Blueprint,
    ) {
        let (sweep, sharers) = comptime![(Sweep::copying(operand.stages(bp), bp), bp.lookup_sharers())];
        let first_key = tile * bp.tiles.keys;
        let is_one_run = if bp.paging.is_none() && bp.bulk_keys.is_none() {
            are_readable(item, first_key, bp.tiles.keys, args, bp)
        } else {
            false.runtime()
        };
        if is_one_run {
            // Rows that need no checks, a fixed step apart, take a quarter of the instructions.
            let strides = strides_of(operand, args);
            let first =
                strides.offset(item.request, first_key + Place::new(0u32, sweep, bp).row, item.kv_head);
            #[unroll]
            for pass in 0..sweep.passes() {
                let start = first + strides.offset(0u32, pass * sweep.pass_rows, 0u32);
                let from = Row { start, slot: 0u32, live: true };
                copy_operand(from, &Place::new(pass, sweep, bp), operand, stage, args, smem, sweep, bp);
            }
        } else {
            let pages = self.checked(item, gathered_key(tile, bp), bp.lookups(), args, smem, bp);
            #[unroll]
            for pass in 0..sweep.passes() {
                let own = pages[(pass / sharers) as usize];
                let page = if sharers > 1 { arch::broadcast(own, pass % sharers, sharers) } else { own };
                let to = Place::new(pass, sweep, bp);
                let (slot, live) = (slot_of(first_key + to.row, bp), page != NOWHERE);
                let start = select(live, strides_of(operand, args).offset(page, slot, item.kv_head), 0usize);
                copy_operand(Row { start, slot, live }, &to, operand, stage, args, smem, sweep, bp);
            }
        }
    }
}

#[cube]
fn strides_of(#[comptime] operand: Operand, args: &Args) -> &Strides {
    if operand == Operand::Keys { &args.scalars.k } else { &args.scalars.v }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn copy_operand(
    from: Row,
    to: &Place,
    #[comptime] operand: Operand,
    stage: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] sweep: Sweep,
    #[comptime] bp: Blueprint,
) {
    let words = &args.slices.k_words;
    match operand {
        Operand::Keys => copy_row::<PieceWords>(&args.slices.k, words, from, to, stage, smem, sweep, bp),
        Operand::Values => copy_row::<PieceWords>(&args.slices.v, words, from, to, stage, smem, sweep, bp),
    }
}
