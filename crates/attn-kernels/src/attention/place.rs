//! Which pieces of a tile each loader moves, and where they lie in shared memory.

use crate::arch::tile::{chunk_at, swizzle};
use crate::blueprint::{Blueprint, Stages};
use cubecl::prelude::*;

/// How the loaders cover a tile: in passes over its rows, and in each pass in strokes along them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub stages: Stages,
    /// Neighbouring loaders that share a row.
    pub across: u32,
    /// Where there are loaders to spare, the groups of them that share the same rows.
    folds: u32,
    pub pass_rows: u32,
}

impl Sweep {
    fn new(stages: Stages, across: u32, bp: Blueprint) -> Self {
        let spare = if stages.expands_late || across == 1 { bp.loaders() / across / stages.rows } else { 0 };
        let folds = 1 << spare.max(1).ilog2();
        Self { stages, across, folds, pass_rows: bp.loaders() / across / folds }
    }

    /// Eight neighbours write different banks as they expand their pieces.
    pub fn expanding(stages: Stages, bp: Blueprint) -> Self {
        Self::new(stages, 8 / stages.stored.piece_chunks(), bp)
    }

    /// Eight neighbours read 128 bytes in a row, where the copy can put them anywhere.
    pub fn copying(stages: Stages, bp: Blueprint) -> Self {
        match stages.stored.shuffled {
            Some(_) if bp.arch.copies_anywhere() => Self::new(stages, 1, bp),
            None if stages.expands_late && bp.keys().panels > 1 => Self::new(stages, 8, bp),
            _ => Self::expanding(stages, bp),
        }
    }

    pub fn passes(self) -> u32 {
        self.stages.rows.div_ceil(self.pass_rows)
    }

    pub fn strokes(self) -> u32 {
        self.row_pieces().div_ceil(self.stroke_pieces())
    }

    fn stroke_pieces(self) -> u32 {
        self.across * self.folds
    }

    fn row_pieces(self) -> u32 {
        self.stages.panels * 8 / self.stages.stored.piece_chunks()
    }
}

/// One loader's part in a pass.
#[derive(CubeType)]
pub struct Place {
    pub row: u32,
    first_piece: u32,
    first_chunk: u32,
    #[cube(comptime)]
    sweep: Sweep,
}

#[cube]
impl Place {
    pub fn new(pass: u32, #[comptime] sweep: Sweep, #[comptime] bp: Blueprint) -> Place {
        let (run, lane) = (UNIT_POS_X % bp.loaders() / sweep.across, UNIT_POS_X % sweep.across);
        let row = run % sweep.pass_rows + pass * sweep.pass_rows;
        let chunks = sweep.stages.stored.piece_chunks();
        // Loaders of whole chunks write in order, as gfx950's must, and apply the swizzle to what they read.
        let lane = if chunks == 1 && sweep.across == 8 { lane ^ swizzle(row, bp.arch) } else { lane };
        let first_piece = run / sweep.pass_rows * sweep.across + lane;
        Place {
            row,
            first_piece,
            first_chunk: chunk_at(0u32, row, first_piece * chunks, sweep.stages),
            sweep,
        }
    }

    pub fn piece(&self, #[comptime] stroke: u32) -> u32 {
        let sweep = comptime![self.sweep];
        let piece = self.first_piece + stroke * sweep.stroke_pieces();
        // Odd rows take two strokes in the other order, so that neighbouring rows read different banks.
        let swaps = sweep.stages.lands_packed && sweep.across == 4 && (stroke | 1) < sweep.strokes();
        if swaps { piece ^ (self.row % 2 * 4) } else { piece }
    }

    pub fn is_in_tile(&self, #[comptime] stroke: u32) -> bool {
        let sweep = comptime![self.sweep];
        let is_whole = (stroke + 1) * sweep.stroke_pieces() <= sweep.row_pieces();
        let in_row = if is_whole { true.runtime() } else { self.piece(stroke) < sweep.row_pieces() };
        self.row < sweep.stages.rows && in_row
    }

    /// Where chunk `i` of a piece lies.
    pub fn chunk(&self, tile: u32, #[comptime] stroke: u32, i: u32) -> u32 {
        let stages = comptime![self.sweep.stages];
        let ahead = comptime![stroke * self.sweep.stroke_pieces() * stages.stored.piece_chunks()];
        if stages.lands_packed {
            chunk_at(tile, self.row, 2 * self.piece(stroke) + i, stages)
        } else {
            tile + (self.first_chunk ^ (i ^ (ahead % 8))) + ahead / 8 * stages.panel_size()
        }
    }

    /// Where a piece's copy lands. The two halves of a 32-byte sector are fetched apart unless they land side by
    /// side, so a narrow piece may wait in a chunk of its neighbour's, chosen so that no banks conflict.
    pub fn landing(&self, tile: u32, #[comptime] stroke: u32) -> u32 {
        let format = comptime![self.sweep.stages.stored];
        if format.piece_chunks() == 1 {
            self.chunk(tile, stroke, 0u32)
        } else if comptime![self.sweep.stages.lands_packed] {
            let piece = self.piece(stroke);
            chunk_at(tile, self.row, piece / 8 * 16 + piece % 8, comptime![self.sweep.stages])
        } else if format.shuffled.is_some() {
            self.chunk(tile, stroke, 0u32) - self.row % 2 * 8
        } else {
            let piece = self.piece(stroke);
            self.chunk(tile, stroke, (piece ^ (piece / 4) ^ self.row) % 2 * 2 + piece % 2)
        }
    }
}
