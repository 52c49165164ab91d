//! The tiles of sm_80 and later.

use crate::abi::Tiles;
use crate::chip::arch::{Tiling, column_warps};
use attn_spec::{Config, DType};

pub const TILING: Tiling =
    Tiling { ideal, invariant_rows: 64, warp_rows: &[16, 32], key_step: 16, ..Tiling::PLAIN };

fn ideal(config: &Config, rows: usize, shared_memory: u32) -> Tiles {
    let double = Tiles { stages: 2, ..Tiles::LEAST };
    match (rows, config.value_size) {
        (17.., _) if config.query_type == DType::F32 => Tiles { rows: 64, ..Tiles::LEAST },
        (..=16, ..=128) => Tiles { rows: 16, keys: 64, column_warps: column_warps(config), ..double },
        (..=16, _) => Tiles { rows: 16, keys: 32, column_warps: column_warps(config), ..double },
        (_, 257..) => Tiles { rows: 32, keys: 32, column_warps: 4, ..double },
        // As many keys as leave room for a second block.
        (_, 129..) => {
            Tiles { rows: 64, keys: if shared_memory < 200 << 10 { 32 } else { 64 }, ..Tiles::LEAST }
        }
        (..=64, _) => Tiles { rows: 64, keys: 64, ..double },
        (_, ..=64) => Tiles { rows: 128, keys: 96, warp_rows: 32, ..Tiles::LEAST },
        // The chips with little shared memory also have slower tensor cores, which warps of 16 rows can feed.
        _ if shared_memory < 128 << 10 => Tiles { rows: 128, keys: 64, ..double },
        _ => Tiles {
            rows: 128,
            keys: if config.token_scales { 32 } else { 48 },
            warp_rows: 32,
            ..Tiles::LEAST
        },
    }
}
