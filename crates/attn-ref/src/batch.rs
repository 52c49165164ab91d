//! What a checked batch says of one request.

use crate::number::{element, offset_of};
use attn_spec::lowered::{Keys, Queries};
use attn_spec::{Batch, Tensor};
use std::ops::Range;

fn index(tensor: &Tensor<&[u8]>, at: &[usize]) -> usize {
    element(tensor, at) as usize
}

/// The query tokens that it uses.
pub fn tokens(batch: &Batch<&[u8]>, request: usize) -> Range<usize> {
    let owned = match batch.queries.lower() {
        Queries::Uniform { len } => request * len..(request + 1) * len,
        Queries::Ragged { indptr, .. } => index(indptr, &[request])..index(indptr, &[request + 1]),
    };
    owned.start..batch.query_lens.as_ref().map_or(owned.end, |lens| owned.start + index(lens, &[request]))
}

/// The (page, slot in the page) of each of its keys, in a cache of so many pages of `size`.
pub fn keys(batch: &Batch<&[u8]>, request: usize, [pages, size]: [usize; 2]) -> Vec<(usize, usize)> {
    let entry = |list| index(list, &[request]);
    let mut slots: Vec<_> = match batch.keys.lower() {
        Keys::Dense { len } => (0..len).map(|j| (request, j)).collect(),
        Keys::Slots => (0..pages * size).map(|j| (j / size, j % size)).collect(),
        Keys::Rows { lens, rows, .. } => (0..entry(lens)).map(|j| (rows.map_or(request, entry), j)).collect(),
        Keys::Packed { indptr, lens, .. } => {
            let end = lens.map_or(index(indptr, &[request + 1]), |lens| entry(indptr) + entry(lens));
            (entry(indptr)..end).map(|token| (0, token)).collect()
        }
        Keys::Table { table, lens, rows } => {
            let row = rows.map_or(request, entry);
            (0..entry(lens)).map(|j| (index(table, &[row, j / size]), j % size)).collect()
        }
        Keys::Csr { indptr, indices, last_page_lens } => {
            let pages = entry(indptr)..index(indptr, &[request + 1]);
            let filled = |page| last_page_lens.filter(|_| page + 1 == pages.end).map_or(size, entry);
            let slots = |page| (0..filled(page)).map(move |slot| (index(indices, &[page]), slot));
            pages.clone().flat_map(slots).collect()
        }
    };
    slots.drain(..batch.first_slots.as_ref().map_or(0, entry));
    slots
}

/// The position of its `j`th key.
pub fn key_position(batch: &Batch<&[u8]>, request: usize, j: i64) -> i64 {
    offset_of(&batch.key_offset, request) + j * batch.key_stride as i64
}

/// That of its first query, if it has so many `keys`.
pub fn first_position(batch: &Batch<&[u8]>, request: usize, keys: usize) -> i64 {
    let last_tokens = key_position(batch, request, keys as i64 - 1) + 1 - tokens(batch, request).len() as i64;
    batch.causal_offset.as_ref().map_or(last_tokens, |at| offset_of(at, request))
}

/// Whether one of its spans has both positions.
pub fn share_a_span(batch: &Batch<&[u8]>, request: usize, positions: [i64; 2]) -> bool {
    batch.spans.as_ref().is_some_and(|spans| {
        let span = |n| element(spans, &[request, n, 0]) as i64..element(spans, &[request, n, 1]) as i64;
        (0..spans.shape[1]).any(|n| positions.iter().all(|position| span(n).contains(position)))
    })
}
