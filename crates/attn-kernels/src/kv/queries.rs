//! Queries that stay in registers. The partners of a row take turns at its chunks.

use super::format::decode_chunk;
use super::loose::read_piece;
use super::owner::Owner;
use super::split::split_pair;
use crate::abi::{Args, Chunk, Item, QueryWords};
use crate::chip::Block;
use crate::layout::{Landing, Operand, Smem, Tile, TileType, lane_row, part};
use cubecl::prelude::*;

#[cube]
pub fn hold_queries(item: &Item, tile: &Tile, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    let problem = comptime![args.problem];
    let (first, rope) = tile.split(problem.head_size - problem.rope_size, Operand::QueryRope);
    let owner = Owner::of(item, lane_row(0usize, block.warps), args, block);
    hold_row(&args.slices.q, owner.offset(&args.scalars.q), args.scalars.first_q, &first, smem, block);
    if problem.rope_size > 0 {
        hold_row(
            &args.slices.q_rope,
            owner.offset(&args.scalars.q_rope),
            args.scalars.first_q_rope,
            &rope,
            smem,
            block,
        );
    }
}

/// The words of a piece of the row at `start`. A loose one lies `first` elements further on.
#[cube]
fn piece_of(
    source: &[Vector<u32, QueryWords>],
    start: usize,
    first: u32,
    piece: u32,
    #[comptime] ty: TileType,
) -> Chunk {
    if ty.padding.is_some() {
        read_piece::<QueryWords>(source, start + first as usize, piece, ty)
    } else {
        let (stored, mut words) = (source[start + piece as usize], Chunk::new(0u32));
        #[unroll]
        for i in 0..QueryWords::value() {
            words.insert(i, stored.extract(i));
        }
        words
    }
}

#[cube]
pub fn hold_row(
    source: &[Vector<u32, QueryWords>],
    start: usize,
    first: u32,
    tile: &Tile,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (ty, partners) = comptime![(tile.ty, block.warps.fragment.partners)];
    // The elements of a held chunk. In f32 they come from two pieces.
    let elements = comptime![ty.stored.piece_values.max(8)];
    let chunks = comptime![ty.columns / elements];
    #[unroll]
    for step in 0..chunks.div_ceil(partners) {
        let chunk = part(block.warps) + step * partners;
        let exists = if (step + 1) * partners <= chunks { true.runtime() } else { chunk < chunks };
        let at = select(exists, chunk, 0u32) * ty.chunks(elements);
        let (high, low) =
            (tile.part(false).held_chunk(step, partners), tile.part(true).held_chunk(step, partners));
        if ty.landing == Landing::Split {
            let fours = (piece_of(source, start, first, at, ty), piece_of(source, start, first, at + 1, ty));
            #[unroll]
            for i in 0..4usize {
                let four = if i < 2 { fours.0 } else { fours.1 };
                let (one, other) = (four.extract(2 * i % 4), four.extract(2 * i % 4 + 1));
                let parts = split_pair(f32::reinterpret(one), f32::reinterpret(other), true, block.arch);
                smem.queries[high + i] = select(exists, parts.0, 0u32);
                smem.queries[low + i] = select(exists, parts.1, 0u32);
            }
        } else {
            let words = decode_chunk::<Const<4>>(
                piece_of(source, start, first, at, ty),
                0u32,
                0usize,
                ty,
                block.arch,
            );
            #[unroll]
            for i in 0..4usize {
                smem.queries[high + i] = select(exists, words[i], 0u32);
            }
        }
    }
}
