//! What a search has measured. It is saved whole after every change, and never loses an entry.

use super::locked::Locked;
use crate::destination::Destination;
use anyhow::Result;
use attn_launch::DeviceInfo;
use attn_launch::strategy::Choice;
use attn_launch::strategy::tuning::{Entry, Shape, StoredChoice, TableFile};
use serde::{Deserialize, Serialize};

/// One candidate of a shape that is not finished.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Trial {
    shape: Shape,
    choice: StoredChoice,
    /// Its time, unless it was wrong.
    us: Option<f64>,
}

pub struct Progress {
    device: DeviceInfo,
    table: TableFile<Trial>,
    file: Locked,
}

impl Progress {
    /// Goes on with the table in a file, or starts one.
    pub fn open(destination: Destination, device: &DeviceInfo) -> Result<Self> {
        let (file, bytes) = Locked::open(destination)?;
        let mut table: TableFile<Trial> =
            if bytes.is_empty() { TableFile::new(device.clone()) } else { TableFile::parse(&bytes, device)? };
        // A trial may be launched again, in the final.
        table.trials.retain(|trial| trial.shape.accepts(device, trial.choice.into()));
        let mut progress = Self { device: device.clone(), table, file };
        progress.save().map(|()| progress)
    }

    fn save(&mut self) -> Result<()> {
        self.file.save(&[serde_json::to_vec_pretty(&self.table)?, b"\n".into()].concat())
    }

    fn is_usable(&self, entry: &Entry) -> bool {
        entry.shape.accepts(&self.device, entry.choice.into())
    }

    /// The entries that these kernels do not accept. Another release's may.
    pub fn unusable(&self) -> impl Iterator<Item = &Entry> {
        self.table.entries.iter().filter(|entry| !self.is_usable(entry))
    }

    /// The entry of a shape that needs no more search.
    pub fn entry(&self, shape: Shape) -> Option<Entry> {
        self.table.entries.iter().find(|entry| entry.shape == shape && self.is_usable(entry)).copied()
    }

    pub fn has_tried(&self, shape: Shape, choice: Choice) -> bool {
        self.table.trials.iter().any(|trial| (trial.shape, trial.choice) == (shape, choice.into()))
    }

    /// The choices that were right for a shape, from the fastest.
    pub fn ranking(&self, shape: Shape) -> Vec<Choice> {
        let trials = self.table.trials.iter().filter(|trial| trial.shape == shape);
        let mut timed: Vec<_> = trials.filter_map(|trial| Some((trial.us?, trial.choice))).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, choice)| choice.into()).collect()
    }

    pub fn add_trial(&mut self, shape: Shape, choice: Choice, us: Option<f64>) -> Result<()> {
        self.table.trials.push(Trial { shape, choice: choice.into(), us });
        self.save()
    }

    /// Puts a shape's winner in the place of its trials, and of any unusable entry that it had.
    pub fn finish(&mut self, winner: Entry) -> Result<()> {
        self.table.trials.retain(|trial| trial.shape != winner.shape);
        match self.table.entries.iter_mut().find(|entry| entry.shape == winner.shape) {
            Some(unusable) => *unusable = winner,
            None => self.table.entries.push(winner),
        }
        self.save()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};
    use std::fs;

    #[test]
    fn no_save_loses_an_entry() {
        let mut table: Value =
            serde_json::from_str(include_str!("../../../../tests/tables/version_1.json")).unwrap();
        let usable = table["entries"][0].clone();
        let mut unusable = usable.clone();
        (unusable["shape"]["requests"], unusable["choice"]["tiles"]["keys"]) = (json!(16), json!(7));
        table["entries"] = json!([unusable, usable]);
        table["trials"] = json!([{ "shape": unusable["shape"], "choice": usable["choice"], "us": 3.0 }]);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("table.json");
        fs::write(&path, table.to_string()).unwrap();
        let saved = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();

        let device = serde_json::from_value(table["gpu"].clone()).unwrap();
        let mut progress =
            Progress::open(Destination::new("--table", &path, None).unwrap(), &device).unwrap();
        assert_eq!(saved(), table);
        let [Entry { shape, .. }, finished] = progress.table.entries[..] else { panic!("{table}") };
        assert_eq!(Vec::from_iter(progress.unusable().map(|entry| entry.shape)), [shape]);
        assert!(progress.entry(shape).is_none() && progress.entry(finished.shape).is_some());

        let tried = Choice::from(finished.choice);
        let faster = Choice { waves: None, ..tried };
        progress.add_trial(shape, faster, Some(2.0)).unwrap();
        assert_eq!(progress.ranking(shape), [faster, tried]);
        assert_eq!(saved()["entries"], table["entries"]);

        progress.finish(Entry { shape, ..finished }).unwrap();
        table["entries"][0]["choice"] = usable["choice"].clone();
        table.as_object_mut().unwrap().remove("trials");
        assert_eq!(saved(), table);
    }
}
