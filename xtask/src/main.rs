//! The workspace's chores: `cargo xtask --help`.

mod card;
mod cycles;
mod device;
mod imports;
mod install;
mod lint;
mod pack;
mod packages;
mod python;
mod qemu;
mod record;
mod test;
mod tools;

use anyhow::Result;
use clap::Parser;
use std::path::{Path, PathBuf};
use xshell::Shell;

/// The build that is tested. One selection of features keeps one build of CubeCL and Burn.
const TESTED: &[&str] =
    &["--workspace", "--exclude", "attn-python", "--locked", "--features", "attn-burn/wgpu"];
/// The build that is timed, and taken to a GPU.
const RELEASE: &[&str] = &["--release", "--locked"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test that needs no GPU, installing the tools that they need. At a terminal it asks first.
    Test {
        /// Add every tile config and random problem, the other wave order, more machine code, and the installs.
        #[arg(long)]
        full: bool,
        /// Run only these stages.
        #[arg(long, value_delimiter = ',')]
        stages: Vec<test::Stage>,
        /// Run only the tests whose names contain one of these.
        filters: Vec<String>,
    },
    /// Test the CPU back end on an emulated Arm, and on an x86 that has only AVX2.
    Qemu,
    /// Check formatting, lints, types and docs.
    Lint,
    /// Check that modules form no circle, that the kernels keep their layers, and where chips are named.
    Imports,
    /// Pack the tests and the `attn` binary for a GPU host that has no Rust.
    Pack {
        /// Add the Burn adapter's tests and examples, which take long to build.
        #[arg(long)]
        burn: bool,
    },
    /// Run `attn ARGS` on an emulated gfx950, or the chip that ATTN_EMULATOR_CHIP names.
    Gfx950 {
        #[arg(last = true, required = true, value_name = "ARGS")]
        arguments: Vec<std::ffi::OsString>,
    },
    /// Model the cycles of each gfx950 tile config's main loop, from its machine code.
    Gfx950Cycles(cycles::Options),
    /// On a machine with a real AMD card: test it, tune it and time it, beside any peers, into one file.
    AmdCard(card::Args),
    /// Tune for the GPU at hand, into the tables that the library embeds. It takes the arguments of `attn tune`.
    #[command(disable_help_flag = true)]
    Autotune {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGS")]
        arguments: Vec<std::ffi::OsString>,
    },
}

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn target_dir() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

fn main() -> Result<()> {
    let task = Task::parse();
    let sh = Shell::new()?;
    sh.change_dir(root());
    match task {
        Task::Test { full, stages, filters } => test::test(&sh, full, &stages, &filters),
        Task::Qemu => qemu::test(&sh),
        Task::Lint => lint::lint(&sh),
        Task::Imports => imports::check(&sh),
        Task::Gfx950 { arguments } => device::emulate(&sh, &arguments),
        Task::Gfx950Cycles(options) => cycles::cycles(&sh, &options),
        Task::AmdCard(args) => card::card(&sh, &args),
        Task::Autotune { arguments } => device::autotune(&sh, &arguments),
        Task::Pack { burn } => pack::pack(&sh, burn),
    }
}
