//! Which key tiles an item visits. Pipelines only count them.

use super::list::listed;
use crate::abi::{Args, Chunk, Item, bits_before, chunk, div_ceil, nth_bit};
use crate::chip::Block;
use crate::layout::Smem;
use cubecl::prelude::*;

/// One of an item's tiles. They form a range, less any that a survey has found hidden; or they are what its list names.
#[derive(CubeType)]
pub struct Cursor {
    tile: u32,
    /// The tiles that every row sees whole. Where keys scatter, the keys.
    pub first_clear: u32,
    pub clear_tiles: u32,
    /// Whether the mask, the bias or the user's function may change any of its scores.
    pub is_touched: bool,
    #[cube(comptime)]
    tile_keys: u32,
}

#[cube]
impl Cursor {
    /// The item's `n`th tile. Those past its last may be looked up, but not loaded.
    /// Where keys scatter, its first key is a place in the list.
    pub fn at(item: &Item, n: u32, args: &Args, #[comptime] block: Block) -> Cursor {
        let (mut cursor, keys) = (Cursor::in_range(item, n, block), block.tiles.keys);
        if comptime![args.problem.lists.is_some() && !block.scatters] {
            cursor.tile = listed(item, cursor.tile, keys, args);
            cursor.first_clear = div_ceil(item.first_clear, keys);
            cursor.clear_tiles =
                ((item.first_clear + item.clear_tiles) / keys).max(cursor.first_clear) - cursor.first_clear;
        }
        cursor
    }

    /// The same, if there is no list.
    pub fn in_range(item: &Item, n: u32, #[comptime] block: Block) -> Cursor {
        let (bits, n) =
            (item.coverage, if block.goes_backwards { item.tiles - (n + 1).min(item.tiles) } else { n });
        let ahead =
            if block.stretch.is_some() { nth_bit(bits.extract(0usize), bits.extract(1usize), n) } else { n };
        let touched = select(ahead < 32, bits.extract(2usize), bits.extract(3usize)) >> (ahead % 32);
        Cursor {
            tile: item.first_tile + ahead,
            first_clear: item.first_clear,
            clear_tiles: item.clear_tiles,
            is_touched: if block.stretch.is_some() { touched & 1 == 1 } else { true.runtime() },
            tile_keys: block.tiles.keys,
        }
    }

    pub fn first_key(&self) -> u32 {
        self.tile * self.tile_keys
    }

    /// Whether a window or the request's end may hide any of its keys from any row.
    pub fn needs_mask(&self) -> bool {
        self.tile - self.first_clear >= self.clear_tiles
    }
}

/// Narrows an item that was just posted to its first stretch that shows a tile, and leaves the rest for later.
/// Batch-invariant segments are counted, so each of those keeps a tile.
#[cube]
pub fn skip_hidden(item: &Item, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let (size, may_pass) = comptime![(block.stretch.unwrap(), !args.problem.batch_invariant)];
    let (start, end) =
        (args.coverage_start(item, block.tiles.rows), item.first_tile + item.tiles + item.later_tiles);
    let mut stretch = item.first_tile / size;
    let mut found = Chunk::new(0u32);
    let mut next = item.first_tile / size;
    let mut has_more = false;
    while !has_more && next * size < end {
        let first = next * size;
        let mut bits = Chunk::new(u32::MAX);
        if next < args.scalars.coverage.stretches && item.is_prefix == 0 {
            bits = args.slices.carry[(start + next) as usize];
        }
        let own = (item.first_tile.max(first) - first, (end - first).min(size));
        let (low, high) =
            (bits.extract(0usize) & between(own, 0u32), bits.extract(1usize) & between(own, 1u32));
        let has_found = found.extract(0usize) | found.extract(1usize) != 0;
        has_more = if may_pass { has_found && low | high != 0 } else { next > stretch };
        if !has_more && !has_found {
            stretch = next;
            found = chunk(low, high, bits.extract(2usize), bits.extract(3usize));
        }
        next += 1;
    }
    let first = stretch * size;
    if found.extract(0usize) | found.extract(1usize) == 0 {
        let only = item.first_tile.max(first) - first;
        found = chunk(between((only, only + 1), 0u32), between((only, only + 1), 1u32), u32::MAX, u32::MAX);
    }
    let tiles = found.extract(0usize).count_ones() + found.extract(1usize).count_ones();
    item.write_tiles(
        first,
        tiles,
        select(has_more, end - first - size, 0u32),
        found,
        smem.chunks.as_mut_slice(),
    );
}

#[cube]
fn between(tiles: (u32, u32), #[comptime] word: u32) -> u32 {
    bits_before(tiles.1, word) & (bits_before(tiles.0, word) ^ u32::MAX)
}
