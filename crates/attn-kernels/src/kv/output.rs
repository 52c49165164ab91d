//! Writes to [`Rows`].

use crate::abi::{Grain, Rows, chunk_of};
use crate::chip::{self, Arch};
use cubecl::prelude::*;

/// Writes the first `count` elements of `words` into the row at `start`, in the `columns` (from, before).
#[cube]
pub fn store(
    rows: &mut Rows,
    words: &Array<u32>,
    start: usize,
    columns: (u32, u32),
    #[comptime] count: usize,
    #[comptime] arch: Arch,
) {
    let (grain, bytes, per_word) =
        comptime![(rows.ty.grain, rows.ty.dtype.bytes(), 4 / rows.ty.dtype.bytes())];
    let (column, end) = columns;
    if grain == Grain::Chunks {
        #[unroll]
        for n in 0..count / per_word / 4 {
            rows.chunks.index_mut(0usize)[start + column as usize / (4 * per_word) + n] =
                chunk_of(words, 4 * n);
        }
    } else if grain == Grain::Words {
        #[unroll]
        for i in 0..count / per_word {
            rows.words.index_mut(0usize)[(start + column as usize) / per_word + i] = words[i];
        }
    } else {
        #[unroll]
        for i in 0..count {
            if column + (i as u32) < end {
                let bits = words[i / per_word] >> comptime![(i % per_word * 8 * bytes) as u32];
                store_element(rows, start + column as usize + i, bits, arch);
            }
        }
    }
}

/// Other threads may be writing the rest of its word.
#[cube]
fn store_element(rows: &mut Rows, at: usize, bits: u32, #[comptime] arch: Arch) {
    let bytes = comptime![rows.ty.dtype.bytes()];
    if bytes == 4 {
        rows.words.index_mut(0usize)[at] = bits;
    } else if bytes == 2 {
        chip::store_half(rows.shared_words.index_mut(0usize), at, bits & 0xffff, arch);
    } else {
        let (words, shift) = (rows.shared_words.index(0usize), at as u32 % 4 * 8);
        words[at / 4].fetch_and((0xffu32 << shift) ^ u32::MAX);
        words[at / 4].fetch_or((bits & 0xff) << shift);
    }
}
