//! The tiles of RDNA. A block's LDS bounds their rows and keys.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, column_warps};
use attn_spec::{Config, DType};

pub const TILING: Tiling = Tiling { ideal, least_keys: 16, most_stages: 1, ..Tiling::PLAIN };

/// What the queries may take, and the keys and values.
const QUERY_BYTES: u32 = 36 << 10;
const CACHE_BYTES: u32 = 36 << 10;
/// What all three may, beside the scores that warps pass on.
const ALL_BYTES: u32 = 56 << 10;

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    let is_wide = config.value_size > 256;
    let column_warps = if rows <= 16 || is_wide { column_warps(config) } else { 1 };
    let bytes =
        |size: usize| size.next_multiple_of(64) as u32 * if config.query_type == DType::F32 { 4 } else { 2 };
    let values = config.value_size.next_multiple_of(32 * column_warps as usize);
    let query = bytes(config.head_size);
    let key = if config.values_in_keys { query.max(bytes(values)) } else { query + bytes(values) };

    let most_rows = if is_wide { 32 } else { 128 };
    let suits = |own: &u32| {
        *own as usize / 2 < rows
            && *own <= most_rows
            && own * query <= QUERY_BYTES
            && own * query + 16 * key <= ALL_BYTES
    };
    let rows = [128, 64, 32].into_iter().find(suits).unwrap_or(16);
    // A thread holds its part of the next tile, so a block of few threads takes few keys.
    let held_bytes = CACHE_BYTES.min(rows * column_warps * 576);
    let fits = |keys: &u32| keys * key <= held_bytes && rows * query + keys * key <= ALL_BYTES;
    Tiles { rows, column_warps, keys: [64, 32].into_iter().find(fits).unwrap_or(16), ..Tiles::LEAST }
}
