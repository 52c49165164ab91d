//! The tools that tests need beyond Rust. All but those from apt are kept in `target/tools`.

use crate::target_dir;
use anyhow::{Context, Result};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

/// Cargo, for a build whose CubeCL client starts on a gfx950.
pub const CARGO_GFX950: &str = "scripts/cargo-gfx950";

const CUDA_PACKAGES: [&str; 3] =
    ["nvidia-cuda-nvrtc==13.0.*", "nvidia-cuda-nvcc==13.0.*", "nvidia-cuda-nvdisasm==13.5.*"];
const OLDEST_NVRTC: &str = "nvidia-cuda-nvrtc-cu12==12.0.*";
const LINT_PACKAGES: [&str; 2] = ["ruff==0.14.*", "mypy==1.18.*"];

/// A folder of Python packages, which exists only once all are in it.
fn pip_install(sh: &Shell, name: &str, flags: &[&str], packages: &[&str]) -> Result<PathBuf> {
    let folder = target_dir().join("tools").join(name);
    if !folder.exists() {
        let partial = folder.with_extension("partial");
        sh.remove_path(&partial)?;
        let quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"];
        cmd!(sh, "python3 -m pip install {quiet...} {flags...} --target {partial} {packages...}")
            .run()
            .context("the tests' tools are installed with python3 and pip")?;
        std::fs::rename(partial, &folder)?;
    }
    Ok(folder)
}

/// The environment of a toolkit with NVRTC, ptxas and nvdisasm, and of the oldest NVRTC that we support.
pub fn cuda_toolkit(sh: &Shell) -> Result<Vec<String>> {
    let cuda = pip_install(sh, "cuda", &["--no-deps"], &CUDA_PACKAGES)?.join("nvidia/cu13");
    let oldest = pip_install(sh, "cuda12", &["--no-deps"], &[OLDEST_NVRTC])?.join("nvidia/cuda_nvrtc");
    let (cuda, oldest) = (cuda.display(), oldest.display());
    Ok(vec![
        format!("CUDA_PATH={cuda}"),
        format!("LD_LIBRARY_PATH={cuda}/lib"),
        format!("ATTN_TEST_OLDEST_CUDA={oldest}"),
    ])
}

/// The cargo setting that gives `environment` to programs alone: the GPU crates' build scripts would start
/// over if they saw it.
pub fn runner(environment: &[String]) -> String {
    format!("target.'cfg(all())'.runner={:?}", [&["env".to_owned()], environment].concat())
}

/// A folder that holds ruff and mypy.
pub fn python_linters(sh: &Shell) -> Result<PathBuf> {
    pip_install(sh, "lint", &[], &LINT_PACKAGES)
}

fn apt_install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let sudo = (cmd!(sh, "id -u").quiet().read()? != "0").then_some("sudo");
    cmd!(sh, "env {sudo...} apt-get update -qq").run()?;
    Ok(cmd!(sh, "env {sudo...} apt-get install -qq -y --no-install-recommends {packages...}").run()?)
}

fn are_present(sh: &Shell, tools: &[&str]) -> bool {
    tools.iter().all(|tool| cmd!(sh, "{tool} --version").quiet().read().is_ok())
}

fn require_clang(sh: &Shell) -> Result<()> {
    if are_present(sh, &["clang++-22", "ld.lld-22", "llvm-objdump-22"]) {
        return Ok(());
    }
    apt_install(sh, &["clang-22", "lld-22", "llvm-22"])
        .context("the gfx950 tests need clang, lld and llvm 22 on the PATH, and apt could not install them")
}

pub fn require_qemu(sh: &Shell) -> Result<()> {
    if are_present(sh, &["qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc"]) {
        return Ok(());
    }
    apt_install(sh, &["qemu-user", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])
        .context("this needs qemu-user and a gcc for aarch64, and apt could not install them")
}

/// The environment of Mesa's software Vulkan.
pub fn vulkan(sh: &Shell) -> Result<Vec<String>> {
    let drivers = sh.read_dir("/usr/share/vulkan/icd.d").unwrap_or_default();
    if !drivers.iter().any(|driver| driver.to_string_lossy().contains("lvp_icd")) {
        apt_install(sh, &["mesa-vulkan-drivers", "libvulkan1"])
            .context("the wgpu tests need Mesa's software Vulkan, and apt could not install it")?;
    }
    // Mesa complains on stderr if this is not set.
    Ok(vec![format!("XDG_RUNTIME_DIR={}", target_dir().display())])
}

/// Writes a program that prints `answer`, whatever it is asked.
pub fn stand_in(sh: &Shell, program: &Path, answer: &str) -> Result<()> {
    sh.write_file(program, format!("#!/bin/sh\necho \"{answer}\"\n"))?;
    Ok(std::fs::set_permissions(program, PermissionsExt::from_mode(0o755))?)
}

/// The environment of a ROCm installation whose libraries are the emulator.
pub fn emulated_rocm(sh: &Shell) -> Result<Vec<String>> {
    require_clang(sh)?;
    cmd!(sh, "cargo build --release --locked -p attn-emulator").quiet().run()?;
    let rocm = target_dir().join("tools/rocm");
    let libraries = sh.create_dir(rocm.join("lib"))?;
    for name in ["libamdhip64.so", "libhiprtc.so"] {
        sh.remove_path(libraries.join(name))?;
        std::os::unix::fs::symlink(target_dir().join("release/libattn_emulator.so"), libraries.join(name))?;
    }
    stand_in(sh, &rocm.join("bin/hipconfig"), "$ROCM_PATH")?;
    let (rocm, path) = (rocm.display(), std::env::var("PATH")?);
    // The emulator has its own cache. A driver's would hide a change to it, or a sabotage.
    Ok(vec![format!("ROCM_PATH={rocm}"), format!("PATH={rocm}/bin:{path}"), "ATTN_CACHE_DIR=".into()])
}
