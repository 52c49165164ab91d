//! Where a token's bytes lie in a cache and what they mean: one description for the writer and the reader.

use crate::abi::Format;
use crate::abi::number::{Narrow, decode, element, encode};
use crate::chip::{self, Arch, ieee};
use crate::layout::TileType;
use attn_spec::{DType, GROUP_VALUES, GROUPED_LATENT};
use cubecl::prelude::*;

/// The latent or rope part of a slab, which holds one head of one shuffled page: all its tokens' data, then
/// in NVFP4 two scale bytes for each piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Part {
    first_byte: u32,
    pieces: u32,
    page_size: u32,
}

impl Part {
    fn of(format: Format, index: usize) -> Part {
        let (page_size, sizes) = format.shuffled.expect("only a shuffled row has parts");
        let earlier_bytes = format.dtype.row_len(sizes[0] as usize * index) * format.dtype.bytes();
        Part {
            first_byte: page_size * earlier_bytes as u32,
            pieces: sizes[index] / format.piece_values,
            page_size,
        }
    }
}

/// Sixteen tokens' data is interleaved, and the scales of 128, as 32 by 4.
#[cube]
fn locate_in(slot: u32, piece: u32, #[comptime] part: Part) -> (u32, u32) {
    let data = (slot / 16 * part.pieces + piece) * 16 + slot % 16 + part.first_byte / 16;
    let width = part.pieces.min(8);
    let lane = slot % 32 * 4 + slot % 128 / 32;
    let scales = slot / 128 * (128 * part.pieces) + (piece / width * 128 + lane) * width + piece % width;
    (data, scales + (part.first_byte / 2 + part.page_size * part.pieces * 8))
}

/// Where a piece of the token at `slot` of a page lies, counted in pieces, and its scales, counted in
/// pairs of bytes. `start` is where the strides point: the token's row, or its slab.
#[cube]
pub fn locate(start: usize, slot: u32, piece: u32, #[comptime] format: Format) -> (usize, usize) {
    if format.shuffled.is_some() {
        let (first, second) = comptime![(Part::of(format, 0), Part::of(format, 1))];
        let (latent, rope) = (locate_in(slot, piece, first), locate_in(slot, piece - first.pieces, second));
        let in_latent = piece < first.pieces;
        (
            start + select(in_latent, latent.0, rope.0) as usize,
            start * 8 + select(in_latent, latent.1, rope.1) as usize,
        )
    } else {
        let group = piece / comptime![GROUP_VALUES as u32 / format.piece_values];
        (start + (piece + format.first_piece) as usize, start * 8 + (2 * group) as usize + GROUPED_LATENT / 2)
    }
}

/// A piece's `n`th value.
#[cube]
fn value_of<N: Size>(
    piece: Vector<u32, N>,
    scales: u32,
    #[comptime] n: usize,
    #[comptime] dtype: DType,
) -> f32 {
    if dtype == DType::Nvfp4 {
        decode(piece.extract(n / 8) >> (n as u32 % 8 * 4), Narrow::E2M1)
            * element(scales, n as u32 / 16, DType::E4M3)
    } else {
        element(piece.extract(n * dtype.bytes() / 4), comptime![(n % (4 / dtype.bytes())) as u32], dtype)
    }
}

/// The words of one `chunk` of those that a piece fills in a tile.
#[cube]
pub fn decode_chunk<N: Size>(
    piece: Vector<u32, N>,
    scales: u32,
    #[comptime] chunk: usize,
    #[comptime] ty: TileType,
    #[comptime] arch: Arch,
) -> Array<u32> {
    let mut words = Array::<u32>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        words[i] = if ty.stored.dtype == ty.dtype {
            piece.extract(i)
        } else if ty.stored.has_group_scales {
            let n = comptime![(4 * chunk + i) * 2 / ty.dtype.bytes()];
            let pair = chip::widen_scaled(piece.extract(n / 2), n as u32 % 2, f32::reinterpret(scales), arch);
            if ty.dtype == DType::F32 {
                u32::reinterpret(element(pair, i as u32 % 2, DType::BF16))
            } else {
                pair
            }
        } else if ty.dtype == DType::F32 {
            u32::reinterpret(value_of::<N>(piece, scales, 4 * chunk + i, ty.stored.dtype))
        } else if ty.stored.dtype == DType::Nvfp4 {
            let scale = (scales >> (chunk as u32 / 2 * 8)) & 0xff;
            chip::widen_fp4(piece.extract(chunk), i as u32, scale, ty.dtype, arch)
        } else {
            chip::widen(piece.extract(2 * chunk + i / 2), i as u32 % 2, ty.stored.dtype, ty.dtype, arch)
        };
    }
    words
}

/// Quantises the 16 values of `group` into two of `words`, and gives their unrounded scale.
#[cube]
fn quantise_group(
    values: &Array<f32>,
    words: &mut Array<u32>,
    #[comptime] group: usize,
    #[comptime] arch: Arch,
) -> f32 {
    let mut largest = 0.0f32;
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        largest = ieee::larger_size(largest, values[i], arch);
    }
    let scale = ieee::quotient(largest, 6.0f32, arch);
    let inverse = ieee::quotient(1.0f32, scale, arch);
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        words[i / 8] |= encode(ieee::product(values[i], inverse, arch), Narrow::E2M1) << (i as u32 % 8 * 4);
    }
    scale
}

/// The words that store `values`, and in NVFP4 their two scale bytes.
#[cube]
pub fn encode_piece(
    values: &Array<f32>,
    #[comptime] dtype: DType,
    #[comptime] arch: Arch,
) -> (Array<u32>, u32) {
    let mut words = Array::<u32>::new(8usize);
    let mut scales = 0u32;
    if dtype == DType::Nvfp4 {
        let first = quantise_group(values, &mut words, 0usize, arch);
        let second = quantise_group(values, &mut words, 1usize, arch);
        scales = chip::pair(first, second, DType::E4M3, arch);
    } else if dtype == DType::F32 {
        #[unroll]
        for i in 0..values.len() {
            words[i] = u32::reinterpret(values[i]);
        }
    } else {
        #[unroll]
        for i in 0..values.len().comptime() / 2 {
            let byte = 2 * i * dtype.bytes();
            words[byte / 4] |=
                chip::pair(values[2 * i], values[2 * i + 1], dtype, arch) << (byte as u32 % 4 * 8);
        }
    }
    (words, scales)
}
