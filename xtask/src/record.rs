//! A JSON file of commands and how they went, which is whole on disk whenever one is running.

use anyhow::Result;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write, stdout};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Instant;

/// The most of a command's output that is kept, from its end.
const KEPT_BYTES: usize = 256 << 10;

pub struct Record {
    path: PathBuf,
    fields: Value,
    steps: Vec<Value>,
}

/// Runs a command, and both shows and collects all that it prints.
fn tee(mut command: Command, output: &mut Vec<u8>) -> std::io::Result<ExitStatus> {
    let (reader, writer) = std::io::pipe()?;
    let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The pipe ends only once our own copies of its writer are gone.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        let line = [&line?[..], b"\n"].concat();
        stdout().write_all(&line)?;
        output.extend(line);
    }
    child.wait()
}

impl Record {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), fields: json!({}), steps: Vec::new() }
    }

    fn save(&mut self) -> Result<()> {
        self.fields["steps"] = json!(self.steps);
        Ok(std::fs::write(&self.path, format!("{:#}\n", self.fields))?)
    }

    pub fn get(&self, field: &str) -> &Value {
        &self.fields[field]
    }

    pub fn set(&mut self, field: &str, value: Value) -> Result<()> {
        self.fields[field] = value;
        self.save()
    }

    /// Runs a step, and gives whether it passed. Only a failure to save is an error.
    pub fn step(&mut self, name: &str, command: impl Into<Command>) -> Result<bool> {
        Ok(self.read(name, command)?.is_some())
    }

    /// The same, with what it printed if it passed.
    pub fn read(&mut self, name: &str, command: impl Into<Command>) -> Result<Option<String>> {
        eprintln!("== {name}");
        self.steps.push(json!({ "name": name, "outcome": "unfinished" }));
        self.save()?;
        let (start, mut output) = (Instant::now(), Vec::new());
        let outcome = match tee(command.into(), &mut output) {
            Ok(status) if status.success() => "passed".into(),
            Ok(status) => format!("failed: {status}"),
            Err(error) => format!("failed: {error}"),
        };
        let text = String::from_utf8_lossy(&output[output.len().saturating_sub(KEPT_BYTES)..]);
        let (seconds, lines) = (start.elapsed().as_secs(), Vec::from_iter(text.lines()));
        self.steps.pop();
        self.steps.push(json!({ "name": name, "outcome": outcome, "seconds": seconds, "output": lines }));
        self.save()?;
        Ok((outcome == "passed").then(|| text.into_owned()))
    }

    /// The names of the steps that did not pass.
    pub fn failures(&self) -> Vec<&str> {
        let failed = self.steps.iter().filter(|step| step["outcome"] != "passed");
        failed.filter_map(|step| step["name"].as_str()).collect()
    }
}
