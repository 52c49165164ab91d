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
    let staggered = Tiles { rows: 256, warp_rows: 32, stages: 3, overlapped: true, ..Tiles::LEAST };
    let (widest, sizes) = (config.head_size.max(config.value_size), config.head_size + config.value_size);
    let is_narrow = config.cache_type.bytes() == 1;
    let tiles = match (rows, widest) {
        (17.., _) if config.query_type == DType::F32 => Tiles { rows: 64, ..double },
        (..=16, ..=64) => Tiles { rows: 16, keys: 128, column_warps: 2, ..double },
        (..=16, ..=128) => Tiles { rows: 16, keys: 128, column_warps: 4, ..double },
        (..=16, ..=192) => Tiles { rows: 16, keys: 32, column_warps: 2, stages: 3, ..double },
        (..=16, _) => Tiles { rows: 16, keys: 64, column_warps: 4, ..double },
        (_, 257..) if is_narrow => Tiles { rows: 64, keys: 128, ..double },
        (..=64, ..=64) if is_narrow => Tiles { rows: 64, keys: 192, ..double },
        (..=64, ..=128) if is_narrow => Tiles { rows: 64, keys: 128, ..double },
        (..=64, _) if is_narrow => Tiles { rows: 64, keys: 64, ..double },
        (_, 257..) => Tiles { rows: 64, keys: 32, column_warps: 2, stages: 4, ..double },
        (..=64, ..=64) => Tiles { rows: 64, keys: 128, ..double },
        (..=64, ..=128) => Tiles { rows: 64, keys: 64, ..double },
        (..=64, _) => Tiles { rows: 64, keys: 32, ..double },
        _ if config.values_in_keys => Tiles { rows: 128, keys: 64, warp_rows: 32, ..double },
        _ if sizes <= 128 => Tiles { keys: 128, ..staggered },
        _ if widest <= 128 || (widest <= 192 && sizes <= 320 && !is_narrow) => {
            Tiles { keys: 64, ..staggered }
        }
        _ if widest <= 192 && (sizes <= 320 || !is_narrow) => staggered,
        // Two warps of 32 such rows do not fit a SIMD's registers.
        _ => Tiles { rows: 128, warp_rows: 16, ..staggered },
    };
    // A narrow cache waits in registers, which take the place of a stage.
    if is_narrow && !tiles.overlapped { Tiles { stages: 1, ..tiles } } else { tiles }
}
