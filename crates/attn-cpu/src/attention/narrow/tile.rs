//! Keys or values as the narrow products read them, with bounds checked once a tile.

use crate::attention::source::Source;
use crate::format::Row;
use crate::isa::{Kernels, Lanes, lanes};
use bytemuck::{Pod, cast_slice};
use pulp::Simd;

/// The first `pairs` pairs of vectors in each row of a tile.
pub struct Tile<'a, const IN_PLACE: bool> {
    bytes: &'a [u8],
    rows: &'a [Row],
    row_bytes: usize,
    pub pairs: usize,
}

impl<'a, const IN_PLACE: bool> Tile<'a, IN_PLACE> {
    #[inline(always)]
    pub fn new<K: Kernels>(source: &'a Source, size: usize) -> Self {
        let (pairs, tile) = (size / (2 * lanes::<K>()), &source.tile);
        let (bytes, rows) = source.in_place(if IN_PLACE { 2 * size } else { 0 });
        assert!(IN_PLACE || tile.holds(rows.len(), size));
        let bytes = if IN_PLACE { bytes } else { cast_slice(tile.numbers()) };
        Self { bytes, rows, row_bytes: 4 * tile.stride, pairs }
    }

    #[inline(always)]
    pub fn keys(&self) -> usize {
        self.rows.len()
    }

    /// Its rows, so many at a time.
    #[inline(always)]
    pub fn parts(&self, keys: usize) -> impl Iterator<Item = Self> {
        self.rows.chunks(keys).enumerate().map(move |(part, rows)| {
            let before = if IN_PLACE { 0 } else { part * keys * self.row_bytes };
            Self { bytes: &self.bytes[before..], rows, ..*self }
        })
    }

    /// `key` and `pair` must be in range, and `K` that of `new`. `T` is a vector if `IN_PLACE`, or else two.
    #[inline(always)]
    pub unsafe fn stored<T: Pod>(&self, key: usize, pair: usize) -> T {
        // SAFETY: `new` checked that each row has its pairs, and any bits are a `T`.
        unsafe {
            let start = if IN_PLACE { self.rows.get_unchecked(key).start } else { key * self.row_bytes };
            self.bytes.as_ptr().add(start).cast::<T>().add(pair).read_unaligned()
        }
    }

    /// `key` and `pair` must be in range, and `K` that of `new`.
    #[inline(always)]
    pub unsafe fn read<K: Kernels>(&self, kernels: K, key: usize, pair: usize) -> [Lanes<K>; 2] {
        let simd = kernels.simd();
        if !IN_PLACE {
            // SAFETY: the caller vouches for the range.
            return unsafe { self.stored(key, pair) };
        }
        // SAFETY: likewise.
        let words = simd.transmute_u32s_f32s(unsafe { self.stored(key, pair) });
        let even = simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16));
        let odd = simd.and_u32s(words, simd.splat_u32s(0xffff_0000));
        [simd.transmute_f32s_u32s(even), simd.transmute_f32s_u32s(odd)]
    }
}
