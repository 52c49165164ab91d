//! What a workspace sets aside, and where. Its size follows the queries' shape, and never the keys'.

use super::outline::{Outline, has_plain_pages, is_uniform, most_keys};
use attn_kernels::{
    Blueprint, CoverageLayout, ITEM_BYTES, MAX_SPLITS, PrefixScalars, prefix_chunks, shares_prefixes,
};
use attn_spec::{Batch, Chip, Config, DeviceInfo};

/// The most times that splitting fills the device. More would balance a little better, for more scratch.
pub const MAX_WAVES: usize = 4;
/// The most for each use of partial results, and the most segments that a row is given room for.
const PARTIAL_SCRATCH: usize = 64 << 20;
const MAX_SEGMENTS: usize = 2048;
/// The most for what a survey finds, and the most stretches that a unit is given room for.
const COVERAGE_SCRATCH: usize = 16 << 20;
const MAX_STRETCHES: usize = 64;
/// Fewer key tiles are not worth a survey's launch, nor fewer keys a search for prefixes.
const LEAST_SURVEYED_TILES: usize = 4;
const LEAST_SHARED_KEYS: usize = 512;
/// That search has one block, and a limit on the items that it adds.
const MAX_SHARING_REQUESTS: usize = 1 << 14;
const MAX_PREFIX_ITEMS: usize = 1 << 20;
/// The longest axis of a grid that every device allows.
pub const MAX_BLOCKS: usize = 65535;

/// The most that any lengths can need.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// Persistent blocks.
    pub blocks: u32,
    /// Work items.
    pub items: u32,
    /// Those of them that may be splits.
    pub splits: u32,
    /// Rows of partial results.
    pub partials: u32,
    /// What shared prefixes may take of those, if they are searched for.
    pub(crate) prefixes: Option<PrefixScalars>,
    /// If every KV head is surveyed.
    pub(crate) coverage: CoverageLayout,
    /// Of the items, the counters, the partial outputs, their statistics, and what blocks carry with the coverage.
    bytes: [usize; 5],
}

/// The (items, rows of partial results) for shared prefixes: none if the batch can have none.
fn for_prefixes<B>(outline: &Outline, bp: &Blueprint, config: &Config, batch: &Batch<B>) -> (usize, usize) {
    let tile_rows = bp.tiles.rows as usize;
    let may_share = shares_prefixes(has_plain_pages(config, batch), config.batch_invariant, bp.tiles)
        && (2..=MAX_SHARING_REQUESTS).contains(&batch.requests)
        && (!is_uniform(batch) || 2 * outline.most_rows <= tile_rows);
    let units = batch.requests * config.kv_heads;
    let member_rows = (batch.tokens() * config.heads).min(units * tile_rows / 2);
    let partials = 3 * member_rows + 2 * outline.wave * tile_rows.min(member_rows / config.kv_heads);
    match may_share {
        true => (
            (units + 2 * outline.wave).min(MAX_PREFIX_ITEMS),
            partials.min(PARTIAL_SCRATCH / (4 * bp.problem.value_size as usize)),
        ),
        false => (0, 0),
    }
}

/// The layout of the coverage, from the byte `start` of its region, and its bytes.
fn for_coverage<B>(
    start: usize,
    outline: &Outline,
    bp: &Blueprint,
    config: &Config,
    batch: &Batch<B>,
) -> (CoverageLayout, usize) {
    let slots =
        batch.tokens() * (config.heads / config.kv_heads) / bp.tiles.rows as usize + batch.requests + 1;
    let stretch_bytes = 16 * slots * config.kv_heads;
    let most = (COVERAGE_SCRATCH / stretch_bytes).min(MAX_STRETCHES);
    let stretch_keys = bp.problem.stretch_tiles(bp.tiles.keys) * bp.tiles.keys;
    let needed = batch.keys.capacity(config.page_size).div_ceil(stretch_keys as usize);
    let stretches = if outline.tiles < LEAST_SURVEYED_TILES || config.sparsity.is_some() {
        0
    } else {
        needed.min(most) as u32
    };
    (
        CoverageLayout { first: (start / 16) as u32, slots: slots as u32, stretches, sharing_heads: 1 },
        most * stretch_bytes,
    )
}

impl Room {
    pub(super) fn new<B>(
        device: &DeviceInfo,
        outline: &Outline,
        bp: &Blueprint,
        waves: Option<usize>,
        config: &Config,
        batch: &Batch<B>,
    ) -> Self {
        let (wave, row_bytes, all_rows) =
            (outline.wave, 4 * bp.problem.value_size as usize, batch.tokens() * config.heads);
        // Many units balance themselves.
        let affordable = (2 * MAX_WAVES * wave / outline.units)
            .min(PARTIAL_SCRATCH / (wave * outline.most_rows * row_bytes));
        let splits = wave * waves.unwrap_or(affordable.clamp(1, MAX_WAVES));
        let (prefix_items, prefix_partials) = for_prefixes(outline, bp, config, batch);
        let items = outline.most_units + splits + prefix_items;
        // A split leaves one result, or one for each of its segments, whose number the host does not know.
        let partials = prefix_partials
            + match config.batch_invariant {
                false => (splits * outline.most_rows).min(all_rows * MAX_SPLITS as usize),
                true => (PARTIAL_SCRATCH / row_bytes).min(all_rows * MAX_SEGMENTS),
            };
        // An unknown chip's size may be a guess, and its driver may stop a block that runs long: each item gets its own.
        let blocks = match device.chip {
            Chip::Other => items.min(MAX_BLOCKS).min(PARTIAL_SCRATCH / bp.carry_bytes()),
            _ => wave,
        };

        let (item_bytes, carry_bytes) = ((items + 1) * ITEM_BYTES, blocks * bp.carry_bytes());
        let (coverage, coverage_bytes) = for_coverage(carry_bytes, outline, bp, config, batch);
        let searches = prefix_items > 0 && most_keys(config, batch) >= LEAST_SHARED_KEYS;
        Self {
            blocks: blocks as u32,
            items: items as u32,
            splits: splits as u32,
            partials: partials as u32,
            prefixes: searches.then(|| records_after(items, prefix_items, prefix_partials)),
            coverage,
            bytes: [
                item_bytes + 16 * prefix_chunks(if prefix_items > 0 { batch.requests } else { 0 }),
                4 * (items + 1),
                partials.max(1) * row_bytes,
                partials.max(1) * 4 * bp.problem.partial_width(),
                carry_bytes + coverage_bytes,
            ],
        }
    }

    /// That of an empty batch, with the survey, and with the search for prefixes if keys `may_be_shared`.
    pub(super) fn with_every_launch(self, may_be_shared: bool) -> Self {
        let prefixes = may_be_shared.then(|| records_after(self.items as usize, 0, 0));
        Self { prefixes, coverage: CoverageLayout { stretches: 1, ..self.coverage }, ..self }
    }

    /// The same, in a workspace that could also hold `other`.
    pub(super) fn as_large_as(mut self, other: &Self) -> Self {
        self.bytes[4] = self.bytes[4].next_multiple_of(256) + other.bytes().saturating_sub(self.bytes());
        self
    }

    pub(crate) fn bytes(&self) -> usize {
        let [.., end] = self.layout();
        end
    }

    /// Where each region starts, and where the last ends.
    pub(crate) fn layout(&self) -> [usize; 6] {
        std::array::from_fn(|region| {
            self.bytes[..region].iter().map(|bytes| bytes.next_multiple_of(256)).sum()
        })
    }
}

fn records_after(all_items: usize, items: usize, partials: usize) -> PrefixScalars {
    let records = ((all_items + 1) * ITEM_BYTES / 16) as u32;
    PrefixScalars { records, wide: 0, item_capacity: items as u32, partial_capacity: partials as u32 }
}
