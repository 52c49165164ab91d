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
}

const PROCESSORS: [Processor; 2] = [
    Processor { build: &[], emulator: &["qemu-x86_64", "-cpu", "Haswell-v4,check=off"], isa: "avx2" },
    Processor {
        build: &[
            "--target",
            ARM,
            "--config",
            "target.aarch64-unknown-linux-gnu.linker='aarch64-linux-gnu-gcc'",
        ],
        emulator: &["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
        isa: "neon",
    },
];

pub fn test(sh: &Shell) -> Result<()> {
    packages::require(sh, &[tools::QEMU])?;
    cmd!(sh, "rustup target add {ARM}").run()?;
    for Processor { build, emulator, isa } in PROCESSORS {
        let runner = tools::runner(&Vec::from_iter(emulator.iter().map(ToString::to_string)));
        let options = [&["--locked", "--config", &runner], build].concat();
        let options = options.as_slice();
        let report = cmd!(sh, "cargo run {options...} -p attn-cli -- run {VECTOR} --device cpu").read()?;
        ensure!(report.contains(&format!("target {isa}")), "{isa} was not chosen:\n{report}");
        cmd!(sh, "cargo test {options...} -p attn-cpu --lib").run()?;
        cmd!(sh, "cargo test {options...} -p attn-tests --test suite cpu_{isa}").run()?;
    }
    Ok(())
}
