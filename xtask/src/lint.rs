//! `cargo xtask lint`.

use crate::qemu::ARM;
use crate::{imports, packages, target_dir, tools};
use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// CubeCL silently drops all but the last of several casts in a row.
fn refuse_chained_casts(sh: &Shell) -> Result<()> {
    let chain = " as ([fiu][0-9]+|[iu]size) as ";
    let found = cmd!(sh, "grep -rnE {chain} crates/attn-kernels/src").ignore_status().read()?;
    ensure!(found.is_empty(), "a kernel would lose one of these casts:\n{found}");
    Ok(())
}

/// CubeCL's HIP runtime does not compile for Arm, so the command and the tests must do without it there.
fn refuse_hip_on_arm(sh: &Shell) -> Result<()> {
    let crates = cmd!(sh, "cargo tree --locked --target {ARM} -p attn-cli -p attn-tests").read()?;
    ensure!(!crates.contains("cubecl-hip v"), "a build for {ARM} would need cubecl-hip");
    Ok(())
}

/// On a CPU, candle's users must not pay for compiling the GPU's kernels.
fn refuse_cubecl_for_candle(sh: &Shell) -> Result<()> {
    let crates = cmd!(sh, "cargo tree --locked -p attn-candle").read()?;
    ensure!(!crates.contains("cubecl"), "attn-candle needs CubeCL without its feature `cuda`");
    Ok(())
}

pub fn lint(sh: &Shell) -> Result<()> {
    packages::require(sh, &[tools::LINTERS])?;
    imports::check(sh)?;
    refuse_chained_casts(sh)?;
    refuse_hip_on_arm(sh)?;
    refuse_cubecl_for_candle(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    let dependent = sh.read_dir("tests/dependent/src")?;
    let patches = ["cubecl-llvm", "candle-flash-attn"].map(|name| format!("patches/{name}/src/lib.rs"));
    cmd!(sh, "rustfmt --check --edition 2024 {dependent...} {patches...}").run()?;
    // By itself, since candle links the CUDA libraries that `cubecl-cuda` opens.
    let toolkit = tools::candle_toolkit(sh)?;
    cmd!(sh, "env {toolkit...} cargo clippy -p attn-candle --features cuda --lib --test candle --locked -- -D warnings").run()?;
    let features = "--features=attn-burn/cuda,attn-burn/rocm,attn-burn/wgpu";
    cmd!(sh, "cargo clippy --workspace --all-targets --locked {features} -- -D warnings").run()?;
    cmd!(sh, "cargo doc --workspace --no-deps --locked {features}")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    let linters = packages::tool_folder("lint");
    let cache = target_dir().join("mypy");
    cmd!(sh, "{linters}/bin/ruff check --no-cache bench python").run()?;
    cmd!(sh, "{linters}/bin/ruff format --no-cache --check bench python").run()?;
    let mypy = cmd!(sh, "python3 -m mypy --cache-dir {cache} bench python/attn");
    Ok(mypy.env("PYTHONPATH", &linters).run()?)
}
