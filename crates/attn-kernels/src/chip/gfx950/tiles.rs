//! The tiles of gfx950.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, suits_fp8_products};
use attn_spec::{Config, DType};

pub const TILING: Tiling = Tiling { ideal, warp_rows: &[16, 32], ..Tiling::PLAIN };

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    if suits_fp8_products(config) {
        return super::fp8::ideal(config, rows);
    }
    let double = Tiles { stages: 2, ..Tiles::LEAST };
    let tiles = match (rows, config.head_size.max(config.value_size)) {
        (17.., _) if config.query_type == DType::F32 => Tiles { rows: 64, ..double },
        (..=16, ..=64) => Tiles { rows: 16, keys: 256, column_warps: 2, ..double },
        (..=16, ..=128) => Tiles { rows: 16, keys: 128, column_warps: 4, ..double },
        (..=16, ..=192) => Tiles { rows: 16, keys: 96, column_warps: 2, ..double },
        (..=16, ..=256) => Tiles { rows: 16, keys: 64, column_warps: 4, ..double },
        (..=16, _) => Tiles { rows: 16, keys: 32, column_warps: 4, stages: 3, ..double },
        (_, 257..) => Tiles { rows: 64, keys: 32, column_warps: 2, ..double },
        (..=64, ..=128) => Tiles { rows: 64, keys: 128, ..double },
        (..=64, ..=192) => Tiles { rows: 64, keys: 64, ..double },
        (..=64, _) => Tiles { rows: 64, keys: 32, ..double },
        (_, ..=128) => Tiles { rows: 256, keys: 64, warp_rows: 32, ..double },
        (_, ..=192) => Tiles { rows: 128, keys: 64, warp_rows: 32, ..double },
        _ => Tiles { rows: 128, keys: 32, warp_rows: 32, ..double },
    };
    // fp8 is converted on its way through registers, so it is a second block that hides latency, not a stage.
    if config.cache_type.bytes() == 1 {
        Tiles { keys: tiles.keys.min(64), stages: 1, ..tiles }
    } else {
        tiles
    }
}
