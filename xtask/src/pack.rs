//! `cargo xtask pack`.

use crate::{RELEASE, target_dir};
use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// One build for everything, since each choice of packages compiles CubeCL anew.
const ALWAYS: &[&str] = &[
    "-p",
    "attn-cli",
    "-p",
    "attn-tests",
    "-p",
    "attn-python",
    "--lib",
    "--bins",
    "--examples",
    "--test",
    "suite",
];
const BURN: &[&str] =
    &["-p", "attn-burn", "--features", "attn-burn/wgpu,attn-burn/cuda", "--test", "adapter"];

pub fn pack(sh: &Shell, burn: bool) -> Result<()> {
    let staging = sh.create_temp_dir()?;
    let folder = sh.create_dir(staging.path().join("attn-gpu"))?;
    cmd!(sh, "cp -r tests/vectors tests/gpu-tests.sh bench python pyproject.toml {folder}").run()?;
    cmd!(sh, "cp -r --parents docs/python.md crates/attn-burn/tests/snapshots {folder}").run()?;

    let build = [RELEASE, ALWAYS, if burn { BURN } else { &[] }].concat();
    let messages = cmd!(sh, "cargo build {build...} --message-format json-render-diagnostics")
        .env("PYO3_BUILD_EXTENSION_MODULE", "1")
        .read()?;
    for built in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        match (built["target"]["name"].as_str(), built["executable"].as_str()) {
            (Some(name), Some(program)) => sh.copy_file(program, folder.join(name))?,
            (Some("_native"), None) => {
                let library = built["filenames"][0].as_str().context("the Python module was not built")?;
                sh.copy_file(library, folder.join("python/attn/_native.abi3.so"))?;
            }
            _ => {}
        }
    }

    let (archive, staging) =
        (sh.create_dir(target_dir().join("pack"))?.join("attn-gpu.tar.xz"), staging.path());
    // The binaries are mostly the same code, which a large dictionary stores once.
    let options = "--lzma2=preset=1,dict=64MiB";
    cmd!(sh, "tar -C {staging} -cJf {archive} attn-gpu").env("XZ_OPT", options).run()?;
    println!("{}: unpack it on the GPU host and run attn-gpu/gpu-tests.sh", archive.display());
    Ok(())
}
