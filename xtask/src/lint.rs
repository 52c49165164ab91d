//! `cargo xtask lint`.

use crate::{target_dir, tools};
use anyhow::Result;
use xshell::{Shell, cmd};

pub fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "rustfmt --check --edition 2024 tests/dependent/src/main.rs patches/cubecl-llvm/src/lib.rs")
        .run()?;
    cmd!(sh, "cargo clippy --workspace --all-targets --locked -- -D warnings").run()?;
    cmd!(sh, "cargo doc --workspace --no-deps --locked").env("RUSTDOCFLAGS", "-D warnings").run()?;

    let linters = tools::python_linters(sh)?;
    let cache = target_dir().join("mypy");
    let _inside = sh.push_dir("bench");
    cmd!(sh, "{linters}/bin/ruff check --no-cache").run()?;
    cmd!(sh, "{linters}/bin/ruff format --no-cache --check").run()?;
    let mypy = cmd!(sh, "python3 -m mypy --cache-dir {cache} .");
    Ok(mypy.env("PYTHONPATH", &linters).run()?)
}
