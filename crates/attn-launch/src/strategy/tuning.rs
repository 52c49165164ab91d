//! Tables of measured choices, which take the place of the heuristics where they have an entry.

use super::{Choice, MAX_WAVES, arch, tiles, typical_rows};
use attn_kernels::Arch;
use attn_spec::{Batch, CacheLayout, Config, DType, DeviceInfo, Error, Keys, Result, Target};
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;
/// From here, a request's partly filled tile wastes little.
const LONG_ROWS: usize = 1024;

/// The checked-in tables, which the build script lists.
const EMBEDDED: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/tuning.rs"));

/// The parts of a config, and of the way keys are given, that speed depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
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
    /// An average request's queries, times the group size.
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
        let page_size = (!matches!(batch.keys, Keys::Dense { .. })).then_some(config.page_size);
        let windowed = config.window_left.is_some();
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
            rows: typical_rows(config, batch).next_power_of_two(),
        }
    }

    /// What tuning may choose, with the heuristics' choice first.
    pub fn candidates(&self, device: &DeviceInfo) -> Vec<Choice> {
        let all =
            self.on(device).map(|(arch, config)| tiles::candidates(device, arch, &config, self.class_rows()));
        all.into_iter().flatten().map(|tiles| Choice { tiles, waves: None }).collect()
    }

    fn accepts(&self, device: &DeviceInfo, choice: Choice) -> bool {
        choice.waves.is_none_or(|waves| (1..=MAX_WAVES).contains(&waves))
            && self
                .on(device)
                .is_some_and(|(arch, config)| tiles::accepts(device, arch, &config, choice.tiles))
    }

    /// `None` if the device cannot run the model.
    fn on(&self, device: &DeviceInfo) -> Option<(Arch, Config)> {
        let (config, target) = (self.model.config(), self.model.target);
        (config.check().is_ok() && device.supports(target)).then(|| (arch(device, target), config))
    }

    /// The rows that tiles are chosen for. Several long requests fill the device like one with all their rows.
    pub(crate) fn class_rows(&self) -> usize {
        if self.rows > LONG_ROWS { self.rows.saturating_mul(self.requests) } else { self.rows }
    }

    /// In doublings.
    fn distance(&self, other: &Self) -> u32 {
        let apart = |a: usize, b: usize| a.max(1).ilog2().abs_diff(b.max(1).ilog2());
        apart(self.requests, other.requests) + apart(self.rows, other.rows)
    }
}

/// The winner for one shape.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The problem.
    pub shape: Shape,
    /// The fastest way found.
    pub choice: Choice,
    /// Its time.
    pub us: f64,
    /// The time of the heuristics' choice, in the same rounds.
    pub heuristic_us: f64,
}

/// One candidate of a shape that has no entry yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    /// The problem.
    pub shape: Shape,
    /// The candidate.
    pub choice: Choice,
    /// Its time, unless it failed or was wrong.
    pub us: Option<f64>,
}

/// What was measured on one kind of GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    version: u64,
    gpu: DeviceInfo,
    /// The finished shapes.
    pub entries: Vec<Entry>,
    /// Where an interrupted search goes on from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
}

impl Table {
    /// An empty table.
    pub fn new(gpu: DeviceInfo) -> Self {
        Self { version: VERSION, gpu, entries: Vec::new(), trials: Vec::new() }
    }

    /// Reads a table, which must have been made on a GPU like `device`.
    pub fn parse(bytes: &[u8], device: &DeviceInfo) -> Result<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |cause| {
            Error::invalid("tuning table", format_args!("a damaged one ({cause})"), "what `attn tune` writes")
        };
        // Another version may have other fields, so it is looked at first.
        let fields: serde_json::Value = serde_json::from_slice(bytes).map_err(damaged)?;
        if let Some(version) = fields["version"].as_u64().filter(|version| *version != VERSION) {
            return Err(Error::invalid(
                "tuning table",
                format_args!("version {version}"),
                format_args!("version {VERSION}"),
            ));
        }
        let mut table: Self = serde_json::from_slice(bytes).map_err(damaged)?;
        // Which of the two an sm_89 counts as depends on NVRTC's version.
        if [&table.gpu, device].iter().all(|gpu| matches!(gpu.chip, attn_spec::Chip::Nvidia(86 | 89))) {
            table.gpu.chip = device.chip.clone();
        }
        if table.gpu != *device {
            return Err(Error::invalid(
                "tuning table",
                format_args!("one for {}", table.gpu),
                format_args!("one for {device}"),
            ));
        }
        Ok(table)
    }

    /// The checked-in table for `device`, if there is one.
    pub(crate) fn embedded(device: &DeviceInfo) -> Option<Self> {
        let mut table = EMBEDDED.iter().find_map(|bytes| Self::parse(bytes, device).ok())?;
        table.remove_stale();
        Some(table)
    }

    /// Removes what the kernels do not accept, and gives a warning for each such entry.
    pub fn remove_stale(&mut self) -> Vec<String> {
        let gpu = &self.gpu;
        self.trials.retain(|trial| trial.shape.accepts(gpu, trial.choice));
        let stale = self.entries.extract_if(.., |entry| !entry.shape.accepts(gpu, entry.choice));
        let warning = |Entry { shape: Shape { model, requests, rows }, choice, .. }| {
            let Model { heads, kv_heads, head_size, .. } = model;
            format!(
                "{requests} x {rows} rows of {heads}/{kv_heads} heads of {head_size} fall back on the heuristics: the kernels do not accept {choice}"
            )
        };
        stale.map(warning).collect()
    }

    /// The entries for the same model, whatever their sizes.
    pub(crate) fn entries_like(&self, shape: Shape) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.shape.model == shape.model)
    }

    /// The nearest entry in the same class of rows. Its waves hold for its own size only.
    pub(crate) fn choose(&self, shape: Shape) -> Option<Choice> {
        let class = |shape: &Shape| tiles::row_class(shape.class_rows());
        let in_class = |entry: &&Entry| class(&entry.shape) == class(&shape);
        let nearest =
            self.entries_like(shape).filter(in_class).min_by_key(|entry| entry.shape.distance(&shape))?;
        Some(Choice { waves: nearest.choice.waves.filter(|_| nearest.shape == shape), ..nearest.choice })
    }
}
