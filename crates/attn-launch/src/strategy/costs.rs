//! What the parts of a run take, for the choice of splits. Times are µs on an H100's multiprocessor; only their ratios
//! matter, and those of other chips are alike.

use attn_kernels::{Blueprint, Costs, MERGE_BATCH};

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
/// Blocks that have so few key tiles each are seldom worth splitting.
const FEW_TILES: usize = 16;

/// A batch as its shapes describe it.
pub(super) struct Outline {
    /// Row tiles, over all KV heads.
    pub units: usize,
    /// The rows of a typical one.
    pub rows: usize,
    /// The most key tiles of one.
    pub tiles: usize,
    /// The blocks that run together, and how many of them share a multiprocessor.
    pub blocks: usize,
    pub resident: usize,
}

impl Outline {
    /// Whether splits are likely, and would take the block that arrives last longer to merge than a second launch.
    pub fn merges_apart(&self, bp: &Blueprint) -> bool {
        let (cells, splits) = (
            self.rows * bp.problem.value_size as usize / 8,
            (self.blocks / self.units).clamp(2, self.tiles.max(2)),
        );
        let together = bp.problem.merged_cells() as usize;
        let trips = cells.div_ceil(together * bp.block().workers() as usize)
            * (together * splits).div_ceil(MERGE_BATCH as usize);
        let may_split = self.tiles * self.blocks >= FEW_TILES * self.units;
        !bp.arch.shares_writes_among_blocks
            || (!bp.problem.batch_invariant && may_split && trips >= LAUNCH_TRIPS)
    }

    pub fn costs(&self, bp: &Blueprint) -> Costs {
        let Blueprint { problem, tiles, .. } = bp;
        let (sizes, share) = (problem.head_size + problem.value_size, self.resident as f32);
        let stored = if problem.values_in_keys { problem.head_size } else { sizes };
        let bytes = share * (tiles.keys * stored) as f32 * problem.cache.piece_bytes() as f32
            / problem.cache.piece_values as f32;
        let slowdown = if bp.block().workers() <= LONE_THREADS { LONE_SLOWDOWN } else { 1.0 };
        let tile_us = (share * (2 * tiles.rows * tiles.keys * sizes) as f32 * slowdown / FLOPS_PER_US)
            .max(bytes / OWN_BYTES_PER_US);

        let partial_us = share * (4 * self.rows * problem.value_size as usize) as f32 / OWN_BYTES_PER_US;
        let merge_us = 1.5 * partial_us + TRIP_US / MERGE_BATCH as f32;
        let spread =
            if self.merges_apart(bp) { (self.units as f32 / self.blocks as f32).min(1.0) } else { 1.0 };
        Costs {
            streamed_tile: (bytes / STREAMED_BYTES_PER_US / tile_us).max(1.0),
            streamed_split: 2.0 * partial_us * OWN_BYTES_PER_US / STREAMED_BYTES_PER_US / tile_us,
            item: (TRIP_US + partial_us / 2.0) / tile_us,
            split: (2.0 * TRIP_US + partial_us) / tile_us,
            merge: merge_us * spread / tile_us,
        }
    }
}

/// How the units of a batch compare in length.
#[derive(Clone, Copy)]
pub(super) enum Lengths {
    Equal,
    /// From none to twice the mean, as under a causal mask.
    Rising,
    Unknown,
}

/// The time of so many units on so many blocks, in that of a mean unit.
pub(super) fn waves(units: f32, blocks: f32, lengths: Lengths) -> f32 {
    /// What splitting costs, for each wave of splits.
    const SPLITTING: f32 = 0.05;
    let (even, left) = (units / blocks, units % blocks);
    let split = |waves: f32| waves / (waves * blocks / units).floor() + waves * SPLITTING;
    match lengths {
        Lengths::Equal if even < 1.0 => split(1.0).min(split(2.0)).min(1.0),
        Lengths::Equal if 2.0 * left <= blocks => even + 3.0 * SPLITTING,
        Lengths::Equal => even.ceil(),
        Lengths::Rising => even.max(2.0),
        Lengths::Unknown => even.max(1.0) + 6.0 * SPLITTING,
    }
}
