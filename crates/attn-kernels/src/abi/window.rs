//! Which keys a position sees, and so which tiles a work item visits and which of them need a mask.

use super::declare::scalars;
use cubecl::prelude::*;

scalars! {
    /// How far a query sees to each side of its position.
    pub struct Window {
        /// Keys before the position.
        left: i32,
        /// Keys after the position: 0 if causal.
        right: i32,
    }
}

impl Window {
    /// Further than any key, yet safe to add to any position.
    pub const UNBOUNDED: i32 = 1 << 30;
}

#[cube]
impl Window {
    /// The first key that `position` sees.
    pub(crate) fn first_key(&self, position: i32) -> u32 {
        (position - self.left).max(0) as u32
    }

    /// One past the last key that `position` sees.
    pub(crate) fn end_key(&self, position: i32, kv_len: u32) -> u32 {
        ((position + self.right + 1).max(0) as u32).min(kv_len)
    }

    /// The tiles that hold a key that some of these positions see: (the first, how many).
    pub(crate) fn any_tiles(
        &self,
        first_position: i32,
        last_position: i32,
        kv_len: u32,
        tile_keys: u32,
    ) -> (u32, u32) {
        let (first_key, end_key) = (self.first_key(first_position), self.end_key(last_position, kv_len));
        let first = first_key / tile_keys;
        (first, select(first_key < end_key, div_ceil(end_key, tile_keys) - first, 0u32))
    }

    /// The tiles whose every key they all see: (the first, the end).
    pub(crate) fn clear_tiles(
        &self,
        first_position: i32,
        last_position: i32,
        kv_len: u32,
        tile_keys: u32,
    ) -> (u32, u32) {
        (div_ceil(self.first_key(last_position), tile_keys), self.end_key(first_position, kv_len) / tile_keys)
    }
}

#[cube]
pub fn div_ceil(x: u32, by: u32) -> u32 {
    (x + by - 1) / by
}
