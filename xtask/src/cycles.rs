//! `cargo xtask gfx950-cycles`.

use crate::tools::{self, CARGO_GFX950};
use crate::{TESTED, packages, target_dir};
use anyhow::{Context, Result, ensure};
use attn_isa::code::Listing;
use attn_isa::cycles::{Launch, Model, TileConfig, Work};
use serde_json::json;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

/// AITER's prefill for bf16 heads of 128, and where a sound model puts its MFMA use.
const AITER_KERNELS: [&str; 2] = ["fwd_hd128_bf16.co", "fwd_hd128_bf16_causal.co"];
const AITER_USE: std::ops::RangeInclusive<f64> = 0.85..=0.95;

#[derive(clap::Args)]
pub struct Options {
    /// Only the configs whose names start with one of these, as in "128 bf16 300" or "192/128".
    #[arg(value_name = "CONFIG", group = "subject")]
    configs: Vec<String>,
    /// Write the table to this file too.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["code", "aiter", "save_baseline"])]
    json: Option<PathBuf>,
    /// Print the path through the loop, with each instruction's cycle and stall.
    #[arg(long)]
    trace: bool,
    /// Run the second half of a block's waves this many barriers behind, whatever the code suggests.
    #[arg(long, value_name = "BARRIERS")]
    lag: Option<usize>,
    /// Model this code object or disassembly, instead of the configs. A trip round its loop counts as one tile.
    #[arg(long, value_name = "FILE", group = "subject")]
    code: Option<PathBuf>,
    /// The blocks on a CU, for --code.
    #[arg(long, default_value_t = 1, requires = "code")]
    blocks: u32,
    /// The waves of a block, for --code.
    #[arg(long, default_value_t = 8, requires = "code")]
    waves: u32,
    /// Check the model against AITER's prefill, in this copy of its folder hsa/gfx950/fmha_v3_fwd.
    #[arg(long, value_name = "DIR", group = "subject")]
    aiter: Option<PathBuf>,
    /// Rewrite the cycles that the tests hold the configs to.
    #[arg(long, group = "subject")]
    save_baseline: bool,
}

impl Options {
    fn model(&self, code: &Path, launch: Launch) -> Result<Model> {
        let model = Model::new(&Listing::read(code)?, Launch { lag: self.lag, ..launch });
        model.with_context(|| format!("cannot model {}", code.display()))
    }

    fn describe(&self, code: &Path, model: &Model) {
        println!(
            "{}\n{}{}",
            code.display(),
            model.summary(),
            if self.trace { model.trace() } else { "".into() }
        );
    }
}

fn calibrate(folder: &Path, options: &Options) -> Result<()> {
    let tile = Some(Work { bytes: 64 * 2 * 128 * 2, products: 256 * 64 * 2 * 128 });
    let launch = Launch { blocks: 1, waves: 8, tile, lag: None };
    for code in AITER_KERNELS.map(|name| folder.join(name)) {
        let model = options.model(&code, launch).context("the calibration needs AITER's code objects")?;
        options.describe(&code, &model);
        ensure!(AITER_USE.contains(&model.mfma_use), "the MFMA use should be in {AITER_USE:?}");
    }
    Ok(())
}

/// The test suite is what knows the configs and compiles them.
fn run_test(sh: &Shell, name: &str, environment: &[String]) -> Result<()> {
    let (build, runner) = (TESTED, tools::runner(environment));
    let name = format!("machine_code::gfx950_cycles::{name}");
    let test =
        cmd!(sh, "{CARGO_GFX950} test {build...} --test suite --config {runner} -- --ignored --exact {name}");
    let output = test.quiet().ignore_status().output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stderr, output.stdout].concat()));
    Ok(())
}

fn tabulate(configs: &[TileConfig], options: &Options) -> Result<()> {
    let mut table = String::from(
        "| Config           | Rows x keys | Blocks x waves | Lag | Cycles a tile | MFMA use | Chief stall       | KiB in flight | At most |\n",
    );
    let mut records = Vec::new();
    for TileConfig { name, head_size, cache, rows, keys, launch, code } in configs {
        let model = options.model(code, *launch)?;
        if options.trace || !options.configs.is_empty() {
            options.describe(code, &model);
        }
        let stall =
            model.stalls.first().map(|(cause, lost)| format!("{cause} {:.0}%", 100.0 * lost / model.cycles));
        table += &format!(
            "| {name:16} | {:>11} | {:>14} | {:3} | {:13.0} | {:7.1}% | {:17} | {:13.1} | {:7.1} |\n",
            format!("{rows} x {keys}"),
            format!("{} x {}", launch.blocks, launch.waves),
            model.waves.iter().map(|wave| wave.0.lag).max().unwrap_or(0),
            model.cycles,
            100.0 * model.mfma_use,
            stall.unwrap_or_default(),
            model.bytes_in_flight / 1024.0,
            model.peak_in_flight / 1024.0,
        );
        records.push(json!({
            "head_size": head_size,
            "cache": cache,
            "rows": rows,
            "mfma_use": model.mfma_use,
            "bytes_in_flight": model.bytes_in_flight as u64,
        }));
    }
    println!("{table}These figures are modelled, not measured: see docs/cycles.md.");
    let Some(file) = &options.json else { return Ok(()) };
    std::fs::write(file, serde_json::to_string_pretty(&records)? + "\n")
        .with_context(|| format!("cannot write {}", file.display()))
}

pub fn cycles(sh: &Shell, options: &Options) -> Result<()> {
    packages::require(sh, &[tools::CLANG])?;
    if let Some(folder) = &options.aiter {
        return calibrate(folder, options);
    }
    if let Some(code) = &options.code {
        let Options { blocks, waves, lag, .. } = *options;
        options.describe(code, &options.model(code, Launch { blocks, waves, tile: None, lag })?);
        return Ok(());
    }
    eprintln!("Building the tests and compiling the kernels.");
    if options.save_baseline {
        return run_test(sh, "toolkit_cycles_do_not_grow", &["ATTN_SAVE_CYCLES=1".into()]);
    }
    let folder = sh.create_dir(target_dir().join("gfx950-cycles"))?;
    let list = folder.join("configs.json");
    sh.remove_path(&list)?;
    let environment = [
        format!("ATTN_KEEP_CODE={}", folder.display()),
        format!("ATTN_TEST_CONFIGS={}", options.configs.join(",")),
    ];
    // If the test finds a path that lacks some of a tile's work, the trace is what explains it.
    let tested = run_test(sh, "toolkit_finds_every_main_loop", &environment);
    if let Ok(configs) = sh.read_file(list) {
        tabulate(&serde_json::from_str::<Vec<_>>(&configs)?, options)?;
    }
    tested
}
