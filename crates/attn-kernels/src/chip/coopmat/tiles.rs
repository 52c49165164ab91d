//! The tiles of cooperative matrices. On NVIDIA's driver, a multiprocessor's blocks share the 48 KiB that one may have.

use super::{panel, products::TILE_PITCH};
use crate::abi::Tiles;
use crate::chip::arch::Tiling;
use attn_spec::Config;

const MOST_THREADS: u32 = 256;
/// The registers that a lane may have of `acc`, and of the next tile.
const MOST_SUMS: u32 = 64;
const MOST_HELD: u32 = 64;

pub const fn tiling<const LANES: u32, const WARPS: u32>() -> Tiling {
    Tiling {
        ideal: ideal::<LANES, WARPS>,
        warp_rows: if LANES < 16 { &[8] } else { &[16] },
        product_warps: WARPS,
        key_step: 16,
        least_keys: 16,
        most_stages: 1,
        widest_with_more_keys: 0,
        ..Tiling::PLAIN
    }
}

fn ideal<const LANES: u32, const WARPS: u32>(config: &Config, rows: usize, shared_memory: u32) -> Tiles {
    let (warp_rows, values) = (LANES.min(16), config.value_size as u32);
    let partners = LANES / warp_rows;
    // Few rows need more warps to share the copies.
    let for_copies =
        if rows <= 16 { values.div_ceil(32).min(2).max(values.div_ceil(64).next_power_of_two()) } else { 1 };
    let column_warps = values.div_ceil(partners * MOST_SUMS).next_power_of_two().max(for_copies);
    let panels =
        (config.head_size as u32).div_ceil(64) + values.next_multiple_of(32 * column_warps).div_ceil(64);
    let bytes =
        |rows: u32, keys: u32| 16 * (panel::PITCH * rows * column_warps + TILE_PITCH * keys * panels) + 1024;

    let (least, threads) = (warp_rows * WARPS, |rows: u32| rows * partners * column_warps);
    let suits = |own: &u32| {
        *own as usize / 2 < rows.max(16) && threads(*own) <= MOST_THREADS && bytes(*own, 16) <= shared_memory
    };
    let rows = [128, 64, 32, 16].into_iter().find(suits).unwrap_or(least).max(least);
    // A small block leaves room for another.
    let blocks = (MOST_THREADS / threads(rows)).clamp(1, 2);
    let fits = |keys: &u32| {
        blocks * bytes(rows, *keys) <= shared_memory
            && 32 * keys * panels <= MOST_HELD * threads(rows)
            && *keys <= 2 * LANES
    };
    Tiles {
        rows,
        warp_rows,
        column_warps,
        keys: [64, 32].into_iter().find(fits).unwrap_or(16),
        ..Tiles::LEAST
    }
}
