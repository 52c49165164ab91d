//! The emulator is only evidence if a broken kernel fails on it. Each test here breaks one statement.
#![cfg(unix)]

use crate::devices::On;
use crate::generate;
use crate::hosts::emulator;
use crate::support::{check, is_full_run};
use attn_launch::{Config, DType, Target};
use std::process::Command;

/// The kernel that the others break: several waves, several tiles an item and several items a block.
#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_runs_the_intact_kernel() {
    let target = std::env::var("ATTN_EMULATOR_CHIP").map_or(Target::Gfx950, |chip| chip.parse().unwrap());
    let on = if target == Target::Hopper { On::Cuda(target) } else { On::Hip(target) };
    let gpu = on.open_with(|device| device.multiprocessors = 1);
    let config = Config::new(DType::BF16, 64, 8, 128).with_page_size(16);
    check("the kernel", &generate::plain(config, 8, 570), &gpu);
}

/// Runs that test in a process of its own, with the `nth` occurrence of `old` replaced.
#[track_caller]
fn assert_caught(nth: usize, old: &str, new: &str, symptoms: &[&str]) {
    assert_caught_on(Target::Gfx950, nth, old, new, symptoms);
}

#[track_caller]
fn assert_caught_on(chip: Target, nth: usize, old: &str, new: &str, symptoms: &[&str]) {
    let cuda = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libnvrtc.so"] {
        std::os::unix::fs::symlink(emulator(), cuda.path().join(name)).unwrap();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .env("LD_LIBRARY_PATH", cuda.path())
        .args(["--ignored", "--exact", "emulator::emulator_runs_the_intact_kernel"])
        .env("ATTN_EMULATOR_SABOTAGE", format!("{nth}|{old}|{new}"))
        .env("ATTN_EMULATOR_CHIP", chip.to_string())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        !output.status.success() && symptoms.iter().any(|symptom| text.contains(symptom)),
        "{old} number {nth}: {text}"
    );
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_catches_a_removed_barrier() {
    // Between items, before the scores, and before the values.
    for nth in 0..3 {
        assert_caught(nth, "__syncthreads();", "", &[" differ", "emulator: "]);
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_catches_a_removed_or_miscounted_wait() {
    for nth in 0..2 {
        assert_caught(nth, r#"asm volatile("s_waitcnt vmcnt(8)" ::: "memory");"#, "", &[" differ"]);
        assert_caught(nth, "vmcnt(8)", "vmcnt(9)", &[" differ"]);
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_catches_accesses_out_of_range() {
    // The first scalar is a stride of the queries.
    assert_caught(0, "scalars_u32[0]", "scalars_u32[0] * 100", &["outside a buffer"]);
    assert_caught(0, "(unsigned)(size_t)(", "160 * 1024 + (unsigned)(size_t)(", &["outside shared memory"]);
    assert_caught(0, ")[v", ")[1 << 20 | v", &["outside shared memory"]);
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_of_a_gfx942_refuses_what_the_chip_lacks() {
    let load = r#"asm volatile("global_load_lds_dwordx4" :: "{m0}"(0), "v"(0) : "memory");"#;
    assert_caught_on(Target::Gfx942, 0, "__syncthreads();", load, &["no member named 'load_to_lds'"]);
    let lacking = ["mfma_f32_16x16x32_bf16", "ds_read_tr16_b64_v4i16", "cvt_scalef32_pk_f16_fp8"];
    for name in lacking.into_iter().take(if is_full_run() { 3 } else { 1 }) {
        assert_caught_on(
            Target::Gfx942,
            0,
            "mfma_f32_16x16x16bf16_1k",
            name,
            &[&format!("'__builtin_amdgcn_{name}'")],
        );
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_of_an_h100_catches_broken_hand_overs() {
    let faults = [
        ("wgmma.wait_group.sync.aligned 0;", "wgmma.wait_group.sync.aligned 1;", " differ"),
        (
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;",
            "mbarrier.arrive.shared::cta.b64 _, [%0];",
            "emulator: ",
        ),
        ("cp.async.mbarrier.arrive.shared::cta.b64 [%0];", "", " differ"),
        (", 1073741888}", ", 1073741856}", " differ"),
    ];
    for (old, new, symptom) in faults.into_iter().take(if is_full_run() { usize::MAX } else { 1 }) {
        assert_caught_on(Target::Hopper, 0, old, new, &[symptom]);
    }
}
