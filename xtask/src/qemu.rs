//! `cargo xtask qemu`: the CPU back end on processors that this machine does not have.

use crate::{packages, tools};
use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

pub const ARM: &str = "aarch64-unknown-linux-gnu";
const VECTOR: &str = "tests/vectors/paged_prefill_ragged.safetensors";

/// An emulated processor, and the instruction set that must be chosen on it.
struct Processor {
    /// Cargo's arguments to build for it.
    build: &'static [&'static str],
    emulator: &'static [&'static str],
    isa: &'static str,
    /// The start of its tests' names.
    tests: &'static str,
}

const FOR_ARM: &[&str] =
    &["--target", ARM, "--config", "target.aarch64-unknown-linux-gnu.linker='aarch64-linux-gnu-gcc'"];

const PROCESSORS: [Processor; 3] = [
    Processor {
        build: &[],
        emulator: &["qemu-x86_64", "-cpu", "Haswell-v4,check=off"],
        isa: "avx2",
        tests: "cpu_avx2",
    },
    Processor {
        build: FOR_ARM,
        emulator: &["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"],
        isa: "neon",
        tests: "cpu_neon",
    },
    Processor {
        build: FOR_ARM,
        emulator: &["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max"],
        isa: "neonbf16",
        tests: "cpu_arm_bf16",
    },
];

pub fn test(sh: &Shell) -> Result<()> {
    packages::require(sh, &[tools::QEMU])?;
    cmd!(sh, "rustup target add {ARM}").run()?;
    for Processor { build, emulator, isa, tests } in PROCESSORS {
        let runner = tools::runner(&Vec::from_iter(emulator.iter().map(ToString::to_string)));
        let options = [&["--locked", "--config", &runner], build].concat();
        let options = options.as_slice();
        let report = cmd!(sh, "cargo run {options...} -p attn-cli -- run {VECTOR} --device cpu").read()?;
        ensure!(report.contains(&format!("target {isa}\n")), "{isa} was not chosen:\n{report}");
        cmd!(sh, "cargo test {options...} -p attn-cpu --lib").run()?;
        cmd!(sh, "cargo test {options...} -p attn-tests --test suite {tests} -- --include-ignored").run()?;
    }
    Ok(())
}
