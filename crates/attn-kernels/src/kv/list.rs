//! Lists of keys. An item's tiles divide the keys that its list stands for, in the order of its entries.

use crate::abi::{Args, Aux, Item, View, chunk, div_ceil, report};
use crate::chip::Block;
use crate::layout::Smem;
use attn_spec::{DType, MAX_LENGTH, Status};
use cubecl::prelude::*;

/// Keys from here on lie past any request's end. They stand for skipped entries, and from [`BAD_KEY`] for those out of range.
const SKIPPED_KEY: u32 = 2 * MAX_LENGTH as u32;
pub const BAD_KEY: u32 = 4 * MAX_LENGTH as u32;

/// (the low word of an i32 or i64 element, whether it is negative, whether that word is all of it).
#[cube]
fn read(view: &View, at: u32) -> (u32, bool, bool) {
    let is_wide = comptime![view.dtype == DType::I64];
    let word = (at << comptime![is_wide as u32]) as usize;
    let (low, high) = (view.words[word], view.words[word + is_wide as usize]);
    (low, high >> 31 == 1, if is_wide { high == 0 } else { true.runtime() })
}

/// The number in its request of the `n`th listed key, counted in runs of `unit` that divide an entry's keys.
#[cube]
pub fn listed(item: &Item, n: u32, #[comptime] unit: u32, args: &Args) -> u32 {
    let (lists, keys) = (args.aux(Aux::KeyLists), comptime![args.problem.lists.unwrap().keys]);
    let (start, len, runs) =
        (item.coverage.extract(0usize), item.coverage.extract(1usize), comptime![keys / unit]);
    let (entry, is_negative, fits) =
        read(lists, start + (n / runs).min(lists.layout.d.last) * lists.layout.d.stride);
    let key = select(
        fits && entry < div_ceil(item.kv_len, keys),
        entry * runs + n % runs,
        comptime![BAD_KEY.div_ceil(unit)].runtime(),
    );
    select(is_negative || n >= len / unit, comptime![SKIPPED_KEY.div_ceil(unit)].runtime(), key)
}

/// Finds the list of an item that was just posted, and drops the tiles past its length. Batch-invariant segments are counted, so
/// each of those keeps a tile.
#[cube]
pub fn open_list(item: &Item, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let (problem, shape) = comptime![(args.problem, args.problem.lists.unwrap())];
    let (lists, query) = (args.aux(Aux::KeyLists), item.first_row / problem.group);
    let list = if shape.queries == 1 { item.first_token + query } else { query / shape.queries };
    let mut len = lists.layout.d.last + 1;
    let mut is_sound = list <= lists.layout.b.last;
    if comptime![args.problem.has(Aux::KeyListLens)] {
        let lens = args.aux(Aux::KeyListLens);
        let (given, _, fits) = read(lens, lens.row(item.request, list, item.kv_head) as u32);
        is_sound &= fits && given <= len;
        len = given;
    }
    let is_bad = !is_sound && item.kv_len > 0;
    if is_bad {
        report(&args.slices.status, Status::BAD_LENGTH);
    }
    item.write_mark(is_bad as u32, smem.chunks.as_mut_slice());
    let keys = select(is_sound && item.kv_len > 0, len * shape.keys, 0u32);
    let left = div_ceil(keys, block.tiles.keys).max(item.first_tile + 1) - item.first_tile;
    let tiles = item.tiles.min(left);
    let later = if problem.batch_invariant { item.later_tiles } else { item.later_tiles.min(left - tiles) };
    let coverage = chunk(lists.row(item.request, list, item.kv_head) as u32, keys, 0u32, 0u32);
    item.write_tiles(item.first_tile, tiles, later, coverage, smem.chunks.as_mut_slice());
}
