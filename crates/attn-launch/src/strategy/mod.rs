//! The choice of instructions, tiles and splits: pure functions of a problem and a device's description.
//!
//! Public for tests and tools only.

pub(crate) mod tiles;
pub mod tuning;

pub use attn_kernels::Tiles;
use attn_kernels::{Arch, Blueprint, ITEM_BYTES, Problem};
use attn_spec::{Batch, Chip, Config, DeviceInfo, Error, Queries, Result, Target};

/// The most times that splitting fills the device. More would balance a little better, for more scratch.
const MAX_WAVES: usize = 4;
const MAX_SPLITS: usize = 128;
/// A share of any current GPU's last-level cache that keys and values can count on.
const CACHED_BYTES: usize = 16 << 20;
const MAX_ITEMS: usize = 1 << 28;
/// The room for the segments of split requests, and the most of them that a row is given room for.
const SEGMENT_SCRATCH: usize = 64 << 20;
const MAX_SEGMENTS: usize = 2048;
/// The longest axis of a grid that every device allows.
const MAX_BLOCKS: usize = 65535;

/// The instructions of `target` on this chip.
pub fn arch(device: &DeviceInfo, target: Target) -> Arch {
    Arch::of(&device.chip, target)
}

/// The kernel of a checked config, with none of what the batch and the operands add.
pub(crate) fn blueprint(config: &Config, arch: Arch, tiles: Tiles) -> Blueprint {
    Blueprint { problem: Problem::new(config), arch, tiles }
}

/// What tuning decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// The division of a block's work.
    pub tiles: Tiles,
    /// How many times splitting may fill the device, if that is not worked out from the batch.
    pub waves: Option<usize>,
}

impl Choice {
    /// The same tiles with each number of waves.
    pub fn with_all_waves(self) -> impl Iterator<Item = Self> {
        (1..=MAX_WAVES).map(move |waves| Self { waves: Some(waves), ..self })
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.tiles.fmt(f)?;
        self.waves.map_or(Ok(()), |waves| write!(f, ", {waves} waves"))
    }
}

/// How a batch is run. It depends on the batch's capacities, never on lengths that the device holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// The division of a block's work.
    pub tiles: Tiles,
    /// Persistent blocks.
    pub blocks: u32,
    /// The most rows that an item can have.
    pub item_rows: u32,
    /// The number of equal items that splitting aims for.
    pub target_items: u32,
    /// The most splits of one request.
    pub max_splits: u32,
    /// The time that merging one split takes, in key tiles.
    pub merge_cost: f32,
    /// The keys, over all heads, that stay in the last-level cache.
    pub cached_keys: u32,
    /// The most work items that any lengths can make.
    pub item_capacity: u32,
    /// The most rows of partial results that any lengths can make.
    pub partial_capacity: u32,
    /// The bytes in a row of partial output.
    partial_bytes: u32,
    /// The bytes in which blocks carry their rows from one segment to the next.
    carry_bytes: usize,
}

/// The rows of an average request.
pub(crate) fn typical_rows<B>(config: &Config, batch: &Batch<B>) -> usize {
    batch.tokens().div_ceil(batch.requests.max(1)) * (config.heads / config.kv_heads)
}

/// The fewest waves of items that keep most of the device busy, if all requests were equally long.
fn waves(units: usize, blocks: usize) -> usize {
    let busy = |waves: usize| 100 * (waves * blocks / units * units) / (waves * blocks);
    let best = (1..=MAX_WAVES).max_by_key(|&waves| busy(waves)).unwrap_or(MAX_WAVES);
    (1..=MAX_WAVES).find(|&waves| busy(waves) >= 85).unwrap_or(best)
}

impl Strategy {
    pub(crate) fn new<B>(
        device: &DeviceInfo,
        arch: Arch,
        choice: Choice,
        config: &Config,
        batch: &Batch<B>,
    ) -> Result<Self> {
        let bp = blueprint(config, arch, choice.tiles);
        let tile_rows = bp.tiles.rows as usize;
        let (rows, all_rows) = (typical_rows(config, batch), batch.tokens() * config.heads);
        let units = batch.requests * config.kv_heads * rows.div_ceil(tile_rows);
        let (most_units, most_rows) = match batch.queries {
            Queries::Uniform { .. } => (units, rows),
            // Each request, and the padding at either end, may leave one tile partly full.
            _ => (all_rows / tile_rows + (batch.requests + 2) * config.kv_heads, all_rows / config.kv_heads),
        };
        if most_units > MAX_ITEMS {
            return Err(Error::invalid(
                "batch",
                format_args!("{most_units} row tiles"),
                format_args!("at most {MAX_ITEMS}"),
            ));
        }

        let blocks =
            (device.multiprocessors.max(1) * bp.block().resident_blocks(device.shared_memory)) as usize;
        let target_items = blocks * choice.waves.unwrap_or_else(|| waves(units.max(1), blocks));
        let item_capacity = most_units + target_items;
        // An unknown chip's size is a guess, and its driver may stop a block that runs long: each item gets its own.
        let blocks = match device.chip {
            Chip::Other => item_capacity.min(MAX_BLOCKS).min(SEGMENT_SCRATCH / bp.carry_bytes()),
            _ => blocks,
        };

        let key_bytes = 2 * (config.head_size + if config.values_in_keys { 0 } else { config.value_size });
        let partial_bytes = 4 * config.value_size;
        // Prefill's tiles come from cache, so each is quicker than its bytes suggest and a merge weighs more.
        let merged_bytes = rows.clamp(1, tile_rows) * partial_bytes * if tile_rows > 64 { 3 } else { 1 };
        // A split leaves one result, or one for each of its segments, whose number the host does not know.
        let partial_capacity = match config.batch_invariant {
            false => (target_items * most_rows.min(tile_rows)).min(all_rows * MAX_SPLITS),
            true => (SEGMENT_SCRATCH / partial_bytes).min(all_rows * MAX_SEGMENTS),
        };
        Ok(Self {
            tiles: bp.tiles,
            blocks: blocks as u32,
            item_rows: most_rows.clamp(1, tile_rows) as u32,
            target_items: target_items as u32,
            max_splits: MAX_SPLITS as u32,
            merge_cost: merged_bytes as f32 / (bp.tiles.keys as usize * key_bytes) as f32,
            cached_keys: (CACHED_BYTES / key_bytes) as u32,
            item_capacity: item_capacity as u32,
            partial_capacity: partial_capacity as u32,
            partial_bytes: partial_bytes as u32,
            carry_bytes: blocks * bp.carry_bytes(),
        })
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        let [.., end] = self.workspace_layout();
        end
    }

    /// Where each region of the workspace starts, and where the last ends.
    pub(crate) fn workspace_layout(&self) -> [usize; 6] {
        let (items, partials) = (self.item_capacity as usize + 1, self.partial_capacity.max(1) as usize);
        let partial_out = partials * self.partial_bytes as usize;
        let mut end = 0;
        [0, items * ITEM_BYTES, items * 4, partial_out, partials * 8, self.carry_bytes].map(|bytes: usize| {
            end += bytes.next_multiple_of(256);
            end
        })
    }
}
