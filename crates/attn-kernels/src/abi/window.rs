//! Which keys a position sees, and so which tiles a work item visits and which of them need a mask.

use super::declare::scalars;
use super::view::ViewLayout;
use cubecl::prelude::*;

scalars! {
    /// How far a query sees to each side of its position. Positions count from that of a request's first key, which lies at
    /// `key_offset` of its sequence.
    pub struct Window {
        /// Positions before it.
        left: i32,
        /// Positions after it: 0 if causal, unless spans decide that.
        right: i32,
        /// The positions in a chunk, or 0; and how far a tree mask may move a query or a key across the edge of one.
        chunk: u32,
        drafts: i32,
        /// Positions from one key to the next.
        stride: u32,
    }
}

impl Window {
    /// Further than any key, yet safe to add to any position.
    pub const UNBOUNDED: i32 = 1 << 30;
}

#[cube]
impl Window {
    /// Where the chunk of `position` starts. Under a tree mask, even those before the sequence can have keys.
    pub(crate) fn chunk_start(&self, position: i32, key_offset: u32) -> i32 {
        let own = position + key_offset as i32;
        // The complement of a negative number divides as the number does when it is rounded down.
        let sign = own >> 31;
        let whole = (own ^ sign) as u32 / self.chunk.max(1);
        (whole as i32 ^ sign) * self.chunk as i32 - key_offset as i32
    }

    pub(crate) fn keys_before(&self, position: i32) -> u32 {
        let mut keys = position.max(0) as u32;
        if self.stride > 1 {
            keys = div_ceil(keys, self.stride);
        }
        keys
    }

    /// The first key that `position` sees.
    pub(crate) fn first_key(&self, position: i32, key_offset: u32) -> u32 {
        let mut first = position - self.left;
        if self.chunk != 0 {
            first = first.max(self.chunk_start(position - self.drafts, key_offset));
        }
        self.keys_before(first)
    }

    /// One past the last key that `position` sees, of those before its [`horizon`].
    pub(crate) fn end_key(&self, position: i32, key_offset: u32, horizon: i32, kv_len: u32) -> u32 {
        let mut end = (position + self.right + 1).min(horizon);
        if self.chunk != 0 {
            end = end.min(self.chunk_start(position, key_offset) + self.chunk as i32 + self.drafts);
        }
        self.keys_before(end).min(kv_len)
    }
}

/// The tiles that hold any of these keys: (the first, how many).
#[cube]
pub fn tiles_of(first_key: u32, end_key: u32, tile_keys: u32) -> (u32, u32) {
    let first = first_key / tile_keys;
    (first, select(first_key < end_key, div_ceil(end_key, tile_keys) - first, 0u32))
}

/// An entry of one word or two, as the nearest i32.
#[cube]
fn span_bound(words: &[u32], at: usize, spans: &ViewLayout) -> i32 {
    let (low, high) = (words[at] as i32, words[at + spans.d.last as usize] as i32);
    select(spans.d.last == 0 || high == low >> 31, low, (high >> 31) ^ i32::MAX)
}

/// The first position that causality hides from `position`, given `[requests, count, 2, words]` spans. It never falls as
/// `position` rises.
#[cube]
pub fn horizon(words: &[u32], spans: &ViewLayout, request: u32, position: i32, key_offset: u32) -> i32 {
    let own = position + key_offset as i32;
    let mut end = own + 1;
    for span in 0..spans.b.last + 1 {
        let at = spans.a.offset(request) + spans.b.offset(span);
        let stop = span_bound(words, at + spans.c.stride as usize, spans);
        end = select(span_bound(words, at, spans) <= own, end.max(stop), end);
    }
    end - key_offset as i32
}

#[cube]
pub fn div_ceil(x: u32, by: u32) -> u32 {
    (x + by - 1) / by
}
