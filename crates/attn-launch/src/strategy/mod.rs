//! The choice of instructions, tiles and splits: pure functions of a problem and a device's description.
//!
//! Public for tests and tools only.

mod costs;
pub(crate) mod outline;
mod room;
pub(crate) mod tiles;
pub mod tuning;

pub use attn_kernels::{Arch, Tiles};
use attn_kernels::{Blueprint, Costs, Problem};
use attn_spec::{Batch, Config, DeviceInfo, Error, Result};
use outline::{Outline, has_plain_pages, is_general, is_offset, is_uniform, tiled_rows};
pub use room::Room;
use room::{MAX_BLOCKS, MAX_WAVES};

/// A share of any current GPU's last-level cache that keys and values can count on.
const CACHED_BYTES: usize = 16 << 20;
const MAX_ITEMS: usize = 1 << 28;
/// The survey's blocks are short, and many find nothing to do, so they may fill the device this often.
const SURVEYING_WAVES: u32 = 8;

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
    /// The blocks that run together.
    pub wave: u32,
    /// The most rows that an item can have.
    pub item_rows: u32,
    /// Whether a second launch merges the splits.
    pub merges_apart: bool,
    /// Whether the plan needs its general kernel.
    pub(crate) is_general: bool,
    pub(crate) costs: Costs,
    /// The keys, over all heads, that stay in the last-level cache.
    pub cached_keys: u32,
    /// What the workspace holds.
    pub room: Room,
}

impl Strategy {
    pub(crate) fn new<B>(
        device: &DeviceInfo,
        arch: Arch,
        choice: Choice,
        config: &Config,
        batch: &Batch<B>,
    ) -> Result<Self> {
        let problem = Problem { is_offset: is_offset(batch), ..arch.problem(config) };
        let bp = Blueprint { problem, arch, tiles: (arch.tiling.adapted)(choice.tiles, &problem) };
        let outline = Outline::new(device, &bp, config, batch);
        if outline.most_units > MAX_ITEMS {
            return Err(Error::invalid(
                "batch",
                format_args!("{} row tiles", outline.most_units),
                format_args!("at most {MAX_ITEMS}"),
            ));
        }
        let key_bytes = 2 * (config.head_size + if config.values_in_keys { 0 } else { config.value_size });
        Ok(Self {
            tiles: bp.tiles,
            wave: outline.wave as u32,
            item_rows: outline.most_rows as u32,
            merges_apart: costs::merges_apart(&outline, &bp),
            is_general: is_general(config, batch),
            costs: costs::of_parts(&outline, &bp),
            cached_keys: (CACHED_BYTES / key_bytes) as u32,
            room: Room::new(device, &outline, &bp, choice.waves, config, batch),
        })
    }

    /// For a batch that no table speaks of. Where a chip has two kinds of tiles for many rows, it takes those that end sooner.
    pub fn untuned<B>(device: &DeviceInfo, arch: Arch, config: &Config, batch: &Batch<B>) -> Result<Self> {
        let for_rows = |rows| {
            let tiles = tiles::choose(device, arch, config, rows)?;
            Self::new(device, arch, Choice { tiles, waves: None }, config, batch)
        };
        let ([.., few_rows, many_rows, any_rows], rows) = (tiles::ROW_CLASSES, tiled_rows(config, batch));
        if rows <= few_rows {
            return for_rows(rows);
        }
        let (short, tall) = (for_rows(many_rows)?, for_rows(any_rows)?);
        let time = |strategy: &Self| costs::of_tiles(strategy.tiles.rows, strategy.wave, config, batch);
        let is_tall_sooner = time(&tall) <= time(&short) * (arch.tiling.tall_speedup)(config);
        let (chosen, other) = if is_tall_sooner { (tall, short) } else { (short, tall) };
        // With uniform queries, other keys might have led to the other.
        Ok(Self {
            room: if is_uniform(batch) { chosen.room.as_large_as(&other.room) } else { chosen.room },
            ..chosen
        })
    }

    /// That of an empty batch, with each launch that some batch with the keys of `like` would take. They touch no tensor.
    pub(crate) fn with_every_launch<B>(self, config: &Config, like: &Batch<B>) -> Self {
        let room = self.room.with_every_launch(has_plain_pages(config, like) && !config.batch_invariant);
        Self {
            merges_apart: self.merges_apart || !config.batch_invariant,
            is_general: is_general(config, like),
            room,
            ..self
        }
    }

    /// A block for each item, and as many along its stretches as keep the device busy.
    pub(crate) fn survey_grid(&self) -> [u32; 2] {
        let Room { items, coverage, .. } = self.room;
        let along = SURVEYING_WAVES * self.wave / items;
        [items.min(MAX_BLOCKS as u32), along.min(SURVEYING_WAVES).min(coverage.stretches).max(1)]
    }
}
