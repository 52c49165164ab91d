//! Which key tiles an item visits. Pipelines only count them.

use crate::abi::Item;
use crate::chip::Block;
use cubecl::prelude::*;

/// One of an item's tiles, which form a range.
#[derive(CubeType)]
pub struct Cursor {
    tile: u32,
    first_clear: u32,
    end_clear: u32,
    #[cube(comptime)]
    tile_keys: u32,
}

#[cube]
impl Cursor {
    /// The item's `n`th tile. One past its last may be looked up, but not loaded.
    pub fn at(item: &Item, n: u32, #[comptime] block: Block) -> Cursor {
        let tile = item.first_tile + n;
        Cursor { tile, first_clear: item.first_clear, end_clear: item.end_clear, tile_keys: block.tiles.keys }
    }

    pub fn ahead(&self, n: u32) -> Cursor {
        let tile = self.tile + n;
        Cursor { tile, first_clear: self.first_clear, end_clear: self.end_clear, tile_keys: self.tile_keys }
    }

    pub fn first_key(&self) -> u32 {
        self.tile * self.tile_keys
    }

    /// Whether a window or the request's end may hide any of its keys from any row.
    pub fn needs_mask(&self) -> bool {
        !(self.tile >= self.first_clear && self.tile < self.end_clear)
    }
}
