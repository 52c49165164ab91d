//! The tiles of Hopper, and the budget of registers that sets their limits.

use crate::abi::{Aux, Problem, Tiles};
use crate::chip::arch::{Tiling, suits_fp8_products};
use crate::chip::block::Block;
use attn_spec::{Config, DType};

pub const TILING: Tiling = Tiling {
    ideal,
    tall_speedup: |config| if config.value_size <= 96 { 1.22 } else { 1.06 },
    adapted,
    product_warps: 4,
    key_step: 16,
    least_stages: 2,
    most_query_stages: 2,
    // Where `wgmma` runs out of registers it stops being asynchronous.
    widest_with_more_keys: 128,
    ..Tiling::PLAIN
};

/// The registers of a consumer, an expander and a producer, where an even share of the 65536 is too few for consumers.
pub fn register_shares(block: Block) -> Option<[u32; 3]> {
    let (fragment, tiles) = (block.warps.fragment, block.tiles);
    let scores = fragment.registers(tiles.keys);
    let operands =
        fragment.registers(block.warps.columns) + scores + usize::from(tiles.overlapped) * scores / 2;
    Some(match (block.workers() / block.arch.producers, block.expanders()) {
        (1, 0) => return None,
        (1, 1) => [232, 136, 136],
        (1, _) => [224, 96, 96],
        (2, 1) if operands <= 136 => [192, 64, 64],
        (2, 1) => [200, 48, 64],
        // Only a producer that never gathers keys fits in 40.
        (2, _) if !block.gathers => [232, 0, 40],
        (2, _) => [224, 0, 56],
        (_, 1) => [136, 32, 40],
        _ if operands < 128 => [152, 0, 56],
        _ => [160, 0, 32],
    })
}

/// The pieces that an expander has registers to hold at once.
pub fn expanded_together(block: Block) -> u32 {
    match register_shares(block).map_or(0, |shares| shares[1]) {
        96.. => 8,
        64.. => 6,
        _ => 3,
    }
}

/// Memory is fastest with about 96 KiB of stages in each multiprocessor: more in flight makes it slower. Threads that
/// gather are slower to refill a stage than TMA, and need a third more. Long tiles let a lone block go faster.
fn decode(config: &Config, base: Tiles) -> Tiles {
    let (has_tma, value_size) =
        (config.page_size.is_multiple_of(8), if config.values_in_keys { 0 } else { config.value_size });
    let (bytes, key_bytes): (usize, _) =
        (if has_tma { 96 << 10 } else { 128 << 10 }, 2 * (config.head_size + value_size));
    let is_short = config.reach_left().is_some_and(|keys| keys < 1024);
    let keys = if has_tma && !is_short && config.head_size.max(config.value_size) <= 128 { 128 } else { 64 };
    Tiles { keys: keys as u32, stages: bytes.div_ceil(keys * key_bytes).clamp(2, 6) as u32, ..base }
}

/// A third warpgroup hides more of the softmax and reads keys less often, but its larger items fill the device less evenly.
fn ideal(config: &Config, rows: usize, _: u32) -> Tiles {
    // The warpgroups that expand a narrow cache take registers, and so do the tokens' own scales.
    let (narrow, may_be_tall) = (config.has_narrow_cache(), !config.token_scales);
    let base = Tiles { query_stages: 2, ..Tiles::LEAST };
    let widest = config.head_size.max(config.value_size);
    if suits_fp8_products(config) {
        let base = Tiles { keys: if widest <= 128 { 128 } else { 64 }, stages: 4, overlapped: true, ..base };
        return match rows {
            ..=64 => Tiles { rows: 64, stages: 3, ..base },
            4097.. if widest <= 128 => Tiles { rows: 192, keys: 64, stages: 6, ..base },
            _ => Tiles { rows: 128, ..base },
        };
    }
    let tiles = match (rows, config.value_size) {
        _ if config.query_type == DType::F32 => {
            let (rows, keys) = if widest > 128 { (64, 32) } else { (if rows > 64 { 128 } else { 64 }, 64) };
            Tiles { rows, keys, stages: 3, ..base }
        }
        (_, 257..) => Tiles { rows: 64, keys: 64, stages: 4, column_warps: 2, ..base },
        (..=64, ..=128) if narrow => Tiles { rows: 64, keys: 128, stages: 4, ..base },
        (..=64, _) if narrow => Tiles { rows: 64, keys: 64, stages: 6, ..base },
        (..=64, _) => decode(config, Tiles { rows: 64, ..base }),
        (4097.., _) if narrow && may_be_tall && widest <= 64 => {
            Tiles { rows: 192, keys: 128, stages: 4, ..base }
        }
        (4097.., _) if narrow && may_be_tall && widest <= 128 => {
            Tiles { rows: 192, keys: 64, stages: 4, ..base }
        }
        (_, ..=64) if narrow => Tiles { rows: 128, keys: 128, stages: 4, ..base },
        (_, ..=128) if narrow => Tiles { rows: 128, keys: 96, stages: 3, ..base },
        _ if narrow => Tiles { rows: 128, keys: 48, stages: 3, ..base },
        (..=4096, ..=64) => Tiles { rows: 128, keys: 128, stages: 4, ..base },
        (_, ..=64) => Tiles { rows: 192, keys: 128, stages: 4, ..base },
        (4097.., ..=96) if config.head_size <= 128 => Tiles { rows: 192, keys: 96, stages: 3, ..base },
        (4097.., ..=128) if config.head_size <= 128 => Tiles { rows: 192, keys: 80, stages: 3, ..base },
        (_, ..=128) => Tiles { rows: 128, keys: 128, stages: 2, ..base },
        (_, ..=192) => Tiles { rows: 128, keys: 96, stages: 2, ..base },
        _ => Tiles { rows: 128, keys: 80, stages: 2, ..base },
    };
    // With values in the keys, overlapping would hold two stages at once and starve the copies. With small
    // heads it would take the registers of a producer that mixes TMA and gathers. f32 has too few stages for it,
    // and three warpgroups beside one that expands too few registers.
    let mixes_copies = config.page_size.is_multiple_of(8) || config.reach_left().is_some();
    let in_order = config.values_in_keys
        || config.query_type == DType::F32
        || tiles.column_warps > 1
        || (narrow && tiles.rows > 128)
        || (mixes_copies && tiles.rows * tiles.keys > 128 * 128);
    Tiles { overlapped: !in_order, ..tiles }
}

/// Three warpgroups that overlap their products have no registers left to read a mask or a bias, and in their largest tiles
/// none for a producer that mixes TMA and gathers. Small heads make room for that with fewer keys.
fn adapted(mut tiles: Tiles, problem: &Problem) -> Tiles {
    if problem.is_offset && tiles.overlapped && tiles.rows * tiles.keys > 128 * 128 {
        if problem.head_size.max(problem.value_size) <= 64 {
            tiles.keys = tiles.keys.min(112);
        } else {
            tiles.overlapped = false;
        }
    }
    let reads_grids = problem.has(Aux::Mask) || problem.has(Aux::Bias);
    Tiles { overlapped: tiles.overlapped && !(reads_grids && tiles.rows > 128), ..tiles }
}
