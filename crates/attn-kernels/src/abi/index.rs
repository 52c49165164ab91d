//! Indices into tensors, and the report of bad ones.

use super::declare::scalars;
use cubecl::prelude::*;

/// Stands for an index that points nowhere: it fails every range check.
pub const NOWHERE: u32 = u32::MAX;

scalars! {
    /// The strides of a tensor's leading axes, in steps of its last.
    pub struct Strides {
        /// Between requests, or pages.
        outer: u32,
        token: u32,
        head: u32,
    }
}

#[cube]
impl Strides {
    pub(crate) fn offset(&self, outer: u32, token: u32, head: u32) -> usize {
        outer as usize * self.outer as usize
            + token as usize * self.token as usize
            + head as usize * self.head as usize
    }
}

scalars! {
    /// The layout of a list of i32 or i64 indices.
    pub struct IndexList {
        /// Words from one entry to the next.
        stride: u32,
        /// 1 if entries are i64.
        wide: u32,
    }
}

/// The index that starts at `word`. A negative one comes out as 2^31 or more.
#[cube]
pub fn index_at(words: &[u32], word: usize, wide: bool) -> u32 {
    let low = words[word];
    let high = words[word + wide as usize];
    select(wide && high != 0, NOWHERE, low)
}

#[cube]
impl IndexList {
    pub(crate) fn entry(&self, words: &[u32], at: u32) -> u32 {
        index_at(words, at as usize * self.stride as usize, self.wide != 0)
    }

    /// An entry that does not fit comes out as `i32::MIN`.
    pub(crate) fn signed_entry(&self, words: &[u32], at: u32) -> i32 {
        let word = at as usize * self.stride as usize;
        let (low, high) = (words[word] as i32, words[word + self.wide as usize] as i32);
        select(self.wide == 0 || high == low >> 31, low, i32::MIN)
    }

    pub(crate) fn is_negative(&self, words: &[u32], at: u32) -> bool {
        words[at as usize * self.stride as usize + self.wide as usize] >> 31 != 0
    }
}

/// Sets a fault's status word. No kernel may read those: CubeCL would skip it once an earlier launch had failed.
#[cube]
pub fn report(status: &[Atomic<u32>], #[comptime] fault: attn_spec::Status) {
    status[comptime![fault.word()]].store(1u32);
}
