//! Writes new tokens into a cache. Every f32 step is a single rounded operation, so all chips write the
//! same bytes.
//!
//! A token has two parts: its key and its value, or in MLA the latent and rope parts of one row.

use super::PieceWords;
use super::format::{Format, locate};
use crate::arch::{self, Arch, ieee};
use crate::number::{Narrow, element, encode};
use crate::signature::{Chunk, IndexList, Strides, buffers, flat_thread, report, scalars, vector_of};
use crate::view::View;
use attn_spec::{DType, Status};
use cubecl::prelude::*;
use serde::Serialize;

/// The compile-time parameters of a cache write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct WriteBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The type of the new tokens.
    pub input_type: DType,
    /// How the cache stores them.
    pub format: Format,
    /// Tokens in a page.
    pub page_size: u32,
    /// The values in each part.
    pub sizes: [u32; 2],
    /// Whether both parts go into one row of the first cache.
    pub joined: bool,
    /// Whether each part's scale is on the device, and follows the other arguments as a [`View`].
    pub device_scales: [bool; 2],
}

impl WriteBlueprint {
    /// The tokens whose threads are interleaved. In a shuffled page, consecutive slots' pieces are adjacent.
    pub fn interleave(self) -> u32 {
        if self.format.shuffled.is_some() { 4 } else { 1 }
    }

    /// The pieces that a token takes for one head: a thread writes one.
    pub fn pieces(self) -> u32 {
        (self.sizes[0] + self.sizes[1]) / self.format.piece_values
    }

    /// The chunks of input that make a piece.
    fn input_chunks(self) -> usize {
        self.format.piece_values as usize * self.input_type.bytes() / 16
    }

    fn first_pieces(self) -> u32 {
        self.sizes[0] / self.format.piece_values
    }

    fn has_device_scales(self) -> bool {
        self.device_scales.contains(&true)
    }

    fn scale_view(self, part: usize) -> Option<usize> {
        self.device_scales[part].then_some(usize::from(part == 1 && self.device_scales[0]))
    }
}

buffers! {
    /// The buffers of a cache write.
    pub struct WriteBuffers for WriteSlices {
        /// The new tokens' first part.
        first: Chunk,
        /// Their second part.
        second: Chunk,
        /// Each token's slot.
        slots: u32,
        /// Written: the first part's cache.
        first_cache: Vector<u32, PieceWords>,
        /// Written: the second's, unless the parts are joined.
        second_cache: Vector<u32, PieceWords>,
        /// Written: the first cache again, for NVFP4's scales, which share no piece with its data.
        scales: Atomic<u32>,
        /// The status words.
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of a cache write. The inputs' strides count chunks, and the caches' pieces.
    pub struct WriteScalars {
        /// New tokens.
        tokens: u32,
        /// KV heads.
        heads: u32,
        /// Slots in the cache.
        capacity: u32,
        /// The layout of `slots`.
        slots: IndexList,
        /// The strides of `first`.
        first: Strides,
        /// The strides of `second`.
        second: Strides,
        /// The strides of `first_cache`.
        first_cache: Strides,
        /// The strides of `second_cache`.
        second_cache: Strides,
        /// The reciprocal of the first part's scale, if the host knows it.
        first_factor: f32,
        /// The same for the second.
        second_factor: f32,
    }
}

/// The inputs of one piece.
#[cube]
fn read_piece(source: &[Chunk], first: usize, #[comptime] bp: WriteBlueprint) -> Array<Chunk> {
    let mut chunks = Array::<Chunk>::new(bp.input_chunks());
    #[unroll]
    for at in 0..chunks.len() {
        chunks[at] = source[first + at];
    }
    chunks
}

#[cube]
fn scaled(chunks: &Array<Chunk>, factor: f32, #[comptime] bp: WriteBlueprint) -> Array<f32> {
    let mut values = Array::<f32>::new(bp.format.piece_values as usize);
    let per_word = 4 / bp.input_type.bytes();
    #[unroll]
    for i in 0..values.len() {
        let word = chunks[i / per_word / 4].extract(i / per_word % 4);
        values[i] = ieee::product(element(word, (i % per_word) as u32, bp.input_type), factor, bp.arch);
    }
    values
}

/// Quantises the 16 values of `group` into two of `words`, and gives their unrounded scale.
#[cube]
fn quantise_group(
    values: &Array<f32>,
    words: &mut Array<u32>,
    #[comptime] group: usize,
    #[comptime] arch: Arch,
) -> f32 {
    let mut peak = 0.0f32;
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        peak = ieee::larger_size(peak, values[i], arch);
    }
    let scale = ieee::quotient(peak, 6.0f32, arch);
    let inverse = ieee::quotient(1.0f32, scale, arch);
    #[unroll]
    for i in 16 * group..16 * group + 16 {
        words[i / 8] |= encode(ieee::product(values[i], inverse, arch), Narrow::E2M1) << (i as u32 % 8 * 4);
    }
    scale
}

/// The piece that stores `values`, and in NVFP4 its two scale bytes.
#[cube]
fn encode_piece(values: &Array<f32>, #[comptime] bp: WriteBlueprint) -> (Vector<u32, PieceWords>, u32) {
    let dtype = bp.format.dtype;
    let mut words = Array::<u32>::new(4usize);
    let mut scales = 0u32;
    if dtype == DType::Nvfp4 {
        let first = quantise_group(values, &mut words, 0usize, bp.arch);
        let second = quantise_group(values, &mut words, 1usize, bp.arch);
        scales = arch::pair(first, second, DType::E4M3, bp.arch);
    } else if dtype == DType::F32 {
        #[unroll]
        for i in 0..4usize {
            words[i] = u32::reinterpret(values[i]);
        }
    } else {
        #[unroll]
        for i in 0..values.len().comptime() / 2 {
            let byte = 2 * i * dtype.bytes();
            words[byte / 4] |=
                arch::pair(values[2 * i], values[2 * i + 1], dtype, bp.arch) << (byte as u32 % 4 * 8);
        }
    }
    (vector_of::<PieceWords>(&words, 0usize), scales)
}

/// (the reciprocal of a part's scale, whether there is one). Calibration gives a scale of 0 to a head of zeros.
#[cube]
fn factor_of(
    on_host: f32,
    scales: &Sequence<View>,
    head: u32,
    #[comptime] part: usize,
    #[comptime] bp: WriteBlueprint,
) -> (f32, bool) {
    let mut scale = 1.0f32;
    if let Some(view) = bp.scale_view(part) {
        scale = scales.index(view).get(head, 0u32, 0u32, 0u32);
    }
    let is_normal = (u32::reinterpret(scale) >> 23) % 256 - 1 < 254;
    let factor = if bp.scale_view(part).is_some() {
        ieee::quotient(1.0f32, select(is_normal, scale, 1.0f32), bp.arch)
    } else {
        on_host
    };
    (factor, is_normal)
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

#[cube]
pub fn write(
    slices: &mut WriteSlices,
    scalars: &WriteScalars,
    scales: &Sequence<View>,
    #[comptime] bp: WriteBlueprint,
) {
    arch::admit_next_kernel(bp.arch);
    let thread = flat_thread();
    let piece = thread / bp.interleave() % bp.pieces();
    let row = thread / (bp.interleave() * bp.pieces());
    let head = row % scalars.heads;
    let token = row / scalars.heads * bp.interleave() + thread % bp.interleave();
    if token >= scalars.tokens {
        terminate!();
    }

    let slot = scalars.slots.entry(&slices.slots, token);
    let in_first = piece < bp.first_pieces();
    let in_part = select(in_first, piece, piece - bp.first_pieces());
    let first_chunk = in_part as usize * bp.input_chunks();
    let chunks = if in_first {
        read_piece(&slices.first, scalars.first.offset(0u32, token, head) + first_chunk, bp)
    } else {
        read_piece(&slices.second, scalars.second.offset(0u32, token, head) + first_chunk, bp)
    };
    let first = factor_of(scalars.first_factor, scales, head, 0usize, bp);
    let second = factor_of(scalars.second_factor, scales, head, 1usize, bp);
    let mut values = scaled(&chunks, select(in_first, first.0, second.0), bp);
    // NVFP4 has NaN only among its scales.
    let mut nan_scales = 0u32;
    if bp.has_device_scales() {
        if !select(in_first, first.1, second.1) && slot < scalars.capacity {
            if spoil(&mut values) {
                report(&slices.status, Status::BAD_SCALE);
                nan_scales = 0x7f7f;
            }
        }
    }
    let (stored, scale_pair) = encode_piece(&values, bp);

    let (page, in_page) = (slot / bp.page_size, slot % bp.page_size);
    if slot >= scalars.capacity {
        if !scalars.slots.is_negative(&slices.slots, token) {
            report(&slices.status, Status::BAD_SLOT);
        }
    } else if in_first || bp.joined {
        let (at, scales_at) =
            locate(scalars.first_cache.offset(page, in_page, head), in_page, piece, bp.format);
        slices.first_cache[at] = stored;
        if bp.format.dtype == DType::Nvfp4 {
            arch::store_half(&mut slices.scales, scales_at, scale_pair | nan_scales, bp.arch);
        }
    } else {
        slices.second_cache[scalars.second_cache.offset(page, in_page, head) + in_part as usize] = stored;
    }
}
