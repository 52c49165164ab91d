//! What `Gpu::hip` says where CubeCL's runtime would panic.

use attn_launch::Gpu;
use std::process::Command;

fn complaint() -> String {
    Gpu::hip(0).expect_err("the GPU was opened").to_string()
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn unpatched_build_names_the_command_for_gfx950() {
    assert!(complaint().contains("`scripts/cargo-gfx950 build --release`"));
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_without_hipconfig_is_refused() {
    if std::env::var_os("PATH").is_some_and(|path| path == "nowhere") {
        return assert!(complaint().starts_with("no working hipconfig"));
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--ignored", "without_hipconfig"]).env("PATH", "nowhere").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}
