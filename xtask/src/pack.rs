//! `cargo xtask pack`.

use crate::{RELEASE, target_dir};
use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

pub fn pack(sh: &Shell) -> Result<()> {
    let build = RELEASE;
    let messages =
        cmd!(sh, "cargo build {build...} --all-targets --message-format json-render-diagnostics").read()?;
    let artifacts: Vec<Value> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();

    let staging = sh.create_temp_dir()?;
    let folder = sh.create_dir(staging.path().join("attn-gpu"))?;
    for (name, is_test) in [("attn", false), ("suite", true), ("stream_bench", false)] {
        let built = artifacts
            .iter()
            .find(|built| built["target"]["name"] == name && built["profile"]["test"] == is_test);
        let executable = built
            .and_then(|built| built["executable"].as_str())
            .with_context(|| format!("{name} was not built"))?;
        sh.copy_file(executable, folder.join(name))?;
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
