//! From a stored row to a tile of 16-bit values, a piece to a thread.
//!
//! A narrow piece is expanded on its way, or where the chip allows it after it has landed in the first of
//! its own chunks, so that many can be in flight.

use crate::arch::{
    self,
    tile::{Smem, swizzle},
};
use crate::blueprint::{Blueprint, Stages};
use crate::cache::format::locate;
use crate::signature::{Chunk, chunk_of};
use attn_spec::DType;
use cubecl::prelude::*;

impl Stages {
    /// The loaders that share a row: each has one piece of every panel.
    pub fn row_loaders(self) -> u32 {
        8 / self.stored.piece_chunks()
    }

    /// The rows that all loaders copy at once.
    pub fn pass_rows(self, bp: Blueprint) -> u32 {
        bp.loaders() / self.row_loaders()
    }

    pub fn passes(self, bp: Blueprint) -> u32 {
        self.rows.div_ceil(self.pass_rows(bp))
    }
}

/// This thread's part in a pass over a tile.
#[derive(CubeType)]
pub struct Place {
    pub row: u32,
    /// Its piece of the first panel.
    piece: u32,
    /// Where that piece's first chunk lies in the tile. Chunk `i` lies at this `^ i`.
    first: u32,
}

#[cube]
impl Place {
    /// Loaders write in order, as gfx950's copies must, and apply the swizzle to what they read.
    pub fn new(pass: u32, #[comptime] stages: Stages, #[comptime] bp: Blueprint) -> Place {
        let (lanes, chunks) = (stages.row_loaders(), stages.stored.piece_chunks());
        let row = UNIT_POS_X % bp.loaders() / lanes + pass * stages.pass_rows(bp);
        let (lane, swizzle) = (UNIT_POS_X % lanes, swizzle(row, bp.arch));
        Place { row, piece: lane ^ (swizzle / chunks), first: row * 8 + lane * chunks + swizzle % chunks }
    }

    fn chunk(
        &self,
        tile: u32,
        #[comptime] panel: u32,
        #[comptime] i: u32,
        #[comptime] stages: Stages,
    ) -> u32 {
        tile + (self.first ^ i) + panel * stages.panel_size()
    }
}

/// A row in global memory. One that is not `live` arrives as zeros, and must still have a `start` in range.
#[derive(CubeType)]
pub struct Row {
    pub start: usize,
    /// Its place in its page.
    pub slot: u32,
    pub live: bool,
}

/// Copies this thread's pieces of a row. `words` is `source` again, for NVFP4's scales.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn copy_row<N: Size>(
    source: &[Vector<u32, N>],
    words: &[u32],
    from: Row,
    to: &Place,
    tile: u32,
    smem: &mut Smem,
    #[comptime] stages: Stages,
    #[comptime] bp: Blueprint,
) {
    let format = stages.stored;
    if to.row < stages.rows {
        #[unroll]
        for panel in 0..stages.panels {
            let piece = to.piece + panel * stages.row_loaders();
            let filled = piece < stages.filled / format.piece_chunks();
            let (at, scales_at) = locate(from.start, from.slot, select(filled, piece, 0u32), format);
            let live = from.live && filled;
            let scale_shift = scales_at as u32 % 2 * 16;
            if stages.expands_late || !format.is_narrow() {
                arch::copy::<N>(smem, to.chunk(tile, panel, 0u32, stages), source, at, live, bp.arch);
                if format.dtype == DType::Nvfp4 {
                    arch::copy_word(smem, to.chunk(tile, panel, 1u32, stages), words, scales_at / 2, live);
                    smem.chunks[to.chunk(tile, panel, 2u32, stages) as usize] = Chunk::new(scale_shift);
                }
            } else {
                let scales = if format.dtype == DType::Nvfp4 {
                    words[scales_at / 2] >> scale_shift
                } else {
                    0u32.runtime()
                };
                let stored = select(live, source[at], Vector::<u32, N>::new(0u32));
                expand::<N>(stored, select(live, scales, 0u32), to, tile, panel, smem, stages, bp);
            }
        }
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn expand<N: Size>(
    stored: Vector<u32, N>,
    scales: u32,
    to: &Place,
    tile: u32,
    #[comptime] panel: u32,
    smem: &mut Smem,
    #[comptime] stages: Stages,
    #[comptime] bp: Blueprint,
) {
    let dtype = stages.stored.dtype;
    #[unroll]
    for chunk in 0..stages.stored.piece_chunks() as usize {
        let mut words = Array::<u32>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            words[i] = if dtype == DType::Nvfp4 {
                let scale = (scales >> (chunk as u32 / 2 * 8)) & 0xff;
                arch::widen_fp4(stored.extract(chunk), i as u32, scale, bp.compute_type(), bp.arch)
            } else {
                let two = stored.extract(2 * chunk + i / 2) >> (i as u32 % 2 * 16);
                arch::widen(two, dtype, bp.compute_type(), bp.arch)
            };
        }
        smem.chunks[to.chunk(tile, panel, chunk as u32, stages) as usize] = chunk_of(&words, 0usize);
    }
}

/// The pieces that are read together, to hide the latency of shared memory.
const BATCH: u32 = 3;

/// Expands the pieces that the loader of this thread's number has copied, once they have landed.
#[cube]
pub fn expand_tile(tile: u32, smem: &mut Smem, #[comptime] stages: Stages, #[comptime] bp: Blueprint) {
    let pieces = stages.passes(bp) * stages.panels;
    #[unroll]
    for batch in 0..pieces.div_ceil(BATCH) {
        let (first, end) = (batch * BATCH, pieces.min(batch * BATCH + BATCH));
        let mut stored = Array::<Chunk>::new(BATCH as usize);
        let mut scales = Array::<u32>::new(BATCH as usize);
        #[unroll]
        for n in first..end {
            let (place, panel) = (Place::new(n / stages.panels, stages, bp), n % stages.panels);
            if place.row < stages.rows {
                stored[(n - first) as usize] = smem.chunks[place.chunk(tile, panel, 0u32, stages) as usize];
                if stages.stored.dtype == DType::Nvfp4 {
                    let word = smem.chunks[place.chunk(tile, panel, 1u32, stages) as usize].extract(0usize);
                    let shift = smem.chunks[place.chunk(tile, panel, 2u32, stages) as usize].extract(0usize);
                    scales[(n - first) as usize] = word >> shift;
                }
            }
        }
        #[unroll]
        for n in first..end {
            let (place, at) = (Place::new(n / stages.panels, stages, bp), (n - first) as usize);
            if place.row < stages.rows {
                expand::<Const<4>>(stored[at], scales[at], &place, tile, n % stages.panels, smem, stages, bp);
            }
        }
    }
}
