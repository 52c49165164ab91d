//! The tools that tasks need beyond Rust, and the environments in which programs find them.

use crate::packages::{Packages, tool_folder};
use crate::{root, target_dir};
use anyhow::Result;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use xshell::{Shell, cmd};

/// Cargo, for a build whose CubeCL client starts on a gfx950.
pub const CARGO_GFX950: &str = "scripts/cargo-gfx950";

pub const CUDA: Packages = Packages::Pip {
    folder: "cuda",
    flags: &["--no-deps"],
    names: &["nvidia-cuda-nvrtc==13.0.*", "nvidia-cuda-nvcc==13.0.*", "nvidia-cuda-nvdisasm==13.5.*"],
};
pub const OLDEST_NVRTC: Packages =
    Packages::Pip { folder: "cuda12", flags: &["--no-deps"], names: &["nvidia-cuda-nvrtc-cu12==12.0.*"] };
pub const LINTERS: Packages =
    Packages::Pip { folder: "lint", flags: &[], names: &["ruff==0.14.*", "mypy==1.18.*"] };
pub const PYTORCH: Packages = Packages::Pip {
    folder: "pytorch",
    flags: &["--no-compile"],
    names: &["torch==2.10.*", "transformers==5.27.*", "pytest==9.*", "maturin==1.17.*"],
};
pub const CLANG: Packages = Packages::Apt {
    are_present: |sh| are_present(sh, &["clang++-22", "ld.lld-22", "llvm-objdump-22"]),
    names: &["clang-22", "lld-22", "llvm-22"],
};
pub const QEMU: Packages = Packages::Apt {
    are_present: |sh| are_present(sh, &["qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc"]),
    names: &["qemu-user", "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"],
};
pub const VULKAN: Packages = Packages::Apt {
    are_present: |sh| {
        let drivers = sh.read_dir("/usr/share/vulkan/icd.d").unwrap_or_default();
        drivers.iter().any(|driver| driver.to_string_lossy().contains("lvp_icd"))
    },
    names: &["mesa-vulkan-drivers", "libvulkan1"],
};
/// Mesa has had cooperative matrices since 26.0. Its package does not bring the loader, without which wgpu takes OpenGL.
pub const NEW_VULKAN: Packages =
    Packages::Conda { folder: "lavapipe", names: &["mesa-lavapipe=26.2", "libvulkan-loader"] };

/// The environment of a toolkit with NVRTC, ptxas and nvdisasm, and of the oldest NVRTC that we support.
pub fn cuda_toolkit() -> Vec<String> {
    let cuda = tool_folder("cuda").join("nvidia/cu13");
    let oldest = tool_folder("cuda12").join("nvidia/cuda_nvrtc");
    let (cuda, oldest) = (cuda.display(), oldest.display());
    vec![
        format!("CUDA_PATH={cuda}"),
        format!("LD_LIBRARY_PATH={cuda}/lib"),
        format!("ATTN_TEST_OLDEST_CUDA={oldest}"),
    ]
}

/// The cargo setting that gives `environment` to programs alone: the GPU crates' build scripts would start
/// over if they saw it.
pub fn runner(environment: &[String]) -> String {
    format!("target.'cfg(all())'.runner={:?}", [&["env".to_owned()], environment].concat())
}

fn are_present(sh: &Shell, tools: &[&str]) -> bool {
    tools.iter().all(|tool| cmd!(sh, "{tool} --version").quiet().read().is_ok())
}

/// The environment of Mesa's software Vulkan.
pub fn vulkan() -> Vec<String> {
    // Mesa complains on stderr if this is not set.
    vec![format!("XDG_RUNTIME_DIR={}", target_dir().display())]
}

/// What to add to that for [`NEW_VULKAN`], whose matrices need subgroups of eight.
pub fn new_vulkan() -> [String; 3] {
    let folder = tool_folder("lavapipe");
    let (folder, processor) = (folder.display(), std::env::consts::ARCH);
    [
        format!("VK_DRIVER_FILES={folder}/share/vulkan/icd.d/lvp_icd.{processor}.json"),
        format!("LD_LIBRARY_PATH={folder}/lib"),
        "LP_NATIVE_VECTOR_WIDTH=256".into(),
    ]
}

/// Writes a program that prints `answer`, whatever it is asked.
pub fn stand_in(sh: &Shell, program: &Path, answer: &str) -> Result<()> {
    sh.write_file(program, format!("#!/bin/sh\necho \"{answer}\"\n"))?;
    Ok(std::fs::set_permissions(program, PermissionsExt::from_mode(0o755))?)
}

fn link_emulator(sh: &Shell, toolkit: &Path, names: &[&str]) -> Result<()> {
    let libraries = sh.create_dir(toolkit.join("lib"))?;
    for name in names {
        // An earlier link may be there, and dangle if the emulator has not been built.
        std::fs::remove_file(libraries.join(name)).ok();
        std::os::unix::fs::symlink(target_dir().join("release/libattn_emulator.so"), libraries.join(name))?;
    }
    Ok(())
}

/// What to add to the environment of [`emulated_rocm`] for the emulator to be CUDA's driver and NVRTC too.
pub fn emulated_cuda(sh: &Shell) -> Result<Vec<String>> {
    let cuda = target_dir().join("tools/emulated-cuda");
    link_emulator(sh, &cuda, &["libcuda.so", "libnvrtc.so"])?;
    Ok(vec![format!("CUDA_PATH={}", cuda.display()), format!("LD_LIBRARY_PATH={}/lib", cuda.display())])
}

/// The environment in which candle builds for CUDA with none of its own kernels, and runs on the emulator if that is built.
pub fn candle_toolkit(sh: &Shell) -> Result<Vec<String>> {
    let cuda = target_dir().join("tools/candle-cuda");
    let libraries = ["cuda", "cudart", "nvrtc", "cublas", "cublasLt", "curand", "nccl"]
        .map(|name| format!("lib{name}.so"));
    link_emulator(sh, &cuda, &libraries.each_ref().map(String::as_str))?;
    let (cuda, nvcc) = (cuda.display(), root().join("tests/empty-nvcc"));
    Ok(vec![
        format!("CUDA_PATH={cuda}"),
        format!("LD_LIBRARY_PATH={cuda}/lib"),
        format!("NVCC={}", nvcc.display()),
        "CUDA_COMPUTE_CAP=90".into(),
    ])
}

/// The environment of a ROCm installation whose libraries are the emulator, which needs [`CLANG`].
pub fn emulated_rocm(sh: &Shell) -> Result<Vec<String>> {
    cmd!(sh, "cargo build --release --locked -p attn-emulator").quiet().run()?;
    let rocm = target_dir().join("tools/rocm");
    link_emulator(sh, &rocm, &["libamdhip64.so", "libhiprtc.so"])?;
    stand_in(sh, &rocm.join("bin/hipconfig"), "$ROCM_PATH")?;
    rocm_environment()
}

/// The same, once that has been made.
pub fn rocm_environment() -> Result<Vec<String>> {
    let (rocm, path) = (target_dir().join("tools/rocm"), std::env::var("PATH")?);
    let rocm = rocm.display();
    // The emulator has its own cache. A driver's would hide a change to it, or a sabotage.
    Ok(vec![format!("ROCM_PATH={rocm}"), format!("PATH={rocm}/bin:{path}"), "ATTN_CACHE_DIR=".into()])
}
