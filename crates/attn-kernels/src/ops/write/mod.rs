//! Writes new tokens into a cache, and their queries beside it. After any norm and RoPE, every f32 step is a single rounded
//! operation, so without those all chips write the same bytes.

mod blueprint;
mod piece;
mod token;

use super::flat::flat_block;
use crate::abi::{Chunk, FLAT_THREADS, Grain, chunk_of, report};
use crate::chip::{self, Arch, ieee};
use crate::kv::{encode_piece, locate, store};
use crate::layout::Smem;
use crate::plan::report_falling_offsets;
use attn_spec::{Status, TOKEN_SCALES};
pub use blueprint::*;
use cubecl::prelude::*;
use piece::Pieces;
use token::Token;

#[cube]
pub fn write(args: &mut WriteArgs) {
    let bp = comptime![args.bp];
    if bp.arch.has_pdl {
        prefetch_angles(args);
        chip::await_previous_kernel();
        chip::admit_next_kernel();
    }
    let mut smem = Smem::new(1u32, FLAT_THREADS + 4, comptime![(1, 1)], 0u32);
    #[unroll]
    for n in 0..args.parts.len() {
        let own = args.parts.index(n);
        let block = flat_block() - own.first_block;
        if block < own.blocks {
            write_part(
                block * FLAT_THREADS + UNIT_POS_X,
                args,
                &mut smem,
                n,
                comptime![bp.parts[n].unwrap()],
            );
        }
    }
    if comptime![bp.listed_page_size.is_none()] {
        if flat_block() == 0 {
            report_falling_offsets(
                args.lists.index(0usize),
                args.batch.index(0usize),
                &args.slices.status,
                FLAT_THREADS,
            );
        }
    }
}

/// A token's angles are a second trip to memory, after its position. The kernel before may still change either, which would only
/// waste this request to the L2 cache.
#[cube]
fn prefetch_angles(args: &WriteArgs) {
    if let Some(rope) = comptime![args.bp.rope.filter(|rope| rope.has_positions)] {
        let (token, table) = (flat_block() * FLAT_THREADS + UNIT_POS_X, args.rows.index(rope.table));
        if comptime![table.ty.grain == Grain::Chunks] {
            if token < args.scalars.tokens {
                let position = chip::peek(
                    &args.slices.positions,
                    token as usize * args.scalars.positions.stride as usize,
                );
                let start = table.start(0u32, 0u32, position.min(args.scalars.angles - 1));
                chip::prefetch::<Chunk>(
                    table.chunks.index(0usize),
                    start,
                    comptime![rope.size * table.ty.dtype.bytes() as u32],
                );
            }
        }
    }
}

/// Threads past the last token repeat it, but write nothing.
#[cube]
fn write_part(
    thread: u32,
    args: &mut WriteArgs,
    smem: &mut Smem,
    #[comptime] index: usize,
    #[comptime] part: PartType,
) {
    let (interleave, lanes, groups) =
        comptime![(part.interleave(), part.lanes(), part.heads / part.together)];
    let (lane, row) = (thread / interleave % lanes, thread / (interleave * lanes));
    let (wanted, first_head) =
        (row / groups * interleave + thread % interleave, row % groups * part.together);
    let number = wanted.min(args.scalars.tokens - 1);

    let steps = comptime![part.steps()];
    let mut pieces = Sequence::<Pieces>::new();
    #[unroll]
    for n in 0..comptime![steps.len()] {
        pieces.push(Pieces::read(lane, number, first_head, args, comptime![steps[n]], part));
    }
    let token = Token::find(number, args);
    let is_written = if part.is_cached { token.is_stored & (wanted == number) } else { wanted == number };
    let inverses = inverse_roots(&pieces, args.parts.index(index).epsilon, smem, part, args.bp.arch);
    let position = token.position.min(args.scalars.angles - 1);
    let mut values = Sequence::<Sequence<Array<f32>>>::new();
    #[unroll]
    for n in 0..pieces.len() {
        values.push(pieces.index(n).values(position, &inverses, args, part));
    }

    let is_turned = comptime![steps.iter().any(|step| step.segment.turned_from.is_some())];
    let is_lost = if is_turned { position != token.position } else { false.runtime() };
    if is_lost && is_written {
        report(&args.slices.status, Status::BAD_LENGTH);
    }
    #[unroll]
    for head in 0..part.together as usize {
        let place = if part.is_cached {
            (token.page, token.slot, first_head + head as u32)
        } else {
            (0u32.runtime(), number, first_head + head as u32)
        };
        let (factor, can_divide) = factor_of(token.request, place.2, args, index, part);
        multiply(&mut values, head, factor, args.bp.arch);
        if let Some(scales) = part.token_scales {
            let scale = fit(&mut values, head, smem, part, args.bp);
            if is_written && lane % part.sharers() == 0 {
                let rows = args.rows.index_mut(scales);
                let start = rows.start(place.0, place.1, place.2);
                let mut word = Array::<u32>::new(1usize);
                word[0] = u32::reinterpret(scale);
                store(
                    rows,
                    &word,
                    start,
                    (lane / part.sharers(), part.lanes().runtime()),
                    1usize,
                    comptime![args.bp.arch],
                );
            }
        }
        #[unroll]
        for n in 0..pieces.len() {
            if is_written && pieces.index(n).exists {
                let own = values.index_mut(n).index_mut(head);
                let mut is_spoilt = false;
                if is_turned || part.scale.is_some() {
                    if is_lost || !can_divide {
                        is_spoilt = spoil(own);
                    }
                    if is_spoilt && !can_divide {
                        report(&args.slices.status, Status::BAD_SCALE);
                    }
                }
                store_piece(
                    &*own,
                    is_spoilt,
                    pieces.index(n).column,
                    place,
                    args,
                    comptime![steps[n].segment],
                );
            }
        }
    }
    if part.is_cached {
        if !token.is_stored {
            token.report_bad_slot(args);
        }
    }
}

/// The word of the lane of the same row whose number differs in one bit.
#[cube]
fn neighbour(
    word: u32,
    #[comptime] level: u32,
    smem: &mut Smem,
    #[comptime] part: PartType,
    #[comptime] arch: Arch,
) -> u32 {
    chip::exchange(word, comptime![part.interleave() << level], smem, arch)
}

/// What a norm multiplies each head by, beside its weights.
#[cube]
fn inverse_roots(
    pieces: &Sequence<Pieces>,
    epsilon: f32,
    smem: &mut Smem,
    #[comptime] part: PartType,
    #[comptime] arch: Arch,
) -> Array<f32> {
    let mut inverses = Array::<f32>::new(part.together as usize);
    #[unroll]
    for head in 0..part.has_norm as usize * part.together as usize {
        let mut sum = 0.0f32;
        #[unroll]
        for n in 0..pieces.len() {
            let piece = pieces.index(n);
            if comptime![piece.step.is_normed] {
                sum += piece.sum_of_squares(head);
            }
        }
        #[unroll]
        for level in 0..part.lanes().ilog2() {
            sum += f32::reinterpret(neighbour(u32::reinterpret(sum), level, smem, part, arch));
        }
        let mean = fma(sum, comptime![1.0 / part.first().size as f32], epsilon);
        // One of Newton's steps makes up for what the logarithm loses.
        let rough = chip::exp2(chip::log2(mean, arch) * -0.5f32, arch);
        inverses[head] = rough * fma(mean * rough, rough * -0.5f32, 1.5f32);
    }
    inverses
}

/// (the reciprocal of a head's scale, whether there is one). Calibration gives a scale of 0 to a head of zeros.
#[cube]
fn factor_of(
    request: u32,
    head: u32,
    args: &WriteArgs,
    #[comptime] index: usize,
    #[comptime] part: PartType,
) -> (f32, bool) {
    let mut factor = args.parts.index(index).factor;
    let mut is_normal = true;
    if let Some(view) = part.scale {
        let scale =
            args.scales.index(view).get(head / comptime![part.heads / args.bp.kv_heads], request, 0u32, 0u32);
        is_normal = (u32::reinterpret(scale) >> 23) % 256 - 1 < 254;
        factor = ieee::quotient(1.0f32, select(is_normal, scale, 1.0f32), comptime![args.bp.arch]);
    }
    (factor, is_normal)
}

#[cube]
fn multiply(
    values: &mut Sequence<Sequence<Array<f32>>>,
    #[comptime] head: usize,
    factor: f32,
    #[comptime] arch: Arch,
) {
    #[unroll]
    for n in 0..values.len() {
        let own = values.index_mut(n).index_mut(head);
        #[unroll]
        for i in 0..own.len() {
            own[i] = ieee::product(own[i], factor, arch);
        }
    }
}

/// Divides a head, or a group of it, by the scale that makes its largest value the largest of the cache's type, and gives that scale.
#[cube]
fn fit(
    values: &mut Sequence<Sequence<Array<f32>>>,
    #[comptime] head: usize,
    smem: &mut Smem,
    #[comptime] part: PartType,
    #[comptime] bp: WriteBlueprint,
) -> f32 {
    let arch = bp.arch;
    let mut largest = 0.0f32;
    #[unroll]
    for n in 0..values.len() {
        let own = values.index(n).index(head);
        #[unroll]
        for i in 0..own.len() {
            largest = ieee::larger_size(largest, own[i], arch);
        }
    }
    // Sizes are in the order of their bits.
    let mut bits = u32::reinterpret(largest);
    #[unroll]
    for level in 0..part.sharers().ilog2() {
        bits = bits.max(neighbour(bits, level, smem, part, arch));
    }
    let exact = ieee::quotient(
        f32::reinterpret(bits),
        comptime![part.first().format.dtype.largest()].runtime(),
        arch,
    );
    let bits = u32::reinterpret(exact)
        .clamp(comptime![TOKEN_SCALES[0].to_bits()], comptime![TOKEN_SCALES[1].to_bits()]);
    let scale =
        f32::reinterpret(if bp.power_of_two_scales { (bits + 0x7f_ffff) & 0x7f80_0000 } else { bits });
    multiply(values, head, ieee::quotient(1.0f32, scale, arch), arch);
    scale
}

/// Makes NaN of the values that are not zeros, and says whether there were any.
#[cube]
fn spoil(values: &mut Array<f32>) -> bool {
    let mut any = false;
    #[unroll]
    for i in 0..values.len() {
        let bits = u32::reinterpret(values[i]);
        any |= bits << 1 != 0;
        values[i] = f32::reinterpret(select(bits << 1 != 0, 0x7fff_ffffu32, bits));
    }
    any
}

/// Into the row at (page, slot, head).
#[cube]
fn store_piece(
    values: &Array<f32>,
    is_spoilt: bool,
    column: u32,
    place: (u32, u32, u32),
    args: &mut WriteArgs,
    #[comptime] segment: SegmentType,
) {
    let (arch, format) = comptime![(args.bp.arch, segment.format)];
    let (words, scales) = encode_piece(values, format.dtype, arch);
    let (start, column) =
        (args.rows.index(segment.target).start(place.0, place.1, place.2), segment.first_column + column);
    if format.shuffled.is_some() {
        let (at, scales_at) = locate(start, place.1, column / format.piece_values, format);
        args.rows.index_mut(segment.target).chunks.index_mut(0usize)[at] = chunk_of(&words, 0usize);
        if let Some(halves) = segment.group_scales {
            // NVFP4 has NaN only among its scales.
            let scales = scales | select(is_spoilt, 0x7f7fu32, 0u32);
            chip::store_half(
                args.rows.index_mut(halves).shared_words.index_mut(0usize),
                scales_at,
                scales,
                arch,
            );
        }
    } else {
        let end = comptime![segment.first_column + segment.size].runtime();
        store(
            args.rows.index_mut(segment.target),
            &words,
            start,
            (column, end),
            format.piece_values as usize,
            arch,
        );
    }
}
