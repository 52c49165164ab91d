//! A table's file. Its types are its own, so that no change to the kernels changes what it means.

use super::shape::Shape;
use crate::strategy::{Choice, Tiles};
use attn_spec::{Chip, DeviceInfo, Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTiles {
    rows: u32,
    warp_rows: u32,
    column_warps: u32,
    keys: u32,
    stages: u32,
    query_stages: u32,
    overlapped: bool,
}

/// A [`Choice`] as a file holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredChoice {
    tiles: StoredTiles,
    waves: Option<usize>,
}

impl From<Choice> for StoredChoice {
    fn from(Choice { tiles, waves }: Choice) -> Self {
        let Tiles { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped } = tiles;
        let tiles = StoredTiles { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped };
        Self { tiles, waves }
    }
}

impl From<StoredChoice> for Choice {
    fn from(StoredChoice { tiles, waves }: StoredChoice) -> Self {
        let StoredTiles { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped } = tiles;
        let tiles = Tiles { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped };
        Self { tiles, waves }
    }
}

/// The winner for one shape.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The problem.
    pub shape: Shape,
    /// The fastest way found.
    pub choice: StoredChoice,
    /// Its time.
    pub us: f64,
    /// The time of the heuristics' choice, in the same rounds.
    pub heuristic_us: f64,
}

/// What was measured on one kind of GPU. A `Trial` is whatever the search notes of its progress.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableFile<Trial> {
    version: u64,
    gpu: DeviceInfo,
    /// The finished shapes.
    pub entries: Vec<Entry>,
    /// Where an interrupted search goes on from.
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<Trial>,
}

impl<Trial: DeserializeOwned> TableFile<Trial> {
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
        if [&table.gpu, device].iter().all(|gpu| matches!(gpu.chip, Chip::Nvidia(86 | 89))) {
            table.gpu.chip = device.chip.clone();
        }
        // An unknown chip's size may be a guess, which differs between releases.
        if device.chip == Chip::Other {
            table.gpu.multiprocessors = device.multiprocessors;
        }
        table.gpu.matrices = device.matrices;
        if table.gpu != *device {
            return Err(Error::invalid(
                "tuning table",
                format_args!("one for {}", table.gpu),
                format_args!("one for {device}"),
            ));
        }
        Ok(table)
    }
}
