//! The tile configs through the cycle model of `docs/cycles.md`.

use super::gfx950::{Compiled, LDS_BYTES, configs};
use attn_isa::code::Listing;
use attn_isa::cycles::{Launch, Model, TileConfig, Work};
use attn_kernels::Blueprint;
use attn_launch::DType;
use std::collections::BTreeMap;
use std::path::Path;

const BASELINE: &str = "tables/gfx950_cycles.json";
const MOST_GROWTH: f64 = 1.03;

fn launch(bp: &Blueprint) -> Launch {
    let problem = bp.problem;
    let columns = problem.head_size + if problem.values_in_keys { 0 } else { problem.value_size };
    Launch {
        blocks: bp.block().resident_blocks(LDS_BYTES),
        waves: bp.block().threads() / 64,
        tile: Some(Work {
            bytes: bp.tiles.keys * columns * problem.cache.dtype.bytes() as u32,
            products: bp.tiles.rows * bp.tiles.keys * (problem.head_size + problem.value_size),
        }),
        lag: None,
    }
}

fn model(config: &Compiled) -> Model {
    let model = Model::new(&Listing::parse(&config.object.assembly).unwrap(), launch(config.blueprint()));
    model.unwrap_or_else(|error| panic!("{}: {error}", config.name))
}

/// f16 has the tiles and the schedule of bf16.
fn modelled() -> impl Iterator<Item = &'static Compiled> {
    configs().iter().filter(|config| config.blueprint().problem.query_type == DType::BF16)
}

fn describe(config: &Compiled) -> TileConfig {
    let bp = config.blueprint();
    TileConfig {
        name: config.name.clone(),
        head_size: bp.problem.head_size,
        cache: bp.problem.cache.dtype.to_string(),
        rows: bp.tiles.rows,
        keys: bp.tiles.keys,
        launch: launch(bp),
        code: config.object.path.clone(),
    }
}

/// A path that skipped part of a tile's work would flatter the kernel.
fn omissions(config: &Compiled) -> impl Iterator<Item = String> {
    let (bp, model) = (config.blueprint(), model(config));
    let (role, launch) = (&model.waves[0].0, launch(bp));
    let (tile, scores) = (launch.tile.unwrap(), bp.tiles.rows * bp.tiles.keys);
    let work = [
        ("products", role.products(), tile.products),
        ("exponentials", 64 * role.count(|step| step.name == "v_exp_f32") as u32, scores),
        ("bytes", role.bytes_loaded(), tile.bytes),
    ];
    let totals = work.map(|(what, found, needed)| (what, found * launch.waves, needed * model.tiles));
    let lag = model.waves.iter().map(|wave| wave.0.lag).max();
    assert_eq!(lag, Some(bp.tiles.overlapped.into()), "{}: the barriers by which waves lag", config.name);
    let lacking = totals.into_iter().filter(|(_, found, needed)| found < needed);
    lacking.map(|(what, found, needed)| format!("{}: the path has {found} of {needed} {what}", config.name))
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_finds_every_main_loop() {
    let described: Vec<_> = modelled().map(describe).collect();
    if let Some(folder) = std::env::var_os("ATTN_KEEP_CODE") {
        std::fs::write(Path::new(&folder).join("configs.json"), serde_json::to_vec(&described).unwrap())
            .unwrap();
    }
    let omissions: Vec<_> = modelled().flat_map(omissions).collect();
    assert!(omissions.is_empty(), "{}", omissions.join("\n"));
}

/// Cycles are counted for a fixed amount of work, so that a change of tiles or occupancy is judged too.
#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_cycles_do_not_grow() {
    let main = modelled().filter(|config| config.blueprint().problem.cache.dtype == DType::BF16);
    let cycles: BTreeMap<_, _> = main
        .map(|config| {
            let bp = config.blueprint();
            let scores = launch(bp).blocks * bp.tiles.rows * bp.tiles.keys;
            (config.name.clone(), (model(config).cycles * 256.0 * 64.0 / f64::from(scores)).round() as u32)
        })
        .collect();
    if std::env::var_os("ATTN_SAVE_CYCLES").is_some() {
        std::fs::write(BASELINE, serde_json::to_string_pretty(&cycles).unwrap() + "\n").unwrap();
    }
    let baseline: BTreeMap<String, f64> = serde_json::from_slice(&std::fs::read(BASELINE).unwrap()).unwrap();
    let grown: Vec<_> = cycles
        .iter()
        .map(|(name, now)| (name, baseline.get(name).copied().unwrap_or(0.0), f64::from(*now)))
        .filter(|(_, before, now)| *now > MOST_GROWTH * before)
        .map(|(name, before, now)| format!("{name}: from {before} to {now} cycles for 256 rows x 64 keys\n"))
        .collect();
    assert!(
        grown.is_empty(),
        "{}If that is meant: cargo xtask gfx950-cycles --save-baseline",
        grown.concat()
    );
}
