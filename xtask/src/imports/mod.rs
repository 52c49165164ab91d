//! `cargo xtask imports`: no import circles, the layers of the kernels, and chips named only in their own folder.

mod modules;
mod resolve;
mod rules;
#[cfg(test)]
mod tests;

use crate::root;
use anyhow::{Context, Result, ensure};
use modules::Modules;
use serde_json::Value;
use std::path::Path;
use xshell::{Shell, cmd};

/// Whether a target is a library or a program, whose unit tests may use anything, and its root file.
fn describe(target: &Value) -> Option<(bool, &Path)> {
    let is_product = !["test", "example"].contains(&target["kind"][0].as_str()?);
    Some((is_product, Path::new(target["src_path"].as_str()?).strip_prefix(root()).ok()?))
}

pub fn check(sh: &Shell) -> Result<()> {
    let metadata: Value =
        serde_json::from_str(&cmd!(sh, "cargo metadata --no-deps --format-version 1").quiet().read()?)?;
    let packages = metadata["packages"].as_array().context("cargo lists no packages")?;
    let mut faults = Vec::new();
    for target in packages.iter().filter_map(|package| package["targets"].as_array()).flatten() {
        let (is_product, file) = describe(target).with_context(|| format!("cannot place {target}"))?;
        faults.extend(rules::circles(&Modules::read(sh, file, is_product)?));
    }
    let kernels = Modules::read(sh, Path::new("crates/attn-kernels/src/lib.rs"), true)?;
    faults.extend(rules::layers(&kernels));
    faults.extend(rules::chip_names(&kernels));
    ensure!(faults.is_empty(), "the imports break the rules of docs/testing.md:\n\n{}", faults.join("\n"));
    Ok(())
}
