//! A token's row in a cache, for the writer and the reader alike.

use crate::isa::Kernels;
use crate::number::{decode_one, encode, from_e2m1, to_e2m1};
use crate::widen::decode_row;
use attn_spec::{CacheLayout, DType, GROUP_VALUES, GROUPED_LATENT, Tensor};

/// A piece of a shuffled row, and the most values that it holds.
const PIECE_BYTES: usize = 16;
const NVFP4_PIECE_VALUES: usize = 32;

/// How a cache stores its rows.
#[derive(Clone, Copy)]
pub struct Format {
    dtype: DType,
    page_size: usize,
    origin: usize,
    /// The bytes from one page, slot or head to the next.
    steps: [usize; 3],
    /// In the shuffled layout, the values in a row's latent part.
    latent_size: Option<usize>,
    is_grouped: bool,
}

/// Where a row starts, or in the shuffled layout its slab; and its place in its page.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub start: usize,
    slot: usize,
}

impl Row {
    /// A plain one.
    pub fn at(start: usize) -> Self {
        Self { start, slot: 0 }
    }
}

impl Format {
    pub fn new<B>(cache: &Tensor<B>, layout: CacheLayout, latent_size: usize) -> Self {
        let latent_size = (layout == CacheLayout::Shuffled).then_some(latent_size);
        // Only what a cache's rows use was checked against its buffer, and an empty cache has none.
        let bytes = |elements: usize| elements.wrapping_mul(cache.dtype.bytes());
        let steps = [0, 1, 2].map(|axis| if cache.shape[axis] > 1 { bytes(cache.strides[axis]) } else { 0 });
        Self {
            dtype: cache.dtype,
            page_size: cache.shape[1],
            origin: bytes(cache.offset),
            steps,
            latent_size,
            is_grouped: layout == CacheLayout::Grouped,
        }
    }

    pub fn is_plain(self) -> bool {
        self.latent_size.is_none()
    }

    pub fn head_bytes(self) -> usize {
        self.steps[2]
    }

    #[inline(always)]
    pub fn row(self, page: usize, slot: usize, head: usize) -> Row {
        let [page_bytes, slot_bytes, head_bytes] = self.steps;
        let in_page = if self.is_plain() { slot * slot_bytes } else { 0 };
        Row { start: self.origin + page * page_bytes + in_page + head * head_bytes, slot }
    }

    fn piece_values(self) -> usize {
        if self.dtype == DType::Nvfp4 { NVFP4_PIECE_VALUES } else { PIECE_BYTES / self.dtype.bytes() }
    }

    /// Where the piece that starts at `column` of a shuffled row of `size` values lies, and its two NVFP4 scales.
    #[inline(always)]
    fn piece(self, Row { start, slot }: Row, column: usize, size: usize) -> (usize, usize) {
        let latent = self.latent_size.unwrap_or(size);
        let (before, part) = if column < latent { (0, latent) } else { (latent, size - latent) };
        let base = start + self.page_size * self.dtype.row_len(before) * self.dtype.bytes();
        let (piece, pieces) = ((column - before) / self.piece_values(), part / self.piece_values());
        let data = ((slot / 16 * pieces + piece) * 16 + slot % 16) * PIECE_BYTES;
        let (width, lane) = (pieces.min(8), slot % 32 * 4 + slot % 128 / 32);
        let scales = slot / 128 * 128 * pieces + (piece / width * 128 + lane) * width + piece % width;
        (base + data, base + self.page_size * pieces * PIECE_BYTES + 2 * scales)
    }

    /// Reads a whole row.
    #[inline(always)]
    pub fn read(self, kernels: impl Kernels, cache: &[u8], row: Row, values: &mut [f32]) {
        if self.is_grouped {
            return read_grouped(kernels, &cache[row.start..], values);
        }
        if self.is_plain() {
            return decode_row(kernels, self.dtype, &cache[row.start..], values);
        }
        let size = values.len();
        for (piece, values) in values.chunks_exact_mut(self.piece_values()).enumerate() {
            let (data, scales) = self.piece(row, piece * self.piece_values(), size);
            let data = &cache[data..][..PIECE_BYTES];
            if self.dtype != DType::Nvfp4 {
                decode_row(kernels, self.dtype, data, values);
                continue;
            }
            let scales = [0, 1].map(|group| decode_one(DType::E4M3, &cache[scales + group..]));
            for (i, value) in values.iter_mut().enumerate() {
                *value = from_e2m1(data[i / 2] >> (i % 2 * 4)) * scales[i / 16];
            }
        }
    }

    /// Writes a whole shuffled row.
    pub fn write(self, cache: &mut [u8], row: Row, values: &[f32]) {
        for (index, piece) in values.chunks_exact(self.piece_values()).enumerate() {
            let (data, scales) = self.piece(row, index * self.piece_values(), values.len());
            if self.dtype != DType::Nvfp4 {
                encode(self.dtype, piece, &mut cache[data..]);
                continue;
            }
            for (group, values) in piece.chunks_exact(16).enumerate() {
                let scale = values.iter().fold(0f32, |peak, value| peak.max(value.abs())) / 6.0;
                encode(DType::E4M3, &[scale], &mut cache[scales + group..]);
                for (byte, pair) in cache[data + 8 * group..].iter_mut().zip(values.chunks_exact(2)) {
                    *byte = to_e2m1(pair[0] * scale.recip()) | to_e2m1(pair[1] * scale.recip()) << 4;
                }
            }
        }
    }
}

#[inline(always)]
fn read_grouped(kernels: impl Kernels, row: &[u8], values: &mut [f32]) {
    let (latent, rope) = values.split_at_mut(GROUPED_LATENT);
    decode_row(kernels, DType::E4M3, row, latent);
    for (group, values) in latent.chunks_exact_mut(GROUP_VALUES).enumerate() {
        let (scale, mut rounded) =
            (decode_one(DType::F32, &row[GROUPED_LATENT + 4 * group..]), [0; 2 * GROUP_VALUES]);
        values.iter_mut().for_each(|value| *value *= scale);
        encode(DType::BF16, values, &mut rounded);
        decode_row(kernels, DType::BF16, &rounded, values);
    }
    decode_row(kernels, DType::BF16, &row[CacheLayout::Grouped.row_len(DType::E4M3, GROUPED_LATENT)..], rope);
}
