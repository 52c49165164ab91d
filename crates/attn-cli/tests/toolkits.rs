//! The command beside drivers, compilers and chips of several ages. The drivers are the emulator's.
#![cfg(unix)]

use std::path::{Path, PathBuf};
use std::process::Command;

const FP8: &str = "rel_decode_fp8_scales_window";
const PAGED: &str = "paged_prefill_ragged";

fn folder(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set")).into()
}

/// The exit code and all that `attn run` prints, where the library path has the emulator under `names`, then `more`.
fn run(
    vector: &str,
    options: &[&str],
    names: &[&str],
    more: &[PathBuf],
    variables: &[(&str, &str)],
) -> (i32, String) {
    let libraries = tempfile::tempdir().unwrap();
    for name in names {
        let emulator = folder("ROCM_PATH").join("lib/libamdhip64.so");
        std::os::unix::fs::symlink(emulator, libraries.path().join(name)).unwrap();
    }
    // An empty file hides any copy that this machine has.
    for stem in ["libcuda", "libnvrtc", "libamdhip64", "libhiprtc"] {
        for name in ["", ".1", ".6", ".7", ".12", ".13"].map(|version| format!("{stem}.so{version}")) {
            if !names.contains(&&*name) && !more.iter().any(|folder| folder.join(&name).exists()) {
                std::fs::write(libraries.path().join(name), []).unwrap();
            }
        }
    }
    let output = Command::new(env!("CARGO_BIN_EXE_attn"))
        .arg("run")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/vectors/{vector}.safetensors")))
        .args(options)
        .env_clear()
        .env("PATH", folder("PATH"))
        .env("LD_LIBRARY_PATH", std::env::join_paths([&[libraries.path().into()], more].concat()).unwrap())
        .env("ATTN_CACHE_DIR", "")
        .envs(["CUDA_PATH", "ROCM_PATH"].map(|variable| (variable, libraries.path().join("toolkit"))))
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// NVRTC 12.0 and 13.0.
fn toolkits() -> [PathBuf; 2] {
    ["ATTN_TEST_OLDEST_CUDA", "CUDA_PATH"].map(folder)
}

/// The stand-in runs nothing, so a mismatch shows that every kernel was compiled, loaded and launched.
#[track_caller]
fn assert_launched((code, report): (i32, String)) {
    assert!(code == 1 && report.contains("attn stand-in") && report.contains("MISMATCH"), "{report}");
}

#[test]
#[ignore = "needs NVRTC and the emulator: cargo xtask test"]
fn toolkit_of_the_oldest_release_serves_every_chip() {
    let [oldest, _] = toolkits();
    for (gpu, vector) in [("89 12000", FP8), ("90 12000", FP8), ("90 12000", PAGED), ("121 13000", FP8)] {
        // It is not on the library path, where it looks for its own parts.
        let variables = [("ATTN_EMULATOR_CUDA", gpu), ("CUDA_PATH", oldest.to_str().unwrap())];
        assert_launched(run(vector, &[], &["libcuda.so.1"], &[], &variables));
    }
}

#[test]
#[ignore = "needs NVRTC and the emulator: cargo xtask test"]
fn toolkit_that_suits_the_driver_is_chosen() {
    let [oldest, newest] = toolkits();
    let variables = [("ATTN_EMULATOR_CUDA", "80 12040"), ("CUDA_PATH", newest.to_str().unwrap())];
    assert_launched(run(FP8, &[], &["libcuda.so.1"], &[oldest.join("lib")], &variables));
}

#[test]
#[ignore = "needs NVRTC and the emulator: cargo xtask test"]
fn toolkit_that_cannot_work_names_the_version_needed() {
    let [oldest, newest] = toolkits().map(|toolkit| [toolkit.join("lib")]);
    let (stream, client) = (&["--device", "cuda"][..], &["--device", "cuda", "--client"][..]);
    for (gpu, toolkit, ways, complaint) in [
        (
            "90 11080",
            &oldest,
            &[stream, client][..],
            "the driver for CUDA 11.8 is too old: 12.0 or later is needed",
        ),
        ("90 12040", &newest, &[stream, client], "NVRTC 12.4 is needed, or a driver for CUDA 13.0"),
        ("70 13000", &newest, &[stream, client], "NVRTC 13.0 does not know sm_70: NVRTC 12 is needed"),
        ("120 13000", &oldest, &[client], "NVRTC 12.0 does not know sm_120: NVRTC 12.8 or later is needed"),
    ] {
        for options in ways {
            let (code, report) =
                run(FP8, options, &["libcuda.so.1"], toolkit, &[("ATTN_EMULATOR_CUDA", gpu)]);
            assert!(code == 2 && report.lines().count() == 1 && report.contains(complaint), "{report}");
        }
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_without_a_compiler_is_passed_over_with_the_reason() {
    for (driver, warning) in
        [("libcuda.so.1", "NVIDIA GPU: no NVRTC"), ("libamdhip64.so.7", "AMD GPU: no HIPRTC")]
    {
        let (code, report) = run(FP8, &[], &[driver], &[], &[]);
        assert!(code == 0 && report.contains("device: the CPU") && report.contains(warning), "{report}");
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_is_found_by_its_versioned_names() {
    for names in [["libamdhip64.so.6", "libhiprtc.so.6"], ["libamdhip64.so.7", "libhiprtc.so.7"]] {
        let (code, report) = run("mla_cache_write_plain_bf16", &[], &names, &[], &[]);
        assert!(code == 0 && report.contains("target gfx950"), "{report}");
    }
}
