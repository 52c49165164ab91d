//! The unit of work: some rows of one request and KV head, against some of its key tiles.

use crate::signature::{Chunk, Strides, chunk};
use cubecl::prelude::*;

/// The size of a work item in the workspace.
pub const ITEM_BYTES: usize = 80;
pub const ITEM_CHUNKS: u32 = ITEM_BYTES as u32 / 16;

/// A request's rows are its (token, head in the group) pairs, so a key tile is read once for a whole group.
#[derive(CubeType)]
pub struct Item {
    /// Which part of its rows' keys this item covers, out of `splits`. No splits means no more work.
    pub split: u32,
    pub splits: u32,
    /// The counter at which the splits of these rows meet.
    pub counter: u32,
    /// Where the first split of these rows leaves its partial results.
    pub partial_row: u32,

    pub request: u32,
    pub kv_head: u32,
    pub first_row: u32,
    pub rows: u32,

    /// The request's first token in the query tensor.
    pub first_token: u32,
    /// The position of that token among the keys.
    pub position: i32,
    pub kv_len: u32,
    /// Where the request's page ids start.
    pub first_entry: u32,

    pub first_tile: u32,
    /// At least one.
    pub tiles: u32,
    /// Every row sees every key of the tiles in `first_clear .. end_clear`.
    pub first_clear: u32,
    pub end_clear: u32,

    /// The position of the request's first key in its sequence.
    pub key_offset: u32,
    /// The tiles of later segments, which the same block runs next, as one split each.
    pub later_tiles: u32,
    /// 1 if one block runs all the splits of these rows.
    pub whole: u32,
    /// 1 if these are all the request's rows, so that no other item reads the same keys.
    pub streams: u32,
}

#[cube]
impl Item {
    pub fn read(chunks: &[Chunk], at: usize) -> Item {
        let (a, b, c, d) = (chunks[at], chunks[at + 1], chunks[at + 2], chunks[at + 3]);
        let e = chunks[at + 4];
        Item {
            split: a.extract(0usize),
            splits: a.extract(1usize),
            counter: a.extract(2usize),
            partial_row: a.extract(3usize),
            request: b.extract(0usize),
            kv_head: b.extract(1usize),
            first_row: b.extract(2usize),
            rows: b.extract(3usize),
            first_token: c.extract(0usize),
            position: c.extract(1usize) as i32,
            kv_len: c.extract(2usize),
            first_entry: c.extract(3usize),
            first_tile: d.extract(0usize),
            tiles: d.extract(1usize),
            first_clear: d.extract(2usize),
            end_clear: d.extract(3usize),
            key_offset: e.extract(0usize),
            later_tiles: e.extract(1usize),
            whole: e.extract(2usize),
            streams: e.extract(3usize),
        }
    }

    pub fn write(&self, chunks: &mut [Chunk], at: usize) {
        chunks[at] = chunk(self.split, self.splits, self.counter, self.partial_row);
        chunks[at + 1] = chunk(self.request, self.kv_head, self.first_row, self.rows);
        chunks[at + 2] = chunk(self.first_token, self.position as u32, self.kv_len, self.first_entry);
        chunks[at + 3] = chunk(self.first_tile, self.tiles, self.first_clear, self.end_clear);
        chunks[at + 4] = chunk(self.key_offset, self.later_tiles, self.whole, self.streams);
    }

    pub fn is_end(&self) -> bool {
        self.splits == 0
    }

    pub fn is_clear(&self, tile: u32) -> bool {
        tile >= self.first_clear && tile < self.end_clear
    }

    /// The (query in the request, head) of a row of the tile. Rows past the item's stand for its last.
    pub fn query_and_head(&self, row: u32, #[comptime] group: u32) -> (u32, u32) {
        let row = self.first_row + row.min(self.rows - 1);
        (row / group, self.kv_head * group + row % group)
    }

    /// The offset of a row of the tile in a tensor that is laid out like the queries.
    pub fn offset(&self, row: u32, strides: &Strides, #[comptime] group: u32) -> usize {
        let (query, head) = self.query_and_head(row, group);
        strides.offset(self.request, self.first_token + query, head)
    }
}
