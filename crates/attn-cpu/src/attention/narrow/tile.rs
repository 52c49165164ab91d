//! Keys or values as the narrow products read them, with bounds checked once a tile.

use super::element::Element;
use crate::attention::source::Source;
use crate::format::Row;
use crate::isa::{Kernels, Lanes, lanes};
use std::marker::PhantomData;

/// The first `pairs` pairs of vectors in each row of a tile.
pub struct Tile<'a, E> {
    bytes: &'a [u8],
    rows: &'a [Row],
    pub pairs: usize,
    element: PhantomData<E>,
}

impl<'a, E: Element> Tile<'a, E> {
    #[inline(always)]
    pub fn new<K: Kernels>(source: &'a Source, size: usize) -> Self {
        let (bytes, rows) = source.rows(E::BYTES * size);
        Self { bytes, rows, pairs: size / (2 * lanes::<K>()), element: PhantomData }
    }

    #[inline(always)]
    pub fn keys(&self) -> usize {
        self.rows.len()
    }

    /// Its rows, so many at a time.
    #[inline(always)]
    pub fn parts(&self, keys: usize) -> impl Iterator<Item = Self> {
        self.rows.chunks(keys).map(move |rows| Self { rows, ..*self })
    }

    /// `key` and `pair` must be in range, and `K` that of `new`.
    #[inline(always)]
    pub unsafe fn stored<K: Kernels>(&self, key: usize, pair: usize) -> &[u8] {
        let len = 2 * lanes::<K>() * E::BYTES;
        // SAFETY: `new` checked that each row has its pairs.
        unsafe {
            self.bytes.get_unchecked(self.rows.get_unchecked(key).start + pair * len..).get_unchecked(..len)
        }
    }

    /// `key` and `pair` must be in range, and `K` that of `new`.
    #[inline(always)]
    pub unsafe fn read<K: Kernels>(&self, kernels: K, key: usize, pair: usize) -> [Lanes<K>; 2] {
        // SAFETY: the caller vouches for the range.
        E::widen(kernels, unsafe { self.stored::<K>(key, pair) })
    }
}
