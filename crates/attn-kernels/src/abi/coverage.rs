//! What a survey finds of a unit's key tiles, before the attention kernel runs.
//!
//! A chunk covers a stretch of tiles. Its first two words have a bit for each tile that may show a key, and its last two
//! for each whose scores the mask, the bias or the user's function may change.

use super::declare::scalars;
use cubecl::prelude::*;

/// The most tiles in a stretch.
pub const STRETCH_TILES: u32 = 64;

scalars! {
    /// Where the chunks lie in their scratch.
    pub struct CoverageLayout {
        first: u32,
        /// Places for the row tiles of one KV head.
        slots: u32,
        /// The stretches of each that are surveyed. Nothing is known of later ones.
        stretches: u32,
        /// The KV heads that have the same coverage: all, or 1.
        sharing_heads: u32,
    }
}

/// The bits of the `word`th 32 tiles of a stretch that lie before tile `end`.
#[cube]
pub fn bits_before(end: u32, #[comptime] word: u32) -> u32 {
    let count = end.max(32 * word) - 32 * word;
    select(count < 32, (1u32 << (count % 32)) - 1, u32::MAX)
}

/// The place of the `n`th bit that is set in two words, or any if there is none.
#[cube]
pub fn nth_bit(low: u32, high: u32, n: u32) -> u32 {
    let is_high = n >= low.count_ones();
    let (word, rest) = (select(is_high, high, low), select(is_high, n - low.count_ones(), n));
    let mut place = 0u32;
    #[unroll]
    for level in 0..5u32 {
        let tried = place + (16u32 >> level);
        place = select((word & ((1u32 << tried) - 1)).count_ones() <= rest, tried, place);
    }
    place + select(is_high, 32u32, 0u32)
}
