//! The tiles that a table may name for each target. Users' tables rely on these, so they may only ever grow,
//! whatever the heuristics and the search come to prefer.

use crate::strategy::Tiles;
use attn_spec::{Config, Target};
use std::ops::RangeInclusive;

/// A grid of warps, with the value sizes and keys that its registers allow.
struct Grid {
    rows: &'static [u32],
    warp_rows: u32,
    column_warps: u32,
    values: RangeInclusive<usize>,
    keys: RangeInclusive<u32>,
}

struct Limits {
    target: Target,
    grids: &'static [Grid],
    /// The most rows beside a cache whose elements are not 16-bit, whose expansion may take threads of its own.
    narrow_rows: u32,
    key_counts: &'static [u32],
    stages: RangeInclusive<u32>,
    query_stages: RangeInclusive<u32>,
    can_overlap: bool,
}

const SIXTEENS: &[u32] = &[16, 32, 48, 64, 80, 96, 112, 128];
const EIGHTS: &[u32] = &[8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128];

const LIMITS: [Limits; 7] = [
    Limits {
        target: Target::Hopper,
        grids: &[
            Grid { rows: &[64, 128, 192], warp_rows: 16, column_warps: 1, values: 8..=128, keys: 32..=128 },
            Grid { rows: &[64, 128], warp_rows: 16, column_warps: 1, values: 129..=192, keys: 32..=96 },
            Grid { rows: &[64, 128], warp_rows: 16, column_warps: 1, values: 193..=256, keys: 32..=80 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 2, values: 257..=512, keys: 32..=64 },
        ],
        narrow_rows: 192,
        key_counts: &[32, 48, 64, 80, 96, 112, 128],
        stages: 2..=16,
        query_stages: 1..=2,
        can_overlap: true,
    },
    Limits {
        target: Target::Sm80,
        grids: &[
            Grid { rows: &[16], warp_rows: 16, column_warps: 2, values: 8..=192, keys: 32..=96 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 4, values: 65..=256, keys: 32..=96 },
            Grid { rows: &[16, 32], warp_rows: 16, column_warps: 4, values: 257..=512, keys: 32..=48 },
            Grid { rows: &[16, 32, 48, 64], warp_rows: 16, column_warps: 1, values: 8..=256, keys: 32..=96 },
            Grid {
                rows: &[80, 96, 112, 128],
                warp_rows: 16,
                column_warps: 1,
                values: 8..=128,
                keys: 32..=96,
            },
            Grid { rows: &[32, 64, 96, 128], warp_rows: 32, column_warps: 1, values: 8..=64, keys: 32..=128 },
            Grid { rows: &[32, 64, 96, 128], warp_rows: 32, column_warps: 1, values: 8..=128, keys: 32..=80 },
        ],
        narrow_rows: 128,
        key_counts: &[32, 48, 64, 80, 96, 112, 128],
        stages: 1..=4,
        query_stages: 1..=1,
        can_overlap: false,
    },
    Limits {
        target: Target::Gfx950,
        grids: &[
            Grid { rows: &[16], warp_rows: 16, column_warps: 2, values: 8..=64, keys: 32..=256 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 2, values: 65..=192, keys: 32..=128 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 4, values: 8..=512, keys: 32..=128 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 1, values: 8..=256, keys: 32..=128 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 2, values: 8..=512, keys: 32..=64 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 1, values: 8..=64, keys: 32..=256 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 1, values: 257..=512, keys: 32..=128 },
            Grid { rows: &[128], warp_rows: 16, column_warps: 1, values: 8..=256, keys: 32..=64 },
            Grid { rows: &[256], warp_rows: 32, column_warps: 1, values: 8..=64, keys: 32..=128 },
            Grid { rows: &[256], warp_rows: 32, column_warps: 1, values: 129..=192, keys: 32..=96 },
            Grid { rows: &[128], warp_rows: 32, column_warps: 1, values: 8..=256, keys: 32..=96 },
            Grid { rows: &[256], warp_rows: 32, column_warps: 1, values: 8..=128, keys: 32..=96 },
        ],
        narrow_rows: 256,
        key_counts: &[32, 64, 96, 128, 160, 192, 224, 256],
        stages: 1..=8,
        query_stages: 1..=1,
        can_overlap: true,
    },
    Limits {
        target: Target::Gfx942,
        grids: &[
            Grid { rows: &[16], warp_rows: 16, column_warps: 2, values: 8..=192, keys: 16..=96 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 4, values: 65..=512, keys: 16..=96 },
            Grid { rows: &[64], warp_rows: 16, column_warps: 1, values: 8..=512, keys: 16..=96 },
            Grid { rows: &[128], warp_rows: 32, column_warps: 1, values: 8..=256, keys: 32..=96 },
            Grid { rows: &[256], warp_rows: 32, column_warps: 1, values: 8..=128, keys: 32..=96 },
        ],
        narrow_rows: 256,
        key_counts: &[16, 32, 64, 96],
        stages: 1..=1,
        query_stages: 1..=1,
        can_overlap: false,
    },
    Limits {
        target: Target::Rdna,
        grids: &[
            Grid { rows: &[16, 32, 48, 64], warp_rows: 16, column_warps: 2, values: 8..=256, keys: 16..=96 },
            Grid { rows: &[16, 32], warp_rows: 16, column_warps: 4, values: 65..=512, keys: 16..=96 },
            Grid {
                rows: &[16, 32, 48, 64, 80, 96, 112, 128],
                warp_rows: 16,
                column_warps: 1,
                values: 8..=256,
                keys: 16..=96,
            },
        ],
        narrow_rows: 128,
        key_counts: &[16, 32, 64, 96],
        stages: 1..=1,
        query_stages: 1..=1,
        can_overlap: false,
    },
    Limits {
        target: Target::Coopmat,
        grids: &[
            Grid { rows: SIXTEENS, warp_rows: 16, column_warps: 1, values: 8..=128, keys: 16..=64 },
            Grid { rows: SIXTEENS, warp_rows: 16, column_warps: 2, values: 8..=256, keys: 16..=64 },
            Grid { rows: &[16, 32, 48, 64], warp_rows: 16, column_warps: 4, values: 65..=256, keys: 16..=64 },
            Grid { rows: EIGHTS, warp_rows: 8, column_warps: 1, values: 8..=64, keys: 16..=64 },
            Grid { rows: EIGHTS, warp_rows: 8, column_warps: 2, values: 8..=128, keys: 16..=64 },
            Grid {
                rows: EIGHTS.split_at(8).0,
                warp_rows: 8,
                column_warps: 4,
                values: 65..=256,
                keys: 16..=64,
            },
        ],
        narrow_rows: 128,
        key_counts: &[16, 32, 48, 64],
        stages: 1..=1,
        query_stages: 1..=1,
        can_overlap: false,
    },
    Limits {
        target: Target::Portable,
        grids: &[
            Grid { rows: &[4], warp_rows: 4, column_warps: 2, values: 8..=192, keys: 8..=8 },
            Grid { rows: &[4], warp_rows: 4, column_warps: 4, values: 65..=512, keys: 8..=8 },
            Grid { rows: &[8], warp_rows: 8, column_warps: 2, values: 8..=192, keys: 8..=8 },
            Grid { rows: &[8], warp_rows: 8, column_warps: 4, values: 65..=512, keys: 8..=8 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 2, values: 8..=192, keys: 8..=64 },
            Grid { rows: &[16], warp_rows: 16, column_warps: 4, values: 65..=512, keys: 8..=64 },
            Grid { rows: &[16, 32, 48, 64], warp_rows: 16, column_warps: 1, values: 8..=256, keys: 32..=64 },
            Grid { rows: &[32, 48, 64], warp_rows: 16, column_warps: 2, values: 8..=192, keys: 32..=64 },
            Grid { rows: &[32, 48, 64], warp_rows: 16, column_warps: 4, values: 193..=256, keys: 32..=64 },
        ],
        narrow_rows: 64,
        key_counts: &[8, 16, 32, 64],
        stages: 1..=2,
        query_stages: 1..=1,
        can_overlap: false,
    },
];

/// Whether the kernels of `target` can run `tiles`, given the shared memory.
pub fn allow(target: Target, config: &Config, tiles: Tiles) -> bool {
    let Some(limits) = LIMITS.iter().find(|limits| limits.target == target) else { return false };
    let holds = |grid: &Grid| {
        grid.rows.contains(&tiles.rows)
            && (grid.warp_rows, grid.column_warps) == (tiles.warp_rows, tiles.column_warps)
            && grid.values.contains(&config.value_size)
            && grid.keys.contains(&tiles.keys)
    };
    let can_overlap = limits.can_overlap && tiles.column_warps == 1 && !config.values_in_keys;
    limits.grids.iter().any(holds)
        && (config.cache_type.bytes() == 2 || tiles.rows <= limits.narrow_rows)
        && limits.key_counts.contains(&tiles.keys)
        && limits.stages.contains(&tiles.stages)
        && limits.query_stages.contains(&tiles.query_stages)
        && (can_overlap || !tiles.overlapped)
}
