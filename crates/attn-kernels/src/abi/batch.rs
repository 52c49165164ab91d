//! A batch's lists of lengths, as the kernels that read them take them.

use super::declare::{buffers, scalars};
use super::index::IndexList;
use cubecl::prelude::*;

buffers! {
    /// The lists of a batch. Those that it lacks are never touched.
    pub struct BatchBuffers for BatchSlices {
        /// Where ragged requests' queries start, and how many are in use.
        query_indptr: u32,
        query_lens: u32,
        /// See [`KeyKind`].
        key_index: u32,
        /// See [`KeyKind`].
        key_extra: u32,
        first_slots: u32,
        /// The position of each request's first query.
        causal_offsets: u32,
        /// The position of each request's first key.
        key_offsets: u32,
    }
}

scalars! {
    /// The shape of a batch. Flags are 0 or 1.
    pub struct BatchScalars {
        requests: u32,
        /// Whether `query_indptr` is given.
        ragged: u32,
        /// The query tokens of the batch if it is ragged, otherwise of each request.
        tokens: u32,
        query_indptr: IndexList,
        has_query_lens: u32,
        query_lens: IndexList,
        /// A [`KeyKind`].
        key_kind: u32,
        /// The largest sound entry of `key_index`.
        key_limit: u32,
        key_index: IndexList,
        has_key_extra: u32,
        key_extra: IndexList,
        table_rows: u32,
        /// Entries from one row of the page table to the next.
        table_stride: u32,
        page_size: u32,
        has_first_slots: u32,
        first_slots: IndexList,
        /// Positions from one key to the next, and the most keys that this leaves a request.
        key_stride: u32,
        most_keys: u32,
        causal_offsets: Offsets,
        key_offsets: Offsets,
    }
}

#[cube]
impl BatchScalars {
    /// The requests, those that own the padding at either end, and those that own what the requests do not use.
    pub(crate) fn all_requests(&self) -> u32 {
        self.requests + 2 * self.ragged + self.requests * self.has_query_lens
    }
}

/// The values of [`BatchScalars::key_kind`].
#[derive(Debug)]
pub struct KeyKind;

impl KeyKind {
    /// Every request has `key_limit` keys.
    pub const DENSE: u32 = 0;
    /// `key_index` holds lengths, and `key_extra` the rows of the table, or of a cache that has no pages.
    pub const TABLE: u32 = 1;
    /// `key_index` holds offsets, and `key_extra` the lengths of last pages.
    pub const CSR: u32 = 2;
    /// `key_index` holds the offsets of tokens, and `key_extra` the lengths in use.
    pub const PACKED: u32 = 3;
}

/// The values of [`Offsets::kind`].
#[derive(Debug)]
pub struct OffsetKind;

impl OffsetKind {
    /// Not given.
    pub const NONE: u32 = 0;
    /// The same for every request.
    pub const HOST: u32 = 1;
    /// In a list.
    pub const DEVICE: u32 = 2;
}

scalars! {
    /// A position for each request.
    pub struct Offsets {
        /// An [`OffsetKind`].
        kind: u32,
        /// The position that the host gave, or 0.
        host: i32,
        list: IndexList,
    }
}
