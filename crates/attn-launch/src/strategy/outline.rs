//! What a batch's shapes say of its work. Its lengths are on the device.

use attn_kernels::Blueprint;
use attn_spec::{Batch, Config, DeviceInfo, Keys, Queries};

/// A ragged batch that may hold a request of so many rows takes their tiles, which serve its decodes well enough.
const MIXED_ROWS: usize = 256;

pub fn is_uniform<B>(batch: &Batch<B>) -> bool {
    matches!(batch.queries, Queries::Uniform { .. })
}

pub fn is_paged<B>(batch: &Batch<B>) -> bool {
    batch.keys.page_ids().is_some()
}

/// Whether equal page ids at equal places are equal keys, which all their requests visit.
pub fn has_plain_pages<B>(config: &Config, batch: &Batch<B>) -> bool {
    is_paged(batch) && batch.first_slots.is_none() && config.sparsity.is_none()
}

/// Whether a request's keys may start anywhere.
pub fn is_offset<B>(batch: &Batch<B>) -> bool {
    batch.first_slots.is_some() || matches!(batch.keys, Keys::Rows { .. } | Keys::Packed { .. })
}

/// Whether the plan must know of more than windows and lengths.
pub fn is_general<B>(config: &Config, batch: &Batch<B>) -> bool {
    let Batch { query_lens, first_slots, spans, key_stride, .. } = batch;
    config.chunk.is_some()
        || config.sparsity.is_some()
        || *key_stride > 1
        || [query_lens, first_slots, spans].iter().any(|list| list.is_some())
}

/// The rows of an average request.
pub fn typical_rows<B>(config: &Config, batch: &Batch<B>) -> usize {
    batch.tokens().div_ceil(batch.requests.max(1)) * (config.heads / config.kv_heads)
}

/// The rows that tiles are chosen for.
pub fn tiled_rows<B>(config: &Config, batch: &Batch<B>) -> usize {
    // Were all requests but one to decode, that one would have these.
    let most = (batch.tokens() + 1).saturating_sub(batch.requests) * (config.heads / config.kv_heads);
    let rows = typical_rows(config, batch).max(if !is_uniform(batch) && most >= MIXED_ROWS {
        MIXED_ROWS
    } else {
        0
    });
    rows.min(config.list_rows().unwrap_or(rows))
}

/// The most keys that a query can see.
pub fn most_keys<B>(config: &Config, batch: &Batch<B>) -> usize {
    if let Some(sparsity) = config.sparsity {
        return sparsity.most_keys();
    }
    let span = config.window_left.zip(if config.causal && batch.spans.is_none() {
        Some(0)
    } else {
        config.window_right
    });
    let reach = span.map_or(usize::MAX, |(left, right)| left.saturating_add(right).saturating_add(1));
    batch
        .keys
        .capacity(config.page_size)
        .min(reach.min(config.chunk.unwrap_or(usize::MAX)).div_ceil(batch.key_stride))
}

/// A batch in the tiles of one kernel. A unit is a row tile of one KV head.
pub struct Outline {
    /// If all requests were alike, and at most.
    pub units: usize,
    pub most_units: usize,
    /// The rows of a unit that may be split: typically, and at most.
    pub rows: usize,
    pub most_rows: usize,
    /// The most key tiles of one.
    pub tiles: usize,
    /// The blocks that run together, and how many of them share a multiprocessor.
    pub wave: usize,
    pub resident: usize,
}

impl Outline {
    pub fn new<B>(device: &DeviceInfo, bp: &Blueprint, config: &Config, batch: &Batch<B>) -> Self {
        let (tile_rows, rows) = (bp.tiles.rows as usize, typical_rows(config, batch));
        // No tile has rows of two lists.
        let (list_rows, all_rows) = (config.list_rows().unwrap_or(usize::MAX), batch.tokens() * config.heads);
        let row_tiles =
            rows / list_rows * list_rows.div_ceil(tile_rows) + (rows % list_rows).div_ceil(tile_rows);
        let units = batch.requests * config.kv_heads * row_tiles;
        let (most_units, most_rows) = match is_uniform(batch) {
            true => (units, rows),
            // Each request, each list, and the padding at either end, may leave one tile partly full.
            false => (
                all_rows / tile_rows + all_rows / list_rows + (batch.requests + 2) * config.kv_heads,
                all_rows / config.kv_heads,
            ),
        };
        // What a request does not use is one more.
        let most_units =
            most_units + batch.query_lens.as_ref().map_or(0, |_| batch.requests * config.kv_heads);
        let resident = bp.block().resident_blocks(device.shared_memory) as usize;
        Self {
            units: units.max(1),
            most_units,
            rows: tiled_rows(config, batch).clamp(1, tile_rows),
            most_rows: most_rows.min(list_rows).clamp(1, tile_rows),
            tiles: most_keys(config, batch).div_ceil(bp.tiles.keys as usize),
            wave: device.multiprocessors.max(1) as usize * resident,
            resident,
        }
    }
}
