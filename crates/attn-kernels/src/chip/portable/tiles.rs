//! The portable tiles. `column_warps` here multiplies the lanes that share a row, so that no score is computed twice.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, column_warps};
use crate::layout::Fragment;
use attn_spec::Config;

pub const TILING: Tiling = Tiling { ideal, last_resorts, warp_rows: &[4, 8, 16], ..Tiling::PLAIN };

/// The registers of `acc` that a lane may have, if it has more than one row.
const MOST_SUMS: u32 = 96;

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    match config.value_size {
        ..=192 if rows > 16 => Tiles { rows: 64, column_warps: 2, ..Tiles::LEAST },
        ..=256 if rows > 16 => Tiles { rows: 64, column_warps: 4, ..Tiles::LEAST },
        _ => Tiles { column_warps: column_warps(config), ..Tiles::LEAST },
    }
}

/// For wide heads in the 16 or 32 KiB of a small GPU.
fn last_resorts(config: &Config) -> Vec<Tiles> {
    let tiles = |(rows, keys)| Tiles { rows, warp_rows: rows, keys, ..ideal(config, 1, 0) };
    [(16, 16), (16, 8), (8, 8), (4, 8)].map(tiles).into()
}

/// Each partner needs two keys of a tile, whose probabilities share a word.
pub fn fragment(tiles: Tiles, value_size: u32) -> Fragment {
    let partners = (4 << tiles.column_warps.ilog2()).min(1 << (tiles.keys.trailing_zeros() - 1));
    let affordable = MOST_SUMS / (8 * value_size.div_ceil(8 * partners));
    let rows = 1 << affordable.clamp(1, tiles.warp_rows / 4).ilog2();
    Fragment {
        lanes: tiles.warp_rows / rows * partners,
        rows: rows as usize,
        run: 8,
        partners,
        partner_stride: 1,
    }
}
