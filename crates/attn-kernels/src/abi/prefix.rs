//! Prefixes that requests share. An item of one has the rows of several members, and leaves each a partial result.
//!
//! After the items lie a chunk with the number of such items, two for each request, and lists of members:
//!
//! | Chunk | Words | Written by |
//! | --- | --- | --- |
//! | a request's first | its first own tile; the results that its prefixes leave | the search |
//! | its second, its meeting | its first partial row; all results of a unit; its first counter; its own splits | the plan |
//! | a member | the request; its first token; its position; where its meeting lies | the search |

use super::declare::scalars;
use super::tiles::Tiles;
use cubecl::prelude::*;

/// How often a group of requests is divided again, which is how deep prefixes can nest.
pub const PREFIX_LEVELS: u32 = 4;
/// The members of an item have a bit each in a word.
pub const MOST_MEMBERS: u32 = 32;

/// Whether the attention kernel can run such items. Taller tiles, or taller warps, leave no registers for it.
pub fn shares_prefixes(is_paged: bool, batch_invariant: bool, tiles: Tiles) -> bool {
    is_paged && !batch_invariant && tiles.rows <= 128 && tiles.warp_rows <= 16
}

/// The chunks that follow the items.
pub fn prefix_chunks(requests: usize) -> usize {
    1 + (2 + PREFIX_LEVELS as usize) * requests
}

/// Where a request's first chunk lies, if those after the items start at `records`.
#[cube]
pub fn record(records: u32, request: u32) -> usize {
    (records + 1 + 2 * request) as usize
}

scalars! {
    /// What the search for prefixes takes after the arguments of the plan, with the page ids.
    pub struct PrefixScalars {
        /// The chunk after the items.
        records: u32,
        /// 1 if page ids are i64.
        wide: u32,
        /// The items, and the rows of partial results, that prefixes may add.
        item_capacity: u32,
        partial_capacity: u32,
    }
}
