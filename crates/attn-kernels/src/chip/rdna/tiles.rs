//! The tiles of RDNA. A block's LDS bounds their rows and keys.

use crate::abi::Tiles;
use crate::chip::arch::Tiling;
use attn_spec::{Config, DType};

pub const TILING: Tiling = Tiling { ideal, least_keys: 16, most_stages: 1, ..Tiling::PLAIN };

/// What the queries may take.
const QUERY_BYTES: u32 = 36 << 10;
/// What they may with the keys and values, beside the scores that warps pass on.
const ALL_BYTES: u32 = 56 << 10;
/// What a lane may have of `acc`, of the scores and of the next tile together.
const REGISTERS: u32 = 128;

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    let is_wide = config.value_size > 256;
    let column_warps = match config.value_size {
        65.. if rows <= 16 || is_wide => 4,
        ..=128 if rows > 64 => 1,
        _ => 2,
    };
    let bytes =
        |size: usize| size.next_multiple_of(64) as u32 * if config.query_type == DType::F32 { 4 } else { 2 };
    let values = config.value_size.next_multiple_of(32 * column_warps as usize);
    let query = bytes(config.head_size);
    let key = if config.values_in_keys { query.max(bytes(values)) } else { query + bytes(values) };

    let most_rows = 128 / column_warps;
    let suits = |own: &u32| {
        *own as usize / 2 < rows
            && *own <= most_rows
            && own * query <= QUERY_BYTES
            && own * query + 16 * key <= ALL_BYTES
    };
    let rows = [128, 64, 32].into_iter().find(suits).unwrap_or(16);
    let (threads, sums) = (2 * rows * column_warps, values as u32 / column_warps / 2);
    let fits = |keys: &u32| {
        rows * query + keys * key <= ALL_BYTES && sums + keys / 2 + keys * key / (4 * threads) <= REGISTERS
    };
    Tiles { rows, column_warps, keys: [64, 32].into_iter().find(fits).unwrap_or(16), ..Tiles::LEAST }
}
