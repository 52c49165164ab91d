//! The MLA cache write. Every f32 step is a single rounded operation, so all chips write the same bytes.

mod layout;

use crate::arch;
use crate::attention::args::Strides;
use crate::number::{Narrow, element, encode};
use crate::signature::{Chunk, IndexList, buffers, chunk_of, report, scalars};
use attn_spec::{CacheFormat, DType, Status};
use cubecl::prelude::*;
pub use layout::MlaBlueprint;
use layout::{Part, data_chunk, scale_pair};

buffers! {
    /// The buffers of the MLA cache write.
    pub struct MlaBuffers for MlaSlices {
        /// The new tokens' latent part.
        latent: Chunk,
        /// The new tokens' rope part.
        rope: Chunk,
        /// Each token's slot.
        slots: u32,
        /// Written: the cache.
        cache: Chunk,
        /// Written: the cache again, for NVFP4's scales, which share no chunk with its data.
        scales: Atomic<u32>,
        /// The status word.
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of the MLA cache write. Strides count chunks.
    pub struct MlaScalars {
        /// New tokens.
        tokens: u32,
        /// KV heads.
        heads: u32,
        /// Slots in the cache.
        capacity: u32,
        /// The layout of `slots`.
        slots: IndexList,
        /// The strides of `latent`.
        latent: Strides,
        /// The strides of `rope`.
        rope: Strides,
        /// The strides of the cache; its blocks are the outer axis.
        cache: Strides,
        /// The factor on every input.
        factor: f32,
    }
}

/// The inputs of one piece.
#[cube]
fn read_piece(source: &[Chunk], first: usize, #[comptime] bp: MlaBlueprint) -> Array<Chunk> {
    let mut chunks = Array::<Chunk>::new(bp.piece_values() as usize / 8);
    #[unroll]
    for at in 0..chunks.len() {
        chunks[at] = source[first + at];
    }
    chunks
}

#[cube]
fn scaled(chunks: &Array<Chunk>, factor: f32, #[comptime] bp: MlaBlueprint) -> Array<f32> {
    let mut values = Array::<f32>::new(bp.piece_values() as usize);
    #[unroll]
    for i in 0..values.len() {
        values[i] = element(chunks[i / 8].extract(i % 8 / 2), i as u32 % 2, bp.input_type) * factor;
    }
    values
}

/// Quantises the 16 values of `group` into two of `words`, and gives their unrounded scale.
#[cube]
fn quantise_group(values: &Array<f32>, words: &mut Array<u32>, #[comptime] group: usize) -> f32 {
    let mut peak = 0.0f32;
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        peak = peak.max(values[i].abs());
    }
    let scale = peak / 6.0;
    let inverse = 1.0 / scale;
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        words[i / 8] |= encode(values[i] * inverse, Narrow::E2M1) << (i as u32 % 8 * 4);
    }
    scale
}

#[cube]
fn write_piece(
    values: &Array<f32>,
    slices: &mut MlaSlices,
    slab: usize,
    place: (u32, u32),
    #[comptime] bp: MlaBlueprint,
) {
    let (chunk, scale_pair) = place;
    let mut words = Array::<u32>::new(4usize);
    if bp.format == CacheFormat::Nvfp4 {
        let first = quantise_group(values, &mut words, 0usize);
        let second = quantise_group(values, &mut words, 1usize);
        let scales = arch::pair(first, second, DType::E4M3, bp.arch);
        arch::store_half(&mut slices.scales, slab * 8 + scale_pair as usize, scales, bp.arch);
    } else {
        let dtype = bp.format.dtype();
        #[unroll]
        for i in 0..values.len().comptime() / 2 {
            let byte = 2 * i * dtype.bytes();
            words[byte / 4] |=
                arch::pair(values[2 * i], values[2 * i + 1], dtype, bp.arch) << (byte as u32 % 4 * 8);
        }
    }
    slices.cache[slab + chunk as usize] = chunk_of(&words, 0usize);
}

#[cube]
fn place_of(position: u32, piece: u32, #[comptime] part: Part) -> (u32, u32) {
    (data_chunk(position, piece, part), scale_pair(position, piece, part))
}

/// Each thread writes one piece; the grid's second axis continues its first.
#[cube]
pub fn write(slices: &mut MlaSlices, scalars: &MlaScalars, #[comptime] bp: MlaBlueprint) {
    let thread = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) * MlaBlueprint::THREADS + UNIT_POS_X;
    let piece = thread / bp.interleave() % bp.pieces();
    let row = thread / (bp.interleave() * bp.pieces());
    let head = row % scalars.heads;
    let token = row / scalars.heads * bp.interleave() + thread % bp.interleave();
    if token >= scalars.tokens {
        terminate!();
    }

    let slot = scalars.slots.entry(&slices.slots, token);
    let in_latent = piece < bp.latent().pieces;
    let piece = select(in_latent, piece, piece - bp.latent().pieces);
    let first = piece as usize * (bp.piece_values() as usize / 8);
    let chunks = if in_latent {
        read_piece(&slices.latent, scalars.latent.offset(0u32, token, head) + first, bp)
    } else {
        read_piece(&slices.rope, scalars.rope.offset(0u32, token, head) + first, bp)
    };

    let values = scaled(&chunks, scalars.factor, bp);

    if slot < scalars.capacity {
        let latent = place_of(slot % bp.block_size, piece, bp.latent());
        let rope = place_of(slot % bp.block_size, piece, bp.rope());
        let place = (select(in_latent, latent.0, rope.0), select(in_latent, latent.1, rope.1));
        write_piece(&values, slices, scalars.cache.offset(slot / bp.block_size, 0u32, head), place, bp);
    } else if !scalars.slots.is_negative(&slices.slots, token) {
        report(&slices.status, Status::BAD_SLOT);
    }
}
