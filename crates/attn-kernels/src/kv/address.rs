//! From a key's number to its page and slot. Dense keys are one page a request, and packed keys one in all.

use super::cursor::Cursor;
use super::list::{BAD_KEY, listed};
use crate::abi::{Args, Item, NOWHERE, Problem, index_at, report};
use crate::chip::{self, Block};
use crate::layout::{Smem, ThreadMap, copied_row};
use attn_spec::Status;
use cubecl::prelude::*;

/// Whether all of `first .. first + count` may be read. Slots past a request's length, or left of all its
/// windows, may hold anything, and so may their table entries.
#[cube]
pub fn are_readable(item: &Item, first: u32, count: u32, args: &Args) -> bool {
    let inside = first + count <= item.kv_len;
    let windowed = comptime![args.problem.windowed];
    if windowed { inside & (first >= args.first_key(item, item.position)) } else { inside }
}

/// How far a key lies from the start of its request's first page.
#[cube]
fn depth(item: &Item, key: u32, args: &Args) -> u32 {
    if comptime![args.problem.is_offset] { item.first_slot + key } else { key }
}

#[cube]
pub fn slot_of(item: &Item, key: u32, args: &Args) -> u32 {
    let depth = depth(item, key, args);
    if let Some(paging) = comptime![args.problem.paging] { depth % paging.page_size } else { depth }
}

/// That of a request whose keys are not paged.
#[cube]
pub fn only_page(item: &Item, args: &Args) -> u32 {
    if comptime![args.problem.is_offset] { item.first_entry } else { item.request }
}

/// A key's page by a table that may yet change, unchecked, or [`NOWHERE`] if the key must not be read.
#[cube]
pub fn peek_page(item: &Item, key: u32, args: &Args) -> u32 {
    let mut page = NOWHERE.runtime();
    if are_readable(item, key, 1u32, args) {
        page = if let Some(paging) = comptime![args.problem.paging] {
            let entry = (item.first_entry + depth(item, key, args) / paging.page_size) as usize;
            chip::peek(&args.slices.table, entry * (1 + paging.wide as usize))
        } else {
            only_page(item, args)
        };
    }
    page
}

/// How loaders divide the lookups of a tile. Values are copied like keys, but for their width.
#[derive(Clone, Copy, Debug)]
pub struct Lookups {
    /// The loaders of a row that divide its passes among them.
    pub sharers: u32,
    /// Those of one loader, and the keys from one to the next.
    pub count: u32,
    pub stride: u32,
    /// Whether a warp's rows of a pass lie in one page, whose id is then a scalar.
    pub are_scalar: bool,
}

impl Lookups {
    fn new(problem: &Problem, block: Block) -> Self {
        let map = ThreadMap::copying(block.keys.ty);
        let sharers =
            if block.arch.shares_lookups && problem.paging.is_some() { block.keys.ty.row_loaders } else { 1 };
        let warp_rows = block.warps.fragment.lanes.div_ceil(block.keys.ty.row_loaders);
        let are_scalar = block.arch.has_scalar_registers
            && !(problem.is_offset || block.scatters)
            && problem.paging.is_some_and(|paging| paging.page_size % warp_rows == 0);
        Self { sharers, count: map.passes().div_ceil(sharers), stride: sharers * map.pass_rows, are_scalar }
    }
}

/// The first key of a tile whose page this loader looks up in order to gather it.
#[cube]
pub fn gathered_key(tile: &Cursor, args: &Args, #[comptime] block: Block) -> u32 {
    let lookups = comptime![Lookups::new(&args.problem, block)];
    tile.first_key() + copied_row(UNIT_POS_X, UNIT_POS_X % lookups.sharers, block.keys.ty)
}

/// The same, or where they all lie in one page, that of its warp's first lane.
#[cube]
pub fn looked_up_key(tile: &Cursor, args: &Args, smem: &Smem, #[comptime] block: Block) -> u32 {
    if comptime![Lookups::new(&args.problem, block).are_scalar] {
        tile.first_key() + copied_row(smem.first_lane, 0u32, block.keys.ty)
    } else {
        gathered_key(tile, args, block)
    }
}

/// One loader's page ids for one key tile. Nothing waits for their loads until they are used.
#[derive(CubeType)]
pub struct Pages {
    pub ids: Array<u32>,
    /// Where keys scatter, those whose pages these are.
    keys: Array<u32>,
    #[cube(comptime)]
    scatters: bool,
    #[cube(comptime)]
    pub lookups: Lookups,
}

#[cube]
impl Pages {
    pub fn new(args: &Args, #[comptime] block: Block) -> Pages {
        let lookups = comptime![Lookups::new(&args.problem, block)];
        let count = lookups.count as usize;
        Pages {
            ids: Array::<u32>::new(count),
            keys: Array::<u32>::new(count),
            scatters: block.scatters,
            lookups,
        }
    }

    /// Any key may be asked for.
    pub fn look_up(item: &Item, first_key: u32, args: &Args, #[comptime] block: Block) -> Pages {
        let mut pages = Pages::new(args, block);
        let lookups = comptime![pages.lookups];
        #[unroll]
        for i in 0..comptime![lookups.count * block.scatters as u32] {
            pages.keys[i as usize] = listed(item, first_key + i * lookups.stride, 1u32, args);
        }
        #[unroll]
        for i in 0..lookups.count {
            pages.ids[i as usize] = if let Some(paging) = comptime![args.problem.paging] {
                let page =
                    depth(item, pages.key(first_key, i).min(item.kv_len.max(1) - 1), args) / paging.page_size;
                let word = (item.first_entry + page) as usize * (1 + paging.wide as usize);
                if paging.has_table { index_at(&args.slices.table, word, paging.wide) } else { page }
            } else {
                only_page(item, args)
            };
        }
        pages
    }

    /// The number in its request of the `i`th key, if they were looked up from `first_key`.
    pub fn key(&self, first_key: u32, #[comptime] i: u32) -> u32 {
        if self.scatters { self.keys[i as usize] } else { first_key + comptime![i * self.lookups.stride] }
    }

    pub fn set(&mut self, other: &Pages) {
        #[unroll]
        for i in 0..self.ids.len() {
            self.ids[i] = other.ids[i];
            if self.scatters {
                self.keys[i] = other.keys[i];
            }
        }
    }

    pub fn highest(&self) -> u32 {
        let mut highest = 0u32;
        #[unroll]
        for i in 0..self.ids.len() {
            highest = highest.max(self.ids[i]);
        }
        highest
    }

    /// The first `count` ids, with [`NOWHERE`] for a key that must not be read. A bad one spoils the item.
    pub fn checked(
        &self,
        item: &Item,
        key: u32,
        #[comptime] count: u32,
        args: &Args,
        smem: &mut Smem,
    ) -> Array<u32> {
        let mut pages = Array::<u32>::new(count as usize);
        let mut corrupt = false;
        #[unroll]
        for i in 0..count as usize {
            let own = self.key(key, comptime![i as u32]);
            if comptime![args.problem.lists.is_some()] {
                if own >= BAD_KEY {
                    report(&args.slices.status, Status::BAD_LENGTH);
                    item.write_mark(1u32, smem.chunks.as_mut_slice());
                }
            }
            let readable = are_readable(item, own, 1u32, args);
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
}
