//! From a stored row to a tile in shared memory, a piece to a thread.
//!
//! A narrow piece is expanded on its way, or where the chip allows it after it has landed in the tile, so
//! that many can be in flight. A held piece is loaded into registers, and lands when the tile is free.

use super::format::{decode_chunk, locate};
use super::loose::read_piece;
use super::split::split_tile;
use crate::abi::{Args, Chunk, PieceWords, QueryWords, SecondWords, chunk_of};
use crate::chip::{self, Arch, Block};
use crate::layout::{Landing, Operand, Place, Smem, ThreadMap, Tile, TileType};
use attn_spec::{DType, GROUP_VALUES, GROUPED_LATENT};
use cubecl::prelude::*;

/// Where the notes on a held piece lie, after its words.
const LIVE: usize = 4;
const SCALES: usize = 5;
const SCALE_SHIFT: usize = 6;

/// A row in global memory. One that is not `live` arrives as zeros, and must still have a `start` in range.
#[derive(CubeType)]
pub struct Row {
    pub start: usize,
    /// Its place in its page.
    pub slot: u32,
    pub live: bool,
}

/// Copies this thread's pieces of a row, from the tensor that its tile is for.
#[cube]
pub fn copy_row(from: Row, to: &Place, args: &Args, smem: &mut Smem, #[comptime] arch: Arch) {
    let (slices, scalars) = (&args.slices, &args.scalars);
    match comptime![to.ty.operand] {
        Operand::Queries => {
            copy_pieces::<QueryWords>(&slices.q, scalars.first_q, from, to, &slices.k_words, smem, arch)
        }
        Operand::QueryRope => copy_pieces::<QueryWords>(
            &slices.q_rope,
            scalars.first_q_rope,
            from,
            to,
            &slices.k_words,
            smem,
            arch,
        ),
        Operand::Keys => {
            copy_pieces::<PieceWords>(&slices.k, scalars.first_k, from, to, &slices.k_words, smem, arch)
        }
        _ => copy_pieces::<SecondWords>(
            &slices.second,
            scalars.first_second,
            from,
            to,
            &slices.k_words,
            smem,
            arch,
        ),
    }
}

/// The same from any `source`, which is also given as `scale_words`. A loose row lies `first` elements further on.
#[cube]
pub fn copy_pieces<N: Size>(
    source: &[Vector<u32, N>],
    first: u32,
    from: Row,
    to: &Place,
    scale_words: &[u32],
    smem: &mut Smem,
    #[comptime] arch: Arch,
) {
    let (ty, format, map) = comptime![(to.ty, to.ty.stored, to.map)];
    let has_scales = format.has_scales();
    #[unroll]
    for access in 0..map.accesses() {
        if to.is_in_tile(access) {
            let filled = to.piece(access) < ty.chunks(ty.columns) / ty.piece_chunks();
            let (at, scales_at) =
                locate(from.start, from.slot, select(filled, to.piece(access), 0u32), format);
            let live = from.live && filled;
            let scale_shift = scales_at as u32 % 2 * 16;
            if ty.padding.is_some() {
                let stored = read_piece::<N>(source, from.start + first as usize, to.piece(access), ty);
                expand::<Const<4>>(select(live, stored, Chunk::new(0u32)), 0u32, to, access, smem, arch);
            } else if ty.is_held {
                // Nothing is computed from a piece until it lands, since that would wait for its load.
                let (stored, held) = (source[at], to.held(access));
                #[unroll]
                for i in 0..N::value() {
                    smem.pieces[held + i] = stored.extract(i);
                }
                smem.pieces[held + LIVE] = live as u32;
                if has_scales {
                    smem.pieces[held + SCALES] = scale_words[scales_at / 2];
                    smem.pieces[held + SCALE_SHIFT] = scale_shift;
                }
            } else if ty.expands_early() {
                let scales =
                    if has_scales { scale_words[scales_at / 2] >> scale_shift } else { 0u32.runtime() };
                let stored = select(live, source[at], Vector::<u32, N>::new(0u32));
                expand::<N>(stored, select(live, scales, 0u32), to, access, smem, arch);
            } else {
                let landing = if arch.has_scalar_registers {
                    to.warp_landing(access, smem.first_lane)
                } else {
                    to.landing(access)
                };
                // A constant that is added last becomes part of the instruction.
                let at = if comptime![map.is_regular(access) && !arch.has_scalar_registers] {
                    locate(from.start, from.slot, to.piece(0u32), format).0
                        + (access * map.access_pieces()) as usize
                } else {
                    at
                };
                chip::start_copy::<Vector<u32, N>>(smem, landing as u32, source, at, live, arch);
                if format.has_group_scales {
                    // Whoever expands a row finds all its scales beside their first piece.
                    if comptime![access * map.access_pieces() < ThreadMap::expanding(ty).access_pieces()] {
                        let at = from.start + comptime![GROUPED_LATENT / format.piece_values as usize];
                        chip::start_copy::<Vector<u32, N>>(
                            smem,
                            to.scale_landing(access) as u32,
                            source,
                            at,
                            live,
                            arch,
                        );
                    }
                } else if has_scales {
                    chip::copy_word(smem, to.scale_landing(access) as u32, scale_words, scales_at / 2, live);
                    if format.dtype == DType::Nvfp4 && !format.has_paired_scales() {
                        smem.chunks[to.chunk(access, 3u32)] = Chunk::new(scale_shift);
                    }
                }
            }
        }
    }
}

/// The parts of a tile that come from different tensors.
#[cube]
pub fn parts_of(tile: &Tile, #[comptime] block: Block) -> Sequence<Tile> {
    tile.divide(comptime![block.parts(tile.ty)])
}

/// Writes the pieces that this thread holds of a tile.
#[cube]
pub fn land_tile(tile: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let parts = parts_of(tile, block);
    #[unroll]
    for n in 0..parts.len() {
        land_part(parts.index(n), smem, block.arch);
    }
}

#[cube]
fn land_part(tile: &Tile, smem: &mut Smem, #[comptime] arch: Arch) {
    let map = comptime![ThreadMap::copying(tile.ty)];
    #[unroll]
    for n in 0..map.passes() * map.accesses() {
        let (to, access) = (Place::copying(tile, n / map.accesses()), n % map.accesses());
        if to.is_in_tile(access) {
            let held = to.held(access);
            let live = smem.pieces[held + LIVE] == 1;
            let mut words = Array::<u32>::new(4usize);
            #[unroll]
            for i in 0..4usize {
                words[i] = select(live, smem.pieces[held + i], 0u32);
            }
            let scales = select(live, smem.pieces[held + SCALES] >> smem.pieces[held + SCALE_SHIFT], 0u32);
            expand::<Const<4>>(chunk_of(&words, 0usize), scales, &to, access, smem, arch);
        }
    }
}

#[cube]
fn expand<N: Size>(
    stored: Vector<u32, N>,
    scales: u32,
    to: &Place,
    #[comptime] access: u32,
    smem: &mut Smem,
    #[comptime] arch: Arch,
) {
    #[unroll]
    for chunk in 0..comptime![to.ty.piece_chunks() as usize] {
        let words = decode_chunk::<N>(stored, scales, chunk, to.ty, arch);
        smem.chunks[to.chunk(access, chunk as u32)] = chunk_of(&words, 0usize);
    }
}

/// (How many pieces are read together, how many such batches are read before their turn), as far as registers allow, to hide
/// the latency of shared memory. Those of a packed row must be read together, since expanding one overwrites another.
fn batches(ty: TileType, block: Block) -> (u32, u32) {
    let most = if block.expanders() > 0 { chip::expanded_together(block) } else { 3 };
    let accesses = ThreadMap::expanding(ty).accesses();
    if ty.landing == Landing::Packed {
        ((most / accesses).max(1) * accesses, 0)
    } else if ty.stored.has_group_scales {
        (2, 1)
    } else {
        (most, 0)
    }
}

/// Makes a tile what products read, once all its pieces have landed.
#[cube]
pub fn expand_tile(tile: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let parts = parts_of(tile, block);
    #[unroll]
    for n in 0..parts.len() {
        let part = parts.index(n);
        match comptime![part.ty.landing] {
            Landing::Transposed => chip::transpose(part, smem),
            Landing::Split => split_tile(part, smem, block),
            Landing::Raw | Landing::Packed => widen_tile(part, smem, block),
            _ => {}
        }
    }
}

#[cube]
fn widen_tile(tile: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let (format, map) = comptime![(tile.ty.stored, ThreadMap::expanding(tile.ty))];
    let (pieces, (batch_size, ahead)) = comptime![(map.passes() * map.accesses(), batches(tile.ty, block))];
    let held = comptime![batch_size * (1 + ahead)];
    let (mut stored, mut scales) = (Array::<Chunk>::new(held as usize), Array::<u32>::new(held as usize));
    let mut groups = Chunk::new(0u32);
    #[unroll]
    for batch in 0..pieces.div_ceil(batch_size) {
        let (first, end) = (batch * batch_size, pieces.min((batch + 1) * batch_size));
        let first_unread = comptime![if batch == 0 { 0 } else { pieces.min(first + ahead * batch_size) }];
        #[unroll]
        for n in first_unread..pieces.min(first + held) {
            let (place, access) = (Place::expanding(tile, n / map.accesses()), n % map.accesses());
            if place.is_in_tile(access) {
                stored[(n % held) as usize] = smem.chunks[place.landing(access)];
                if format.has_group_scales {
                    if access == 0 {
                        groups = smem.chunks[place.scale_landing(access)];
                    }
                    let group = place.piece(access) / comptime![GROUP_VALUES as u32 / format.piece_values];
                    let pair = (
                        select(group % 2 == 0, groups.extract(0usize), groups.extract(1usize)),
                        select(group % 2 == 0, groups.extract(2usize), groups.extract(3usize)),
                    );
                    scales[(n % held) as usize] = select(group < 2, pair.0, pair.1);
                } else if format.has_scales() {
                    let word = smem.chunks[place.scale_landing(access)].extract(0usize);
                    let shift = if format.has_paired_scales() {
                        place.piece(access) % 2 * 16
                    } else {
                        smem.chunks[place.chunk(access, 3u32)].extract(0usize)
                    };
                    scales[(n % held) as usize] = word >> shift;
                }
            }
        }
        chip::sync_warp();
        #[unroll]
        for n in first..end {
            let (place, at) = (Place::expanding(tile, n / map.accesses()), (n % held) as usize);
            if place.is_in_tile(n % map.accesses()) {
                expand::<Const<4>>(stored[at], scales[at], &place, n % map.accesses(), smem, block.arch);
            }
        }
    }
}
