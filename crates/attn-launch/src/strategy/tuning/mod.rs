//! Tables of measured choices, which take the place of the heuristics where they have an entry.

mod limits;
mod shape;
mod stored;

pub use shape::Shape;
pub use stored::{Entry, StoredChoice, TableFile};

use super::{Choice, tiles};
use attn_spec::{DeviceInfo, Result};
use serde::de::IgnoredAny;

/// The checked-in tables, which the build script lists.
const EMBEDDED: &[&[u8]] = include!(concat!(env!("OUT_DIR"), "/tuning.rs"));

/// The choice for one shape.
#[derive(Clone, Debug)]
pub(crate) struct Tuned {
    shape: Shape,
    pub choice: Choice,
    /// Whether it beat the heuristics.
    gains: bool,
}

/// The choices for one kind of GPU.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    gpu: DeviceInfo,
    entries: Vec<Tuned>,
}

impl Table {
    /// Reads a table, which must have been made on a GPU like `device`.
    pub fn parse(bytes: &[u8], device: &DeviceInfo) -> Result<Self> {
        let stored = TableFile::<IgnoredAny>::parse(bytes, device)?.entries.into_iter();
        let entries = stored
            .map(|entry| Tuned {
                shape: entry.shape,
                choice: entry.choice.into(),
                gains: entry.us < entry.heuristic_us,
            })
            .collect();
        Ok(Self { gpu: device.clone(), entries })
    }

    /// The checked-in table for `device`, if there is one.
    pub fn embedded(device: &DeviceInfo) -> Option<Self> {
        let mut table = EMBEDDED.iter().find_map(|bytes| Self::parse(bytes, device).ok())?;
        table.remove_stale();
        Some(table)
    }

    /// Removes what the kernels do not accept, and gives a warning for each such entry.
    pub fn remove_stale(&mut self) -> Vec<String> {
        let stale = self.entries.extract_if(.., |entry| !entry.shape.accepts(&self.gpu, entry.choice));
        let warning = |Tuned { shape, choice, .. }| {
            format!("{shape} fall back on the heuristics: the kernels do not accept {choice}")
        };
        stale.map(warning).collect()
    }

    /// The entries for the same model, whatever their sizes.
    pub fn entries_like(&self, shape: Shape) -> impl Iterator<Item = &Tuned> {
        self.entries.iter().filter(move |entry| entry.shape.has_model_of(&shape))
    }

    /// The nearest entry in the same class of rows. Its waves hold for its own size only, and so do tiles that the
    /// heuristics chose, since those weigh each batch.
    pub fn choose(&self, shape: Shape) -> Option<Choice> {
        let class = |shape: &Shape| tiles::row_class(shape.class_rows());
        let in_class = |entry: &&Tuned| class(&entry.shape) == class(&shape);
        let nearest =
            self.entries_like(shape).filter(in_class).min_by_key(|entry| entry.shape.distance(&shape))?;
        let is_own = nearest.shape == shape;
        (is_own || nearest.gains)
            .then_some(Choice { waves: nearest.choice.waves.filter(|_| is_own), ..nearest.choice })
    }
}
