//! The ways to install, each tried as a user would, from a folder outside the checkout, and beside toolkits that
//! the bindings of CubeCL do not know.

use crate::tools::{self, CARGO_GFX950};
use crate::{root, target_dir};
use anyhow::{Context, Result, ensure};
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// `attn-launch` and the crates that it can depend on.
const LIBRARY: [&str; 3] = ["attn-spec", "attn-kernels", "attn-launch"];

/// Releases of CUDA that cudarc finds too old for CubeCL, and too new.
const NVCC: [&str; 2] = ["11.8", "13.9"];
/// That of ROCm 7.2.0.
const HIPCONFIG: &str = "7.2.26015-fc0010cf6a";
/// What `.cargo/config.toml` sets, and so what `cargo xtask` hands down.
const PINS: [&str; 2] = ["CUDARC_CUDA_VERSION", "CUBECL_HIP_SYS_HIP_VERSION_OVERRIDE"];

/// `runner` gives programs the emulator. A git URL sees only what is committed.
pub fn all(sh: &Shell, runner: &str) -> Result<()> {
    let url = format!("file://{}", root().display());
    let [old, new] = [User::beside(sh, NVCC[0])?, User::beside(sh, NVCC[1])?];
    let config = documented(sh, "embedding", "[env]\n")?;
    let cargo_gfx950 = root().join(CARGO_GFX950);
    new.depend("git.toml", &url, &config, &[&cargo_gfx950.to_string_lossy(), "run", "--config", runner])?;
    let packages = unpacked_packages(sh)?;
    new.depend("package.toml", &packages, "", &["cargo", "run", "--config", runner])?;
    old.depend("package.toml", &packages, "", &["cargo", "build", "--features", "cudarc"])?;
    candle(sh, &new, &url, &config)?;
    old.install_command(&url)?;
    new.build_in_checkout()
}

/// A table of `.cargo/config.toml` that a page of the docs asks for.
fn documented(sh: &Shell, page: &str, heading: &str) -> Result<String> {
    let docs = sh.read_file(format!("docs/{page}.md"))?;
    let table = docs.find(heading).and_then(|start| docs[start..].split("```").next());
    Ok(table.with_context(|| format!("docs/{page}.md has no {heading}"))?.into())
}

/// The candle adapter's tests on an emulated H100, and `candle-transformers` with our `candle-flash-attn`, in one build with
/// a CubeCL client.
fn candle(sh: &Shell, User(_, environment): &User, url: &str, config: &str) -> Result<()> {
    let config = config.to_owned() + &documented(sh, "candle", "[build]\n")?;
    let tests = ["cargo", "test", "--", "--include-ignored", "--skip", "needs_candle_kernels"];
    User(sh, [environment.clone(), tools::candle_toolkit(sh)?].concat()).depend(
        "candle.toml",
        url,
        &config,
        &tests,
    )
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

/// A shell, and the arguments of `env` that give a program the stand-in toolkits and none of our settings.
struct User<'a>(&'a Shell, Vec<String>);

impl<'a> User<'a> {
    fn beside(sh: &'a Shell, nvcc: &str) -> Result<Self> {
        let folder = target_dir().join(format!("tools/nvcc-{nvcc}"));
        tools::stand_in(sh, &folder.join("nvcc"), &format!("nvcc\n\n\ntools, release {nvcc}, V{nvcc}.0"))?;
        tools::stand_in(sh, &folder.join("hipconfig"), HIPCONFIG)?;
        let path = format!("PATH={}:{}", folder.display(), std::env::var("PATH")?);
        Ok(Self(sh, PINS.iter().map(|pin| format!("--unset={pin}")).chain([path]).collect()))
    }

    /// Runs `command` on `tests/dependent` with one of its manifests, in which `source` takes the place of SOURCE.
    fn depend(&self, manifest: &str, source: &str, config: &str, command: &[&str]) -> Result<()> {
        let Self(sh, environment) = self;
        let project = sh.create_temp_dir()?;
        let manifest = sh.read_file(format!("tests/dependent/{manifest}"))?.replace("SOURCE", source);
        cmd!(sh, "cp -r tests/dependent/src crates/attn-candle/tests Cargo.lock")
            .arg(project.path())
            .run()?;
        let _inside = sh.push_dir(project.path());
        let _kept_between_runs = sh.push_env("CARGO_TARGET_DIR", target_dir().join("dependent"));
        sh.write_file("Cargo.toml", &manifest)?;
        sh.write_file(".cargo/config.toml", config)?;

        cmd!(sh, "cargo fetch").run()?;
        let lock = sh.read_file("Cargo.lock")?;
        cmd!(sh, "env {environment...} {command...}").quiet().run()?;
        let unchanged = sh.read_file("Cargo.lock")? == lock && sh.read_file("Cargo.toml")? == manifest;
        ensure!(unchanged, "{} changed the project's manifest or lock file", command[0]);
        Ok(())
    }

    fn install_command(&self, url: &str) -> Result<()> {
        let Self(sh, environment) = self;
        let (prefix, target) = (sh.create_temp_dir()?, target_dir().join("dependent"));
        let case = root().join("tests/vectors/paged_prefill_ragged.safetensors");
        // `cargo install` would take the crates that it built of an earlier commit for this one's.
        let built = sh.read_dir(target.join("debug/.fingerprint"))?;
        let is_ours = |path: &&PathBuf| path.to_string_lossy().contains(".fingerprint/attn-");
        built.iter().filter(is_ours).try_for_each(|path| sh.remove_path(path))?;
        let _outside = sh.push_dir(prefix.path());
        cmd!(
            sh,
            "env {environment...} cargo install --debug --locked --git {url} attn-cli --root . --target-dir {target}"
        )
        .run()?;
        Ok(cmd!(sh, "bin/attn run {case}").run()?)
    }

    /// Builds the crates that ask for a toolkit's version afresh, as the README's commands would.
    fn build_in_checkout(&self) -> Result<()> {
        let Self(sh, environment) = self;
        let target = sh.create_temp_dir()?;
        let check = cmd!(sh, "env {environment...} cargo check --locked -p cudarc -p cubecl-hip-sys");
        Ok(check.env("CARGO_TARGET_DIR", target.path()).run()?)
    }
}
