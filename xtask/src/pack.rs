//! `cargo xtask pack`.

use crate::{RELEASE, target_dir};
use anyhow::{Context, Result};
use serde_json::Value;
use std::path::Path;
use xshell::{Shell, cmd};

const BURN: &[&str] = &["-p", "attn-burn", "--features", "wgpu,cuda", "--examples", "--test", "adapter"];

/// Builds `selection`, and copies each of `programs`, a name and whether it is a test, into `folder`.
fn add_programs(sh: &Shell, selection: &[&str], programs: &[(&str, bool)], folder: &Path) -> Result<()> {
    let build = RELEASE;
    let messages =
        cmd!(sh, "cargo build {build...} {selection...} --message-format json-render-diagnostics").read()?;
    let artifacts: Vec<Value> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    for &(name, is_test) in programs {
        let built = artifacts
            .iter()
            .find(|built| built["target"]["name"] == name && built["profile"]["test"] == is_test);
        let executable = built
            .and_then(|built| built["executable"].as_str())
            .with_context(|| format!("{name} was not built"))?;
        sh.copy_file(executable, folder.join(name))?;
    }
    Ok(())
}

pub fn pack(sh: &Shell, burn: bool) -> Result<()> {
    let staging = sh.create_temp_dir()?;
    let folder = sh.create_dir(staging.path().join("attn-gpu"))?;
    add_programs(
        sh,
        &["--all-targets"],
        &[("attn", false), ("suite", true), ("stream_bench", false)],
        &folder,
    )?;
    if burn {
        add_programs(sh, BURN, &[("adapter", true), ("compare", false), ("serve", false)], &folder)?;
        cmd!(sh, "cp -r --parents crates/attn-burn/tests/snapshots {folder}").run()?;
    }
    cmd!(sh, "cp -r tests/vectors tests/gpu-tests.sh bench {folder}").run()?;

    let (archive, staging) =
        (sh.create_dir(target_dir().join("pack"))?.join("attn-gpu.tar.xz"), staging.path());
    // The binaries are mostly the same code, which a large dictionary stores once.
    let options = "--lzma2=preset=1,dict=64MiB";
    cmd!(sh, "tar -C {staging} -cJf {archive} attn-gpu").env("XZ_OPT", options).run()?;
    println!("{}: unpack it on the GPU host and run attn-gpu/gpu-tests.sh", archive.display());
    Ok(())
}
