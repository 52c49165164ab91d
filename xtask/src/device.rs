//! The tasks that run `attn` on a device: `gfx950` and `autotune`.

use crate::{RELEASE, packages, root, target_dir, tools};
use anyhow::Result;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use xshell::{Shell, cmd};

fn build(sh: &Shell) -> Result<()> {
    let build = RELEASE;
    Ok(cmd!(sh, "cargo build {build...}").quiet().run()?)
}

/// Becomes `attn`, so that the working directory and the exit code are the caller's.
pub fn emulate(sh: &Shell, arguments: &[OsString]) -> Result<()> {
    packages::require(sh, &[tools::CLANG])?;
    build(sh)?;
    let environment = tools::emulated_rocm(sh)?;
    Err(Command::new("env")
        .args(environment)
        .arg(target_dir().join("release/attn"))
        .args(arguments)
        .exec()
        .into())
}

/// `attn tune`, into the folder of embedded tables unless the arguments name another.
pub fn autotune(sh: &Shell, arguments: &[OsString]) -> Result<()> {
    build(sh)?;
    let has_table = arguments.iter().any(|argument| argument.to_string_lossy().starts_with("--table"));
    let table = (!has_table).then(|| ["--table".into(), root().join("crates/attn-launch/tuning")]);
    Err(Command::new(target_dir().join("release/attn"))
        .arg("tune")
        .args(table.into_iter().flatten())
        .args(arguments)
        .exec()
        .into())
}
