//! The tiles of gfx942. Registers bound their rows, and LDS their keys.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, column_warps};
use attn_spec::{Config, DType};

pub const TILING: Tiling =
    Tiling { ideal, warp_rows: &[16, 32], least_keys: 16, most_stages: 1, ..Tiling::PLAIN };

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    let (is_f32, size) = (config.query_type == DType::F32, config.head_size.max(config.value_size));
    // The elements of a key with its value, in whole panels, and counting f32 twice.
    let values = if config.values_in_keys { 0 } else { config.value_size.next_multiple_of(128) };
    let width = (config.head_size.next_multiple_of(64) + values) << usize::from(is_f32);
    let most_keys = if width < 1024 { 32 } else { 16 };
    let plain = Tiles { keys: most_keys, ..Tiles::LEAST };
    match (rows, size) {
        (..=16, ..=64) if !is_f32 => Tiles { keys: 64, column_warps: 2, ..plain },
        (..=16, ..=192) => Tiles { column_warps: 2, ..plain },
        (..=16, _) => Tiles { column_warps: column_warps(config), ..plain },
        _ if is_f32 || size > 256 => Tiles { rows: 64, ..plain },
        (..=64, ..=64) => Tiles { rows: 64, keys: 64, ..plain },
        (..=64, _) => Tiles { rows: 64, ..plain },
        (_, ..=128) => Tiles { rows: 256, keys: 64, warp_rows: 32, ..plain },
        (_, ..=192) => Tiles { rows: 128, keys: 64, warp_rows: 32, ..plain },
        _ => Tiles { rows: 128, warp_rows: 32, ..plain },
    }
}
