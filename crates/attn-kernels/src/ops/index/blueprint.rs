//! What the indexer is compiled for, and its arguments.

use crate::abi::declare::{Builder, Words, buffers, reborrow, scalars};
use crate::abi::{BatchScalars, BatchSlices, Piece, PieceWords, QueryWords, Strides, Tiles, View};
use crate::chip::{Arch, Block};
use attn_spec::DType;
use cubecl::prelude::*;

/// A token's heads are padded to a multiple of this, so that a lane's share of them lies at fixed places.
const HEAD_STEP: u32 = 32;
/// The most sums that a warp has registers for, unless one token has more; and the most products on one tile of keys.
const MOST_SUMS: u32 = 16 * 128;
const MOST_PRODUCTS: u32 = 2;
const MOST_WARPS: u32 = 4;

/// The compile-time parameters of the indexer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IndexBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// Those of a token.
    pub heads: u32,
    /// The elements of each.
    pub size: u32,
    /// The tokens in a page, if there are pages.
    pub page_size: Option<u32>,
    /// Whether their ids are i64. To ask that at run time would wait for each one's load.
    pub has_wide_ids: bool,
    /// Whether a request's keys may start anywhere in their first page.
    pub is_offset: bool,
    /// Whether keys that a token does not see get minus infinity. Otherwise it is noted how many it sees.
    pub fills: bool,
    /// The `rows` are keys, and the `keys` the (token, head) pairs of one product, of which there are as many as `stages`.
    pub tiles: Tiles,
}

impl IndexBlueprint {
    /// Tiles for requests of about so many `tokens`, the best first.
    pub fn tiles(arch: Arch, heads: u32, tokens: u32) -> impl Iterator<Item = Tiles> {
        let (columns, tiling) = (heads.next_multiple_of(HEAD_STEP), arch.tiling);
        let warp_rows = tiling.warp_rows[tiling.warp_rows.len() - 1];
        let together = (MOST_SUMS / warp_rows.max(16) / columns).max(1).min(tokens);
        // Where keys are widened, their tiles leave no room for a second product.
        let stages = if arch.fp8_products.is_some() { (tokens / together).min(MOST_PRODUCTS) } else { 1 };
        let best = Tiles {
            rows: MOST_WARPS * warp_rows,
            warp_rows,
            keys: together * columns,
            stages,
            query_stages: 2,
            ..Tiles::LEAST
        };
        let least = Tiles { keys: columns, stages: 1, ..best };
        let fewer_rows = [2, 1].map(|warps| Tiles { rows: warps * warp_rows, ..least });
        [best, least].into_iter().chain(fewer_rows).filter(|tiles| tiling.divides(*tiles))
    }

    /// Its threads and shared memory.
    pub fn block(&self) -> Block {
        Block::for_first_product(self.arch, self.size, self.tiles)
    }

    /// The tokens that a block takes together.
    pub fn tokens(self) -> u32 {
        self.tiles.stages * self.product_tokens()
    }

    /// The elements of a key that a thread copies together.
    pub fn key_piece(&self) -> usize {
        self.block().queries.ty.stored.piece_values as usize
    }

    pub(super) fn product_tokens(self) -> u32 {
        self.tiles.keys / self.heads.next_multiple_of(HEAD_STEP)
    }

    /// Whether each tile of keys lies in one page.
    pub(super) fn has_whole_tiles(self) -> bool {
        self.page_size.is_none_or(|size| size % self.tiles.rows == 0 && !self.is_offset)
    }
}

buffers! {
    /// The buffers of the indexer. The views of its weights and of its keys' scales follow.
    pub struct IndexBuffers for IndexSlices after batch: BatchSlices {
        table: u32,
        q: Piece,
        k: Vector<u32, QueryWords>,
        /// Written, as bits.
        scores: u32,
        /// Written: how many keys each token sees.
        seen: u32,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of the indexer. The strides of `q` and `k` count pieces.
    pub struct IndexScalars {
        batch: BatchScalars,
        q: Strides,
        k: Strides,
        pages: u32,
        /// The tokens of this launch. The first has the first row of `scores`.
        first_token: u32,
        tokens: u32,
        score_stride: u32,
        columns: u32,
        /// The blocks that share the keys of the same tokens, and the fewest tiles that one takes.
        shares: u32,
        least_tiles: u32,
    }
}

#[derive(CubeType)]
pub struct IndexArgs {
    pub slices: IndexSlices,
    pub scalars: IndexScalars,
    /// The weights, and the keys' scales.
    pub views: Sequence<View>,
    #[cube(comptime)]
    pub bp: IndexBlueprint,
}

reborrow!(IndexArgsExpand);

impl IndexArgs {
    pub fn declare(builder: &mut Builder, bp: IndexBlueprint) -> IndexArgsExpand {
        builder.scope.register_size::<QueryWords>(bp.key_piece() / 4);
        builder.scope.register_size::<PieceWords>(4);
        IndexArgsExpand {
            slices: IndexSlices::declare(builder),
            scalars: IndexScalars::declare(builder),
            views: View::declare(builder, [DType::F32; 2]),
            bp,
        }
    }
}
