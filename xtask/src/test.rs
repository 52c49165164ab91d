//! `cargo xtask test`.

use crate::tools::{self, CARGO_GFX950};
use crate::{BUILD, root, target_dir};
use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// Runs, with `cargo` and under `runner`, the ignored tests that `filters` select and `skipped` does not.
pub fn run_ignored(
    sh: &Shell,
    cargo: &str,
    runner: &str,
    skipped: &[&str],
    filters: &[String],
) -> Result<()> {
    let (build, skips) = (BUILD, skipped.iter().flat_map(|name| ["--skip", name]));
    let tests =
        cmd!(sh, "{cargo} test {build...} --tests --config {runner} -- --ignored {skips...} {filters...}");
    Ok(tests.quiet().run()?)
}

pub fn test(sh: &Shell, full: bool, filters: &[String]) -> Result<()> {
    let build = BUILD;
    cmd!(sh, "cargo build {build...} --all-targets").run()?;
    let mut environment = [tools::cuda_toolkit(sh)?, tools::emulated_rocm(sh)?].concat();
    environment.extend(full.then(|| "ATTN_TEST_FULL=1".into()));

    cmd!(sh, "cargo test {build...} -- {filters...}").envs(full.then_some(("ATTN_TEST_FULL", "1"))).run()?;
    run_ignored(sh, "cargo", &tools::runner(&environment), &[], &["unpatched_".into()])?;
    run_ignored(
        sh,
        CARGO_GFX950,
        &tools::runner(&environment),
        &["cuda_", "cpu_", "unpatched_", "hip_"],
        filters,
    )?;
    emulate(sh, &tools::runner(&environment), filters)?;
    if filters.is_empty() {
        cmd!(sh, "{CARGO_GFX950} build {build...} --examples").quiet().run()?;
        cmd!(sh, "env")
            .args(&environment)
            .arg(target_dir().join("release/examples/documents"))
            .quiet()
            .run()?;
    }
    if full {
        environment.push("ATTN_EMULATOR_REVERSE=1".into());
        emulate(sh, &tools::runner(&environment), filters)?;
        install(sh)?;
        depend(sh, &tools::runner(&environment))?;
    }
    eprintln!(
        "The tests named cuda_* and cpu_avx512* need such hardware and did not run: see `cargo xtask pack`."
    );
    Ok(())
}

/// A CubeCL runtime has one thread, so the two emulated targets get a process each.
fn emulate(sh: &Shell, runner: &str, filters: &[String]) -> Result<()> {
    std::thread::scope(|scope| {
        let runs = ["hip_portable", "hip_gfx950"].map(|other| {
            let (sh, skipped) = (sh.clone(), ["cuda_", "cpu_", "unpatched_", "toolkit_", "emulator_", other]);
            scope.spawn(move || run_ignored(&sh, CARGO_GFX950, runner, &skipped, filters))
        });
        runs.into_iter().try_for_each(|run| run.join().expect("running a command does not panic"))
    })
}

/// Installs the command as a user would, and runs a case with it.
fn install(sh: &Shell) -> Result<()> {
    let (prefix, target) = (sh.create_temp_dir()?, target_dir());
    let prefix = prefix.path();
    cmd!(sh, "cargo install --locked --path crates/attn-cli --root {prefix} --target-dir {target}").run()?;
    Ok(cmd!(sh, "{prefix}/bin/attn run tests/vectors/paged_prefill_ragged.safetensors").run()?)
}

/// Builds a project outside the checkout for gfx950, and runs it on the emulator.
fn depend(sh: &Shell, runner: &str) -> Result<()> {
    let (project, root) = (sh.create_temp_dir()?, root());
    let manifest =
        sh.read_file("tests/dependent/Cargo.toml")?.replace("\"ATTN/", &format!("\"{}", root.display()));
    cmd!(sh, "cp -r tests/dependent/src Cargo.lock").arg(project.path()).run()?;
    let _inside = sh.push_dir(project.path());
    let _kept_between_runs = sh.push_env("CARGO_TARGET_DIR", target_dir().join("dependent"));
    sh.write_file("Cargo.toml", &manifest)?;

    cmd!(sh, "cargo fetch").run()?;
    let (lock, cargo) = (sh.read_file("Cargo.lock")?, root.join(CARGO_GFX950));
    cmd!(sh, "{cargo} run --config {runner}").run()?;
    let unchanged = sh.read_file("Cargo.lock")? == lock && sh.read_file("Cargo.toml")? == manifest;
    ensure!(unchanged, "{CARGO_GFX950} changed the project's manifest or lock file");
    Ok(())
}
