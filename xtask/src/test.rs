//! `cargo xtask test` and `cargo xtask lint`.

use crate::{target_dir, tools};
use anyhow::Result;
use std::env;
use xshell::{Shell, cmd};

/// Generating a kernel is many times slower in a debug build. One selection keeps one build of CubeCL.
pub const BUILD: [&str; 3] = ["--release", "--workspace", "--locked"];

pub fn test(sh: &Shell, full: bool, filters: &[String]) -> Result<()> {
    let build = BUILD;
    cmd!(sh, "cargo build {build...} --all-targets").run()?;
    let (cuda, rocm) = (tools::cuda_toolkit(sh)?, tools::emulated_rocm(sh)?);
    cmd!(sh, "cargo test {build...} -- {filters...}").run()?;

    // Only the tests may see these: the GPU crates' build scripts would start over.
    let mut runner = vec![
        "env".to_owned(),
        format!("CUDA_PATH={}", cuda.display()),
        format!("LD_LIBRARY_PATH={}/lib", cuda.display()),
        format!("ROCM_PATH={}", rocm.display()),
        format!("PATH={}/bin:{}", rocm.display(), env::var("PATH")?),
    ];
    runner.extend(full.then(|| "ATTN_TEST_FULL=1".into()));
    let run_ignored = |runner: &[String], skipped: &[&str]| {
        let config = format!("target.'cfg(all())'.runner={runner:?}");
        let skips = skipped.iter().flat_map(|name| ["--skip", name]);
        cmd!(sh, "cargo test {build...} --tests --config {config} -- --ignored {skips...} {filters...}")
            .quiet()
            .run()
    };
    run_ignored(&runner, &["cuda_"])?;
    if full {
        runner.push("ATTN_EMULATOR_REVERSE=1".into());
        run_ignored(&runner, &["cuda_", "toolkit_"])?;
        install(sh)?;
    }
    eprintln!("The tests named cuda_* need a GPU and did not run: see `cargo xtask pack`.");
    Ok(())
}

/// Installs the command as a user would, and runs a case with it.
fn install(sh: &Shell) -> Result<()> {
    let (prefix, target) = (sh.create_temp_dir()?, target_dir());
    let prefix = prefix.path();
    cmd!(sh, "cargo install --locked --path crates/attn-cli --root {prefix} --target-dir {target}").run()?;
    Ok(cmd!(sh, "{prefix}/bin/attn run tests/vectors/paged_prefill_ragged.safetensors").run()?)
}

pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets --locked -- -D warnings").run()?;
    cmd!(sh, "cargo doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "-D warnings").run()?;

    let linters = tools::python_linters(sh)?;
    let cache = target_dir().join("mypy");
    cmd!(sh, "{linters}/bin/ruff check --no-cache bench").run()?;
    cmd!(sh, "{linters}/bin/ruff format --no-cache --check bench").run()?;
    let mypy = cmd!(sh, "python3 -m mypy --config-file bench/pyproject.toml --cache-dir {cache} bench");
    Ok(mypy.env("PYTHONPATH", &linters).run()?)
}
