//! What the parts of a run take, for the choice of tiles and splits. Times are µs on an H100's multiprocessor; only their ratios
//! matter, and those of other chips are alike.

use super::outline::{Outline, is_uniform, most_keys, typical_rows};
use attn_kernels::{Blueprint, Costs, MERGE_BATCH};
use attn_spec::{Batch, Config, Queries};

const FLOPS_PER_US: f32 = 4.8e6;
/// A block of no more threads has nothing to multiply while it takes a softmax, which slows it by this factor.
const LONE_THREADS: u32 = 128;
const LONE_SLOWDOWN: f32 = 1.3;
/// From memory, while all multiprocessors read it.
const STREAMED_BYTES_PER_US: f32 = 23e3;
/// To or from the last-level cache, whatever the others do.
const OWN_BYTES_PER_US: f32 = 50e3;
/// A round trip to that cache.
const TRIP_US: f32 = 0.7;
/// A second launch takes about as long as so many.
const LAUNCH_TRIPS: usize = 3;
/// What it adds by starting only when the attention kernel ends, and holding up the next.
const LATE_START_US: f32 = 6.0;
/// Blocks that have so few key tiles each are seldom worth splitting.
const FEW_TILES: usize = 16;
/// What a wave of splits adds, as a part of the time of a unit.
const SPLITTING: f32 = 0.05;

/// Whether splits are likely, and would take the block that arrives last longer to merge than a second launch.
pub fn merges_apart(outline: &Outline, bp: &Blueprint) -> bool {
    let (cells, splits) = (
        outline.rows * bp.problem.value_size as usize / 8,
        (outline.wave / outline.units).clamp(2, outline.tiles.max(2)),
    );
    let together = bp.problem.merged_cells() as usize;
    let trips = cells.div_ceil(together * bp.block().workers() as usize)
        * (together * splits).div_ceil(MERGE_BATCH as usize);
    let may_split = outline.tiles * outline.wave >= FEW_TILES * outline.units;
    !bp.arch.shares_writes_among_blocks || (!bp.problem.batch_invariant && may_split && trips >= LAUNCH_TRIPS)
}

/// What the plan weighs.
pub fn of_parts(outline: &Outline, bp: &Blueprint) -> Costs {
    let Blueprint { problem, tiles, .. } = bp;
    let (sizes, share) = (problem.head_size + problem.value_size, outline.resident as f32);
    let [first, second] = problem.stored_sizes();
    let bytes = share * (tiles.keys * (problem.cache.bytes(first) + problem.second.bytes(second))) as f32;
    let slowdown = if bp.block().workers() <= LONE_THREADS { LONE_SLOWDOWN } else { 1.0 };
    let tile_us = (share * (2 * tiles.rows * tiles.keys * sizes) as f32 * slowdown / FLOPS_PER_US)
        .max(bytes / OWN_BYTES_PER_US);

    let partial_us = share * (4 * outline.rows * problem.value_size as usize) as f32 / OWN_BYTES_PER_US;
    let merge_us = 2.0 * partial_us + TRIP_US / MERGE_BATCH as f32;
    let is_apart = merges_apart(outline, bp);
    let spread = if is_apart { (outline.units as f32 / outline.wave as f32).min(1.0) } else { 1.0 };
    // The small factors were fitted to the times of each way of splitting 126 steps.
    Costs {
        streamed_tile: (bytes / STREAMED_BYTES_PER_US / tile_us).max(1.0),
        streamed_split: 3.0 * partial_us * OWN_BYTES_PER_US / STREAMED_BYTES_PER_US / tile_us,
        item: (TRIP_US + partial_us / 2.0) / tile_us,
        split: 3.0 * (TRIP_US + partial_us) / tile_us,
        merge: merge_us * spread / tile_us,
        late_merge: if is_apart && bp.arch.has_pdl { LATE_START_US / tile_us } else { 0.0 },
    }
}

/// The time of a batch in tiles of so many rows, in that of a row.
pub fn of_tiles<B>(tile_rows: u32, wave: u32, config: &Config, batch: &Batch<B>) -> f32 {
    let (row_tiles, blocks) = (typical_rows(config, batch) as f32 / tile_rows as f32, wave as f32);
    let row_tiles = if is_uniform(batch) { row_tiles.ceil() } else { row_tiles + 0.5 };
    let units = (batch.requests * config.kv_heads).max(1) as f32 * row_tiles;
    let even = units / blocks;
    let split = |waves: f32| waves / (waves / even).floor() + waves * SPLITTING;
    let waves = match batch.queries {
        // Whole prompts have units of up to twice the mean length, among which short ones fill all gaps.
        Queries::Uniform { len } if config.causal && 2 * len > most_keys(config, batch) => even.max(2.0),
        Queries::Uniform { .. } if even < 1.0 => split(1.0).min(split(2.0)).min(1.0),
        Queries::Uniform { .. } if even.fract() <= 0.5 => even + 3.0 * SPLITTING,
        Queries::Uniform { .. } => even.ceil(),
        _ => even.max(1.0) + 6.0 * SPLITTING,
    };
    tile_rows as f32 * waves
}
