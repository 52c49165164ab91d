//! Which pieces of a tile each loader moves, and where they lie in shared memory.

use super::tile::{Landing, Operand, Swizzle, Tile, TileType, chunk_at, swizzle};
use cubecl::prelude::*;

/// A held piece of the keys and one of the second cache, each with room for four words of notes.
const HELD_WORDS: u32 = 16;

/// How the loaders cover a tile: in passes over its rows, and in each pass in accesses along them.
#[derive(Clone, Copy, Debug)]
pub struct ThreadMap {
    ty: TileType,
    /// Neighbouring loaders that share a row.
    across: u32,
    /// Where there are loaders to spare, the groups of them that share the same rows.
    folds: u32,
    pub pass_rows: u32,
}

impl ThreadMap {
    fn new(ty: TileType, across: u32) -> Self {
        let spare = ty.loaders / across / ty.rows;
        let folds = 1 << spare.max(1).ilog2();
        Self { ty, across, folds, pass_rows: ty.loaders / across / folds }
    }

    pub fn copying(ty: TileType) -> Self {
        Self::new(ty, ty.row_loaders)
    }

    /// Eight neighbours write different banks as they expand their pieces.
    pub fn expanding(ty: TileType) -> Self {
        Self::new(ty, 8 / ty.piece_chunks())
    }

    pub fn passes(self) -> u32 {
        self.ty.rows.div_ceil(self.pass_rows)
    }

    pub fn accesses(self) -> u32 {
        self.row_pieces().div_ceil(self.access_pieces())
    }

    /// The loaders of the first fold.
    pub fn first_loaders(self) -> u32 {
        self.across * self.pass_rows
    }

    /// Those in which every loader takes part, over all passes.
    pub fn whole_accesses(self) -> u32 {
        (self.ty.rows / self.pass_rows) * (self.row_pieces() / self.access_pieces())
    }

    pub fn held_words(self) -> u32 {
        self.passes() * self.accesses() * HELD_WORDS
    }

    pub fn access_pieces(self) -> u32 {
        self.across * self.folds
    }

    /// Whether the pieces of an access all exist, and lie a constant way after those of the first.
    pub fn is_regular(self, access: u32) -> bool {
        let (ty, end) = (self.ty, (access + 1) * self.access_pieces());
        self.across == 8 && ty.stored.shuffled.is_none() && end <= ty.chunks(ty.columns) / ty.piece_chunks()
    }

    fn row_pieces(self) -> u32 {
        self.ty.panels * 8 / self.ty.piece_chunks()
    }
}

/// The row that a loader copies in a pass over any tile of this type.
#[cube]
pub fn copied_row(thread: u32, pass: u32, #[comptime] ty: TileType) -> u32 {
    Place::new(0u32, thread, pass, comptime![ThreadMap::copying(ty)]).row
}

/// One loader's part in a pass over one tile.
#[derive(CubeType)]
pub struct Place {
    pub row: u32,
    pass: u32,
    /// A row that is whole periods of the swizzle before that, and how many chunks.
    like_row: u32,
    ahead: u32,
    tile_start: u32,
    first_piece: u32,
    first_chunk: u32,
    #[cube(comptime)]
    pub ty: TileType,
    #[cube(comptime)]
    pub map: ThreadMap,
}

#[cube]
impl Place {
    pub fn copying(tile: &Tile, pass: u32) -> Place {
        Place::new(tile.start, UNIT_POS_X, pass, comptime![ThreadMap::copying(tile.ty)])
    }

    pub fn expanding(tile: &Tile, pass: u32) -> Place {
        Place::new(tile.start, UNIT_POS_X, pass, comptime![ThreadMap::expanding(tile.ty)])
    }

    fn new(tile_start: u32, thread: u32, pass: u32, #[comptime] map: ThreadMap) -> Place {
        let (run, lane) = (thread % map.ty.loaders / map.across, thread % map.across);
        let row = run % map.pass_rows + pass * map.pass_rows;
        // Passes that differ only by a constant share their registers.
        let repeats = map.ty.piece_chunks() > 1 && map.pass_rows % map.ty.swizzle.period() == 0;
        let like_row = if repeats { run % map.pass_rows } else { row };
        let ahead = if repeats { pass * map.ty.ahead(0, map.pass_rows) } else { 0u32.runtime() };
        let chunks = map.ty.piece_chunks();
        // Loaders of whole chunks write in order, as some chips' must, and apply the swizzle to what they read.
        let lane =
            if chunks == 1 && map.across == 8 { lane ^ swizzle(like_row, map.ty.swizzle) } else { lane };
        let first_piece = run / map.pass_rows * map.across + lane;
        let first_chunk = chunk_at(0u32, like_row, first_piece * chunks, map.ty);
        Place { row, pass, like_row, ahead, tile_start, first_piece, first_chunk, ty: map.ty, map }
    }

    pub fn piece(&self, #[comptime] access: u32) -> u32 {
        let map = comptime![self.map];
        let piece = self.first_piece + access * map.access_pieces();
        // Odd rows take two accesses in the other order, so that neighbouring rows read different banks.
        let swaps = map.ty.landing == Landing::Packed && map.across == 4 && (access | 1) < map.accesses();
        if swaps { piece ^ (self.like_row % 2 * 4) } else { piece }
    }

    pub fn is_in_tile(&self, #[comptime] access: u32) -> bool {
        let map = comptime![self.map];
        let is_whole = (access + 1) * map.access_pieces() <= map.row_pieces();
        let in_row = if is_whole { true.runtime() } else { self.piece(access) < map.row_pieces() };
        self.row < map.ty.rows && in_row
    }

    /// Constants are added as an index, where they can become part of an instruction.
    fn index(&self, in_tile: u32, #[comptime] panels: u32) -> usize {
        (self.tile_start + in_tile) as usize + (self.ahead + comptime![self.ty.ahead(panels, 0)]) as usize
    }

    /// Where chunk `i` of a piece lies.
    pub fn chunk(&self, #[comptime] access: u32, i: u32) -> usize {
        let ty = comptime![self.ty];
        let ahead = comptime![access * self.map.access_pieces() * ty.piece_chunks()];
        if ty.landing == Landing::Packed {
            self.index(chunk_at(0u32, self.like_row, 2 * self.piece(access) + i, ty), 0u32)
        } else if ty.swizzle == Swizzle::Padded {
            self.index(self.first_chunk + i + ahead % 8, ahead / 8)
        } else {
            self.index(self.first_chunk ^ (i ^ (ahead % 8)), ahead / 8)
        }
    }

    /// Where the first piece of an access lands, of the warp that starts at `thread`. Whole chunks land in order.
    pub fn warp_landing(&self, #[comptime] access: u32, thread: u32) -> usize {
        let map = comptime![self.map];
        let run = thread / map.across;
        let first =
            8 * (run % map.pass_rows + self.pass * map.pass_rows) + run / map.pass_rows * map.ty.panel_size();
        self.index(first, access * map.folds)
    }

    /// Where a held piece waits, before its notes.
    pub fn held(&self, #[comptime] access: u32) -> usize {
        let (accesses, side) = comptime![(self.map.accesses(), u32::from(self.ty.operand != Operand::Keys))];
        ((self.pass * accesses + access) * HELD_WORDS + 8 * side) as usize
    }

    /// Where a piece's copy lands. The two halves of a 32-byte sector are fetched apart unless they land side by
    /// side, so a narrow piece may wait in a chunk of its neighbour's, chosen so that no banks conflict.
    pub fn landing(&self, #[comptime] access: u32) -> usize {
        let ty = comptime![self.ty];
        let piece = self.piece(access);
        if ty.piece_chunks() == 1 {
            self.chunk(access, 0u32)
        } else if ty.landing == Landing::Packed {
            self.index(chunk_at(0u32, self.like_row, piece / 8 * 16 + piece % 8, ty), 0u32)
        } else if ty.stored.shuffled.is_some() {
            self.chunk(access, 0u32) - (self.like_row % 2 * 8) as usize
        } else {
            self.chunk(access, self.own_of_four(access))
        }
    }

    /// Which of the four chunks of two neighbouring pieces this one lands in, counted as in [`Self::chunk`].
    fn own_of_four(&self, #[comptime] access: u32) -> u32 {
        let piece = self.piece(access);
        (piece ^ (piece / 4) ^ self.like_row) % 2 * 2 + piece % 2
    }

    /// A chunk that no piece lands in, for this one's scales.
    pub fn scale_landing(&self, #[comptime] access: u32) -> usize {
        self.chunk(
            access,
            if comptime![self.ty.stored.shuffled.is_some()] {
                2u32.runtime()
            } else {
                self.own_of_four(access) ^ 2
            },
        )
    }
}
