//! The workspace's chores: `cargo xtask --help`.

mod pack;
mod test;
mod tools;

use anyhow::Result;
use clap::Parser;
use std::path::{Path, PathBuf};
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every test that needs no GPU, installing the tools that they need.
    Test {
        /// Run all the random problems, in both wave orders, and try the install.
        #[arg(long)]
        full: bool,
        /// Run only the tests whose names contain one of these.
        filters: Vec<String>,
    },
    /// Check formatting, lints, types and docs.
    Lint,
    /// Pack the tests and the `attn` binary for a GPU host that has no Rust.
    Pack,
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
        Task::Test { full, filters } => test::test(&sh, full, &filters),
        Task::Lint => test::lint(&sh),
        Task::Pack => pack::pack(&sh),
    }
}
