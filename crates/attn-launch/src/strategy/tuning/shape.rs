//! The key of a table's entries. Its fields are stored under their names.

use super::limits;
use crate::strategy::outline::{is_paged, tiled_rows};
use crate::strategy::{Choice, MAX_WAVES, blueprint, tiles};
use attn_kernels::Arch;
use attn_spec::{Batch, CacheLayout, Config, DType, DeviceInfo, Target};
use serde::{Deserialize, Serialize};
use std::fmt;

/// From here, a request's partly filled tile wastes little.
const LONG_ROWS: usize = 1024;

/// The parts of a config, and of the way keys are given, that speed depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Model {
    target: Target,
    query_type: DType,
    cache_type: DType,
    cache_layout: CacheLayout,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    value_size: usize,
    values_in_keys: bool,
    /// `None` for dense keys.
    page_size: Option<usize>,
    causal: bool,
    windowed: bool,
}

impl Model {
    fn config(&self) -> Config {
        let mut config = Config::new(self.query_type, self.heads, self.kv_heads, self.head_size)
            .with_cache_type(self.cache_type)
            .with_cache_layout(self.cache_layout)
            .with_value_size(self.value_size)
            .with_page_size(self.page_size.unwrap_or(1));
        (config.values_in_keys, config.window_left) = (self.values_in_keys, self.windowed.then_some(0));
        config
    }
}

/// What an entry is for. Counts are rounded up to powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    model: Model,
    requests: usize,
    /// An average request's queries, times the group size; or more, if the batch may mix prefills and decodes.
    rows: usize,
}

impl Shape {
    /// The shape of a checked batch.
    pub fn new<B>(target: Target, config: &Config, batch: &Batch<B>) -> Self {
        let Config {
            query_type,
            cache_type,
            cache_layout,
            heads,
            kv_heads,
            head_size,
            value_size,
            values_in_keys,
            causal,
            ..
        } = *config;
        let page_size = is_paged(batch).then_some(config.page_size);
        let windowed = config.reach_left().is_some();
        let model = Model {
            target,
            query_type,
            cache_type,
            cache_layout,
            heads,
            kv_heads,
            head_size,
            value_size,
            values_in_keys,
            page_size,
            causal,
            windowed,
        };
        Self {
            model,
            requests: batch.requests.next_power_of_two(),
            rows: tiled_rows(config, batch).next_power_of_two(),
        }
    }

    /// What tuning may choose.
    pub fn candidates(&self, device: &DeviceInfo) -> Vec<Choice> {
        let all =
            self.on(device).map(|(arch, config)| tiles::candidates(device, arch, &config, self.class_rows()));
        all.into_iter().flatten().map(|tiles| Choice { tiles, waves: None }).collect()
    }

    /// Whether the kernels can run `choice` on this shape, be it a candidate or not.
    pub fn accepts(&self, device: &DeviceInfo, Choice { tiles, waves }: Choice) -> bool {
        waves.is_none_or(|waves| (1..=MAX_WAVES).contains(&waves))
            && self.on(device).is_some_and(|(arch, config)| {
                limits::allow(self.model.target, &config, tiles)
                    && arch.tiling.divides(tiles)
                    && blueprint(&config, arch, tiles).block().shared_bytes() <= device.shared_memory
            })
    }

    pub(super) fn has_model_of(&self, other: &Self) -> bool {
        self.model == other.model
    }

    /// `None` if the device cannot run the model.
    fn on(&self, device: &DeviceInfo) -> Option<(Arch, Config)> {
        let (config, target) = (self.model.config(), self.model.target);
        (config.check().is_ok() && device.supports(target)).then(|| (Arch::of(device, target), config))
    }

    /// The rows that tiles are chosen for. Several long requests fill the device like one with all their rows.
    pub(crate) fn class_rows(&self) -> usize {
        if self.rows > LONG_ROWS { self.rows.saturating_mul(self.requests) } else { self.rows }
    }

    /// In doublings.
    pub(super) fn distance(&self, other: &Self) -> u32 {
        let apart = |a: usize, b: usize| a.max(1).ilog2().abs_diff(b.max(1).ilog2());
        apart(self.requests, other.requests) + apart(self.rows, other.rows)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model: Model { heads, kv_heads, head_size, .. }, requests, rows } = self;
        write!(f, "{requests} x {rows} rows of {heads}/{kv_heads} heads of {head_size}")
    }
}
