//! The choice of instructions, tiles and splits: pure functions of a problem and a device's description.
//!
//! Public for tests and tools only.

mod costs;
pub(crate) mod tiles;
pub mod tuning;

pub use attn_kernels::Tiles;
use attn_kernels::{
    Arch, Blueprint, Costs, CoverageLayout, ITEM_BYTES, MAX_SPLITS, PrefixScalars, STRETCH_TILES,
    prefix_chunks, shares_prefixes,
};
use attn_spec::{Batch, Chip, Config, DeviceInfo, Error, Keys, Queries, Result, Target};
use costs::{Lengths, Outline};

/// The most times that splitting fills the device. More would balance a little better, for more scratch.
const MAX_WAVES: usize = 4;
/// A share of any current GPU's last-level cache that keys and values can count on.
const CACHED_BYTES: usize = 16 << 20;
const MAX_ITEMS: usize = 1 << 28;
/// The room for partial results, and the most segments that a row is given room for.
const PARTIAL_SCRATCH: usize = 64 << 20;
const MAX_SEGMENTS: usize = 2048;
/// A ragged batch that may hold a request of so many rows takes their tiles, which serve its decodes well enough.
const MIXED_ROWS: usize = 256;
/// The room for what a survey finds, and the fewest key tiles that are worth its launch.
const COVERAGE_SCRATCH: usize = 16 << 20;
const LEAST_SURVEYED_TILES: usize = 4;
/// The survey's small blocks that a multiprocessor holds.
const SURVEYING_WAVES: u32 = 8;
/// Prefixes are searched for among up to so many requests, if those may have so many keys.
const MOST_SHARING_REQUESTS: usize = 1 << 14;
const LEAST_SHARED_KEYS: usize = 512;
/// The longest axis of a grid that every device allows.
const MAX_BLOCKS: usize = 65535;

/// The instructions of `target` on this chip.
pub fn arch(device: &DeviceInfo, target: Target) -> Arch {
    Arch::of(&device.chip, target)
}

/// The kernel of a checked config, with none of what the batch and the operands add.
pub(crate) fn blueprint(config: &Config, arch: Arch, tiles: Tiles) -> Blueprint {
    Blueprint { problem: arch.problem(config), arch, tiles }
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
    /// Those that run together.
    pub wave: u32,
    /// The most rows that an item can have.
    pub item_rows: u32,
    /// The most items that may be splits.
    pub split_capacity: u32,
    /// Whether a second launch merges them.
    pub merges_apart: bool,
    pub(crate) costs: Costs,
    /// The keys, over all heads, that stay in the last-level cache.
    pub cached_keys: u32,
    /// The most work items that any lengths can make.
    pub item_capacity: u32,
    /// The most rows of partial results that any lengths can make.
    pub partial_capacity: u32,
    /// What shared prefixes may take of those, if they are searched for.
    pub(crate) prefixes: Option<PrefixScalars>,
    list_bytes: usize,
    /// The bytes in a row of partial output.
    partial_bytes: u32,
    /// The bytes in which blocks carry their rows from one segment to the next.
    carry_bytes: usize,
    /// What follows them, if every KV head is surveyed.
    pub(crate) coverage: CoverageLayout,
    coverage_bytes: usize,
}

/// The rows of an average request.
pub(crate) fn typical_rows<B>(config: &Config, batch: &Batch<B>) -> usize {
    batch.tokens().div_ceil(batch.requests.max(1)) * (config.heads / config.kv_heads)
}

/// The rows that tiles are chosen for.
pub(crate) fn tiled_rows<B>(config: &Config, batch: &Batch<B>) -> usize {
    // Were all requests but one to decode, that one would have these.
    let most = (batch.tokens() + 1).saturating_sub(batch.requests) * (config.heads / config.kv_heads);
    let may_mix = !matches!(batch.queries, Queries::Uniform { .. }) && most >= MIXED_ROWS;
    typical_rows(config, batch).max(if may_mix { MIXED_ROWS } else { 0 })
}

/// The tiles for a batch that no table speaks of. Where a chip has two kinds for many rows, it is those that end sooner.
pub(crate) fn heuristic<B>(
    device: &DeviceInfo,
    arch: Arch,
    config: &Config,
    batch: &Batch<B>,
) -> Result<Tiles> {
    let [.., few_rows, many_rows, any_rows] = tiles::ROW_CLASSES;
    if tiled_rows(config, batch) <= few_rows {
        return tiles::choose(device, arch, config, tiled_rows(config, batch));
    }
    let lengths = match batch.queries {
        Queries::Uniform { len } if config.causal && 2 * len > most_keys(config, batch) => Lengths::Rising,
        Queries::Uniform { .. } => Lengths::Equal,
        _ => Lengths::Unknown,
    };
    let time = |tiles: Tiles| {
        let row_tiles = typical_rows(config, batch) as f32 / tiles.rows as f32;
        let row_tiles = if matches!(lengths, Lengths::Unknown) { row_tiles + 0.5 } else { row_tiles.ceil() };
        let units = (batch.requests * config.kv_heads).max(1) as f32 * row_tiles;
        tiles.rows as f32 * costs::waves(units, device.multiprocessors.max(1) as f32, lengths)
    };
    let (short, tall) =
        (tiles::choose(device, arch, config, many_rows)?, tiles::choose(device, arch, config, any_rows)?);
    Ok(if time(tall) <= time(short) * (arch.tiling.tall_speedup)(config) { tall } else { short })
}

/// The most keys that a row tile of the batch can visit.
fn most_keys<B>(config: &Config, batch: &Batch<B>) -> usize {
    let span = config.window_left.zip(if config.causal { Some(0) } else { config.window_right });
    let reach = span.map_or(usize::MAX, |(left, right)| left.saturating_add(right).saturating_add(1));
    batch.keys.capacity(config.page_size).min(reach)
}

/// The (items, rows of partial results) that are set aside for shared prefixes: none if the batch can have none.
fn prefix_room<B>(config: &Config, batch: &Batch<B>, tiles: Tiles, wave: usize) -> (usize, usize) {
    let (is_paged, tile_rows) = (!matches!(batch.keys, Keys::Dense { .. }), tiles.rows as usize);
    let may_fit =
        !matches!(batch.queries, Queries::Uniform { .. }) || 2 * typical_rows(config, batch) <= tile_rows;
    let may_pay = (2..=MOST_SHARING_REQUESTS).contains(&batch.requests)
        && most_keys(config, batch) >= LEAST_SHARED_KEYS;
    if !(shares_prefixes(is_paged, config.batch_invariant, tiles) && may_fit && may_pay) {
        return (0, 0);
    }
    let (units, all_rows) = (batch.requests * config.kv_heads, batch.tokens() * config.heads);
    let member_rows = all_rows.min(units * tile_rows / 2);
    let partials = 3 * member_rows + 2 * wave * tile_rows.min(member_rows / config.kv_heads);
    ((units + 2 * wave).min(1 << 20), partials.min(PARTIAL_SCRATCH / (4 * config.value_size)))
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

        let resident = bp.block().resident_blocks(device.shared_memory) as usize;
        let (wave, item_rows) =
            (device.multiprocessors.max(1) as usize * resident, most_rows.clamp(1, tile_rows));
        let outline = Outline {
            units: units.max(1),
            rows: rows.clamp(1, tile_rows),
            tiles: most_keys(config, batch).div_ceil(bp.tiles.keys as usize),
            blocks: wave,
            resident,
        };
        let partial_bytes = 4 * config.value_size;
        // Many units balance themselves.
        let waves =
            (2 * MAX_WAVES * wave / outline.units).min(PARTIAL_SCRATCH / (wave * item_rows * partial_bytes));
        let split_capacity = wave * choice.waves.unwrap_or(waves.clamp(1, MAX_WAVES));
        let (prefix_items, prefix_partials) = prefix_room(config, batch, bp.tiles, wave);
        let item_capacity = most_units + split_capacity + prefix_items;
        let item_bytes = (item_capacity + 1) * ITEM_BYTES;
        // An unknown chip's size is a guess, and its driver may stop a block that runs long: each item gets its own.
        let blocks = match device.chip {
            Chip::Other => item_capacity.min(MAX_BLOCKS).min(PARTIAL_SCRATCH / bp.carry_bytes()),
            _ => wave,
        };

        let key_bytes = 2 * (config.head_size + if config.values_in_keys { 0 } else { config.value_size });
        // A split leaves one result, or one for each of its segments, whose number the host does not know.
        let partial_capacity = match config.batch_invariant {
            false => (split_capacity * item_rows).min(all_rows * MAX_SPLITS as usize),
            true => (PARTIAL_SCRATCH / partial_bytes).min(all_rows * MAX_SEGMENTS),
        };
        let (carry_bytes, slots) =
            (blocks * bp.carry_bytes(), all_rows / config.kv_heads / tile_rows + batch.requests + 1);
        let stretch_keys =
            (STRETCH_TILES * bp.tiles.keys).min(bp.problem.segment_keys() / bp.tiles.keys * bp.tiles.keys);
        let stretch_bytes = 16 * slots * config.kv_heads;
        let stretches = batch
            .keys
            .capacity(config.page_size)
            .div_ceil(stretch_keys as usize)
            .min(COVERAGE_SCRATCH / stretch_bytes);
        let stretches = if outline.tiles < LEAST_SURVEYED_TILES { 0 } else { stretches };
        Ok(Self {
            tiles: bp.tiles,
            blocks: blocks as u32,
            wave: wave as u32,
            item_rows: item_rows as u32,
            split_capacity: split_capacity as u32,
            merges_apart: outline.merges_apart(&bp),
            costs: outline.costs(&bp),
            cached_keys: (CACHED_BYTES / key_bytes) as u32,
            item_capacity: item_capacity as u32,
            partial_capacity: (partial_capacity + prefix_partials) as u32,
            prefixes: (prefix_items > 0).then_some(PrefixScalars {
                records: (item_bytes / 16) as u32,
                wide: 0,
                item_capacity: prefix_items as u32,
                partial_capacity: prefix_partials as u32,
            }),
            list_bytes: item_bytes + if prefix_items > 0 { 16 * prefix_chunks(batch.requests) } else { 0 },
            partial_bytes: partial_bytes as u32,
            carry_bytes,
            coverage: CoverageLayout {
                first: (carry_bytes / 16) as u32,
                slots: slots as u32,
                stretches: stretches as u32,
                by_head: 1,
            },
            coverage_bytes: stretches * stretch_bytes,
        })
    }

    /// That of an empty batch, with each launch that some batch with the keys of `like` would take. They touch no tensor.
    pub(crate) fn with_every_launch<B>(self, config: &Config, like: &Batch<B>) -> Self {
        let may_share = !matches!(like.keys, Keys::Dense { .. }) && !config.batch_invariant;
        Self {
            merges_apart: self.merges_apart || !config.batch_invariant,
            coverage: CoverageLayout { stretches: 1, ..self.coverage },
            prefixes: may_share
                .then_some(PrefixScalars { records: (self.list_bytes / 16) as u32, ..Default::default() }),
            list_bytes: self.list_bytes + 16 * prefix_chunks(0),
            ..self
        }
    }

    /// A block for each item, and as many along its stretches as keep the device busy.
    pub(crate) fn survey_grid(&self, sharing_heads: u32) -> [u32; 2] {
        let along =
            (SURVEYING_WAVES * self.wave * sharing_heads / self.item_capacity).clamp(1, SURVEYING_WAVES);
        [self.item_capacity.min(MAX_BLOCKS as u32), along.min(self.coverage.stretches.max(1))]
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
        [0, self.list_bytes, items * 4, partial_out, partials * 8, self.carry_bytes + self.coverage_bytes]
            .map(|bytes: usize| {
                end += bytes.next_multiple_of(256);
                end
            })
    }
}
