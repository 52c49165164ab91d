//! The ways to install, each tried as a user would, from a folder outside the checkout.

use crate::tools::CARGO_GFX950;
use crate::{root, target_dir};
use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// `attn-launch` and the crates that it can depend on.
const LIBRARY: [&str; 4] = ["attn-spec", "attn-kernels", "attn-cpu", "attn-launch"];

/// `runner` gives programs the emulator. A git URL sees only what is committed.
pub fn all(sh: &Shell, runner: &str) -> Result<()> {
    let url = format!("file://{}", root().display());
    depend(sh, "git.toml", &url, &root().join(CARGO_GFX950).to_string_lossy(), runner)?;
    depend(sh, "package.toml", &unpacked_packages(sh)?, "cargo", runner)?;
    command(sh, &url)
}

/// A folder with the output of `cargo package`.
fn unpacked_packages(sh: &Shell) -> Result<String> {
    let packages = LIBRARY.iter().flat_map(|name| ["-p", name]);
    cmd!(sh, "cargo package --quiet --no-verify --allow-dirty --exclude-lockfile {packages...}").run()?;
    let unpacked = target_dir().join("package/unpacked");
    sh.remove_path(&unpacked)?;
    for name in LIBRARY {
        let archive = target_dir().join(format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        let folder = sh.create_dir(unpacked.join(name))?;
        // Packages carry a fixed date, from which cargo could not tell that they have changed.
        cmd!(sh, "tar -xf {archive} -C {folder} --strip-components 1 --touch").run()?;
    }
    Ok(unpacked.display().to_string())
}

/// Runs `tests/dependent` with one of its manifests, in which `source` takes the place of SOURCE.
fn depend(sh: &Shell, manifest: &str, source: &str, cargo: &str, runner: &str) -> Result<()> {
    let project = sh.create_temp_dir()?;
    let manifest = sh.read_file(format!("tests/dependent/{manifest}"))?.replace("SOURCE", source);
    cmd!(sh, "cp -r tests/dependent/src Cargo.lock").arg(project.path()).run()?;
    let _inside = sh.push_dir(project.path());
    let _kept_between_runs = sh.push_env("CARGO_TARGET_DIR", target_dir().join("dependent"));
    sh.write_file("Cargo.toml", &manifest)?;

    cmd!(sh, "cargo fetch").run()?;
    let lock = sh.read_file("Cargo.lock")?;
    cmd!(sh, "{cargo} run --config {runner}").quiet().run()?;
    let unchanged = sh.read_file("Cargo.lock")? == lock && sh.read_file("Cargo.toml")? == manifest;
    ensure!(unchanged, "{cargo} changed the project's manifest or lock file");
    Ok(())
}

fn command(sh: &Shell, url: &str) -> Result<()> {
    let (prefix, target) = (sh.create_temp_dir()?, target_dir());
    let case = root().join("tests/vectors/paged_prefill_ragged.safetensors");
    let _outside = sh.push_dir(prefix.path());
    cmd!(sh, "cargo install --locked --git {url} attn-cli --root . --target-dir {target}").run()?;
    Ok(cmd!(sh, "bin/attn run {case}").run()?)
}
