//! Rows whose size is not a multiple of 8, which may start and end inside a word.

use crate::abi::{Chunk, bits_before, chunk_of};
use crate::layout::TileType;
use cubecl::prelude::*;

/// A piece of the row that starts at element `start` of a slice of single words, with zeros past the row's end.
#[cube]
pub fn read_piece<N: Size>(
    source: &[Vector<u32, N>],
    start: usize,
    piece: u32,
    #[comptime] ty: TileType,
) -> Chunk {
    let (bits, count) = comptime![(8 * ty.stored.dtype.bytes() as u32, ty.stored.piece_bytes() / 4)];
    let (per_word, size) = comptime![(32 / bits as usize, ty.columns - ty.padding.unwrap())];
    let column = piece * ty.stored.piece_values;
    let (first, last) = ((start + column as usize) / per_word, (start + (size - 1) as usize) / per_word);
    let mut words = Array::<u32>::new(5usize);
    #[unroll]
    for i in 0..comptime![count + usize::from(per_word > 1)] {
        words[i] = source[(first + i).min(last)].extract(0usize);
    }
    let (shift, own_bits) = (start as u32 % per_word as u32 * bits, (size - column.min(size)) * bits);
    #[unroll]
    for i in 0..4usize {
        let shifted = (words[i] >> shift) | ((words[i + 1] << 1) << (31 - shift));
        words[i] = shifted & bits_before(own_bits, i as u32);
    }
    chunk_of(&words, 0usize)
}
