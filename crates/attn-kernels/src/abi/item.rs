//! The unit of work: some rows of one request and KV head, against some of its key tiles.

use super::index::Strides;
use super::rows::Rows;
use super::vector::{Chunk, chunk};
use cubecl::prelude::*;

/// The size of a work item in the workspace.
pub const ITEM_BYTES: usize = 80;
pub const ITEM_CHUNKS: u32 = ITEM_BYTES as u32 / 16;
/// The items in a block's mailbox. Consumers may be finishing one and starting the next while producers stage two more and
/// post a fifth.
pub const MAILBOX_SLOTS: u32 = 6;
/// An item, and its mark. Where tiles are skipped or keys are listed, its coverage follows.
pub const SLOT_CHUNKS: u32 = ITEM_CHUNKS + 1;

/// A request's rows are its (token, head in the group) pairs, so a key tile is read once for a whole group.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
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
    /// Where the request's page ids start; or if it has none, its one page.
    pub first_entry: u32,

    pub first_tile: u32,
    /// At least one.
    pub tiles: u32,
    /// Every row sees every key of so many tiles from `first_clear`. Where keys are listed, both count keys.
    pub first_clear: u32,
    pub clear_tiles: u32,

    /// The position of the request's first key in its sequence.
    pub key_offset: u32,
    /// The request's queries.
    pub q_len: u32,
    /// The tiles of later segments, which the same block runs next.
    pub later_tiles: u32,
    /// 1 if one block runs all the splits of these rows.
    pub whole: u32,
    /// 1 if the same block has just run an earlier segment.
    pub resumes: u32,
    /// 1 if the request has a bad length, which makes its rows NaN.
    pub spoilt: u32,
    /// 1 if these are all the request's rows, so that no other item reads the same keys.
    pub streams: u32,
    /// 1 if the keys are a shared prefix. The rows are then those of the members that are listed from `counter`, and
    /// `split` counts back from the last of each one's results.
    pub is_prefix: u32,
    /// 1 if some of the `splits` are such items.
    pub has_prefix: u32,
    /// The slot of the request's first key, from the start of its first page. It has what the flags leave of their word.
    pub first_slot: u32,

    /// Where tiles are surveyed: the coverage of the stretch from `first_tile`, which shows just the item's `tiles`. Where keys
    /// are listed: the element at which its list starts, and the keys that this stands for. Tiles then divide those.
    pub coverage: Chunk,
    /// The chunk that the item was read from.
    pub at: usize,
}

#[cube]
impl Item {
    /// Where the plan's `index`th lies.
    pub fn place(index: u32) -> usize {
        (index as usize + 1) * ITEM_CHUNKS as usize
    }

    pub fn listed(items: &[Chunk], index: u32) -> Item {
        Item::read(items, Item::place(index), Chunk::new(0u32))
    }

    pub fn read(chunks: &[Chunk], at: usize, coverage: Chunk) -> Item {
        Item::unpack(chunks[at], chunks[at + 1], chunks[at + 2], chunks[at + 3], chunks[at + 4], coverage, at)
    }

    pub fn unpack(a: Chunk, b: Chunk, c: Chunk, d: Chunk, e: Chunk, coverage: Chunk, at: usize) -> Item {
        let flags = e.extract(3usize);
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
            clear_tiles: d.extract(3usize),
            key_offset: e.extract(0usize),
            q_len: e.extract(1usize),
            later_tiles: e.extract(2usize),
            streams: flags & 1,
            whole: (flags >> 1) & 1,
            resumes: (flags >> 2) & 1,
            spoilt: (flags >> 3) & 1,
            is_prefix: (flags >> 4) & 1,
            has_prefix: (flags >> 5) & 1,
            first_slot: flags >> 6,
            coverage,
            at,
        }
    }

    pub fn write(&self, chunks: &mut [Chunk], at: usize) {
        chunks[at] = chunk(self.split, self.splits, self.counter, self.partial_row);
        chunks[at + 1] = chunk(self.request, self.kv_head, self.first_row, self.rows);
        chunks[at + 2] = chunk(self.first_token, self.position as u32, self.kv_len, self.first_entry);
        chunks[at + 3] = chunk(self.first_tile, self.tiles, self.first_clear, self.clear_tiles);
        let flags = self.streams
            | (self.whole << 1)
            | (self.resumes << 2)
            | (self.spoilt << 3)
            | (self.is_prefix << 4)
            | (self.has_prefix << 5)
            | (self.first_slot << 6);
        chunks[at + 4] = chunk(self.key_offset, self.q_len, self.later_tiles, flags);
    }

    /// In the mailbox, the chunk after an item is where its loaders mark it with a 1 if they meet a bad page id.
    pub fn write_mark(&self, mark: u32, mailbox: &mut [Chunk]) {
        mailbox[self.at + ITEM_CHUNKS as usize] = Chunk::new(mark);
    }

    /// Gives a posted item other tiles, and their `coverage`.
    pub fn write_tiles(
        &self,
        first_tile: u32,
        tiles: u32,
        later_tiles: u32,
        coverage: Chunk,
        mailbox: &mut [Chunk],
    ) {
        let mut last = mailbox[self.at + 4];
        last.insert(2usize, later_tiles);
        mailbox[self.at + 3] = chunk(first_tile, tiles, self.first_clear, self.clear_tiles);
        mailbox[self.at + 4] = last;
        mailbox[self.at + SLOT_CHUNKS as usize] = coverage;
    }

    /// For a thread that has received all the item's tiles.
    pub fn read_mark(&self, mailbox: &[Chunk]) -> u32 {
        mailbox[self.at + ITEM_CHUNKS as usize].extract(0usize)
    }

    /// Whether it is the first of its unit's items.
    pub fn leads(&self) -> bool {
        self.split + self.is_prefix == 0
    }

    pub fn is_end(&self) -> bool {
        self.splits == 0
    }

    /// The (query in the request, head) of a row of the tile. Rows past the item's stand for its last.
    pub fn query_and_head(&self, row: u32, #[comptime] group: u32) -> (u32, u32) {
        let row = self.first_row + row.min(self.rows - 1);
        (row / group, self.kv_head * group + row % group)
    }

    /// Where a row of the tile starts in the output.
    pub fn start(&self, row: u32, out: &Rows, #[comptime] group: u32) -> usize {
        let (query, head) = self.query_and_head(row, group);
        out.start(self.request, self.first_token + query, head)
    }

    /// The offset of a row of the tile in a tensor that is laid out like the queries.
    pub fn offset(&self, row: u32, strides: &Strides, #[comptime] group: u32) -> usize {
        let (query, head) = self.query_and_head(row, group);
        strides.offset(self.request, self.first_token + query, head)
    }
}
