//! `cargo xtask gfx950` and `cargo xtask amd-card`.

use crate::test::run_ignored;
use crate::tools::{self, CARGO_GFX950};
use crate::{BUILD, target_dir};
use anyhow::Result;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use xshell::{Shell, cmd};

fn build(sh: &Shell) -> Result<()> {
    let (cargo, build) = (CARGO_GFX950, BUILD);
    Ok(cmd!(sh, "{cargo} build {build...}").quiet().run()?)
}

/// Becomes `attn`, so that the working directory and the exit code are the caller's.
pub fn emulate(sh: &Shell, arguments: &[OsString]) -> Result<()> {
    build(sh)?;
    let environment = tools::emulated_rocm(sh)?;
    Err(Command::new("env")
        .args(environment)
        .arg(target_dir().join("release/attn"))
        .args(arguments)
        .exec()
        .into())
}

pub fn card(sh: &Shell) -> Result<()> {
    build(sh)?;
    let (attn, results) = (target_dir().join("release/attn"), target_dir().join("amd-card.json"));
    cmd!(sh, "{attn} run --device hip --target gfx950 tests/vectors/paged_prefill_ragged.safetensors")
        .run()?;
    run_ignored(sh, CARGO_GFX950, &tools::runner(&["ATTN_TEST_FULL=1".into()]), &[], &["hip_".into()])?;
    Ok(cmd!(sh, "{attn} bench --device hip --sweep --rounds 3 --json {results}").run()?)
}
