//! From a stored row to a tile in shared memory, a piece to a thread.
//!
//! A narrow piece is expanded on its way, or where the chip allows it after it has landed in the tile, so
//! that many can be in flight.

use super::place::{Place, Sweep};
use crate::arch::{self, tile::Smem};
use crate::blueprint::{Blueprint, Stages};
use crate::cache::format::locate;
use crate::signature::{Chunk, chunk_of};
use attn_spec::DType;
use cubecl::prelude::*;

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
    #[comptime] sweep: Sweep,
    #[comptime] bp: Blueprint,
) {
    let stages = sweep.stages;
    let format = stages.stored;
    #[unroll]
    for stroke in 0..sweep.strokes() {
        if to.is_in_tile(stroke) {
            let filled = to.piece(stroke) < stages.filled / format.piece_chunks();
            let (at, scales_at) =
                locate(from.start, from.slot, select(filled, to.piece(stroke), 0u32), format);
            let live = from.live && filled;
            let scale_shift = scales_at as u32 % 2 * 16;
            if stages.expands_late || !format.is_narrow() {
                arch::copy::<N>(smem, to.landing(tile, stroke), source, at, live, bp.arch);
                if format.dtype == DType::Nvfp4 {
                    arch::copy_word(smem, to.chunk(tile, stroke, 2u32), words, scales_at / 2, live);
                    if !format.has_paired_scales() {
                        smem.chunks[to.chunk(tile, stroke, 3u32) as usize] = Chunk::new(scale_shift);
                    }
                }
            } else {
                let scales = if format.dtype == DType::Nvfp4 {
                    words[scales_at / 2] >> scale_shift
                } else {
                    0u32.runtime()
                };
                let stored = select(live, source[at], Vector::<u32, N>::new(0u32));
                expand::<N>(stored, select(live, scales, 0u32), to, tile, stroke, smem, stages, bp);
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
    #[comptime] stroke: u32,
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
                arch::widen_fp4(stored.extract(chunk), i as u32, scale, stages.dtype, bp.arch)
            } else {
                let two = stored.extract(2 * chunk + i / 2) >> (i as u32 % 2 * 16);
                arch::widen(two, dtype, stages.dtype, bp.arch)
            };
        }
        smem.chunks[to.chunk(tile, stroke, chunk as u32) as usize] = chunk_of(&words, 0usize);
    }
}

/// Pieces are read together, as far as registers allow, to hide the latency of shared memory. Those of a packed
/// row must be, since expanding one overwrites another.
fn batch_size(sweep: Sweep, bp: Blueprint) -> u32 {
    let most = if bp.has_spare_registers() { 8 } else { 3 };
    if sweep.stages.lands_packed { (most / sweep.strokes()).max(1) * sweep.strokes() } else { most }
}

/// Expands the pieces of a tile, once all have landed.
#[cube]
pub fn expand_tile(tile: u32, smem: &mut Smem, #[comptime] stages: Stages, #[comptime] bp: Blueprint) {
    let sweep = comptime![Sweep::expanding(stages, bp)];
    let pieces = sweep.passes() * sweep.strokes();
    let batch_size = comptime![batch_size(sweep, bp)];
    #[unroll]
    for batch in 0..pieces.div_ceil(batch_size) {
        let (first, end) = (batch * batch_size, pieces.min((batch + 1) * batch_size));
        let mut stored = Array::<Chunk>::new(batch_size as usize);
        let mut scales = Array::<u32>::new(batch_size as usize);
        #[unroll]
        for n in first..end {
            let (place, stroke) = (Place::new(n / sweep.strokes(), sweep, bp), n % sweep.strokes());
            if place.is_in_tile(stroke) {
                stored[(n - first) as usize] = smem.chunks[place.landing(tile, stroke) as usize];
                if stages.stored.dtype == DType::Nvfp4 {
                    let word = smem.chunks[place.chunk(tile, stroke, 2u32) as usize].extract(0usize);
                    let shift = if stages.stored.has_paired_scales() {
                        place.piece(stroke) % 2 * 16
                    } else {
                        smem.chunks[place.chunk(tile, stroke, 3u32) as usize].extract(0usize)
                    };
                    scales[(n - first) as usize] = word >> shift;
                }
            }
        }
        arch::sync_warp();
        #[unroll]
        for n in first..end {
            let (place, at) = (Place::new(n / sweep.strokes(), sweep, bp), (n - first) as usize);
            if place.is_in_tile(n % sweep.strokes()) {
                expand::<Const<4>>(
                    stored[at],
                    scales[at],
                    &place,
                    tile,
                    n % sweep.strokes(),
                    smem,
                    stages,
                    bp,
                );
            }
        }
    }
}
