//! The tiles of gfx950.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, suits_fp8_products};
use attn_spec::{Config, DType};

pub const TILING: Tiling = Tiling { ideal, warp_rows: &[16, 32], ..Tiling::PLAIN };

fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    let widest = config.head_size.max(config.value_size);
    if suits_fp8_products(config) {
        super::fp8::ideal(config, rows)
    } else if rows > 16 && config.query_type == DType::F32 {
        Tiles { rows: 64, stages: 2, ..Tiles::LEAST }
    } else if rows > 64 && widest <= 256 {
        prefill(config, widest)
    } else if config.has_narrow_cache() {
        narrow_decode(config, rows, widest)
    } else {
        decode(rows, widest)
    }
}

/// Eight waves, two to a SIMD, with as many keys as their registers allow.
fn prefill(config: &Config, widest: usize) -> Tiles {
    let base = Tiles { rows: 256, warp_rows: 32, stages: 3, overlapped: true, ..Tiles::LEAST };
    // A narrow cache waits in registers, which costs as many as 64 more elements of a head.
    let elements = config.head_size + config.value_size + 64 * usize::from(config.has_narrow_cache());
    match (widest, elements) {
        _ if config.values_in_keys => Tiles { rows: 128, keys: 64, stages: 2, overlapped: false, ..base },
        (..=64, _) => Tiles { keys: 128, ..base },
        (..=192, ..=320) => Tiles { keys: 64, ..base },
        (..=192, ..=384) => base,
        _ => Tiles { rows: 128, warp_rows: 16, ..base },
    }
}

fn decode(rows: usize, widest: usize) -> Tiles {
    let base = Tiles { stages: 2, ..Tiles::LEAST };
    match (rows, widest) {
        (..=16, ..=64) => Tiles { keys: 128, column_warps: 2, ..base },
        (..=16, ..=128) => Tiles { keys: 128, column_warps: 4, ..base },
        (..=16, ..=192) => Tiles { keys: 32, column_warps: 2, stages: 3, ..base },
        (..=16, _) => Tiles { keys: 64, column_warps: 4, ..base },
        (_, ..=64) => Tiles { rows: 64, keys: 128, ..base },
        (_, ..=128) => Tiles { rows: 64, keys: 64, ..base },
        (_, ..=256) => Tiles { rows: 64, keys: 32, ..base },
        _ => Tiles { rows: 64, keys: 32, column_warps: 2, stages: 4, ..base },
    }
}

/// Registers take the place of a second stage, and longer tiles keep as many bytes in flight.
fn narrow_decode(config: &Config, rows: usize, widest: usize) -> Tiles {
    let base = Tiles { stages: 1, ..decode(rows, widest) };
    match (rows, widest) {
        (..=16, 257..) if config.cache_type.is_fp8() => Tiles { keys: 128, ..base },
        (..=16, _) => base,
        (_, ..=64) => Tiles { keys: 192, ..base },
        (_, ..=256) => Tiles { keys: 2 * base.keys, ..base },
        _ => Tiles { keys: 128, column_warps: 1, ..base },
    }
}
