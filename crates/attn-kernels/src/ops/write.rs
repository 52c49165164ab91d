//! Writes new tokens into a cache. Every f32 step is a single rounded operation, so all chips write the
//! same bytes.
//!
//! A token has two parts: its key and its value, or in MLA the latent and rope parts of one row.

use super::flat::flat_thread;
use crate::abi::declare::{buffers, scalars};
use crate::abi::{Chunk, Format, IndexList, Piece, Strides, View, number::element, report};
use crate::chip::{self, Arch, ieee};
use crate::kv::{encode_piece, locate};
use attn_spec::{DType, Status};
use cubecl::prelude::*;

/// The compile-time parameters of a cache write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
        first: Chunk,
        second: Chunk,
        slots: u32,
        /// Written: the first part's cache.
        first_cache: Piece,
        /// Written: the second's, unless the parts are joined.
        second_cache: Piece,
        /// Written: the first cache again, for NVFP4's scales, which share no piece with its data.
        scales: Atomic<u32>,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of a cache write. The inputs' strides count chunks, and the caches' pieces.
    pub struct WriteScalars {
        tokens: u32,
        heads: u32,
        /// Slots in the cache.
        capacity: u32,
        slots: IndexList,
        first: Strides,
        second: Strides,
        first_cache: Strides,
        second_cache: Strides,
        /// The reciprocal of each part's scale, if the host knows it.
        first_factor: f32,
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
    if bp.arch.has_pdl {
        chip::admit_next_kernel();
    }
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
    let (stored, scale_pair) = encode_piece(&values, bp.format.dtype, bp.arch);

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
            chip::store_half(&mut slices.scales, scales_at, scale_pair | nan_scales, bp.arch);
        }
    } else {
        slices.second_cache[scalars.second_cache.offset(page, in_page, head) + in_part as usize] = stored;
    }
}
