//! Tuning tables in the library, and the tiles that they may name.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_matches, described, is_full_run, outline};
use attn_cases::{Operation, Workload};
use attn_launch::strategy::tuning::Shape;
use attn_launch::{
    Attention, Batch, Chip, Config, DType, DeviceInfo, DryRun, Gpu, Keys, Operands, Queries, Tensor,
};
use serde_json::{Value, json};
use std::collections::HashSet;

/// A table as version 1 is written. Every later release must read it.
const VERSION_1: &str = include_str!("../tables/version_1.json");
/// What the search of the first release could choose. Every later release must load it.
const FIRST_CHOICES: &str = include_str!("../tables/first_choices.txt");

fn model() -> Config {
    Config::new(DType::BF16, 32, 8, 128).with_causal(true)
}

fn dense(requests: usize, len: usize) -> Batch<&'static usize> {
    Batch::new(requests, Queries::Uniform { len }, Keys::Dense { len: 4096 })
}

/// (keys in a tile, waves).
fn chosen(gpu: &Gpu<DryRun>, config: Config, batch: &Batch<&usize>) -> (u32, u32) {
    let strategy = Attention::new(gpu, config).unwrap().strategy(batch).unwrap();
    (strategy.tiles.keys, strategy.room.splits / strategy.wave)
}

#[test]
fn an_entry_serves_its_own_model_and_class_of_rows() {
    let plain = described("H100");
    for text in [VERSION_1.to_owned(), format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))] {
        let mut gpu = described("H100");
        assert_eq!(gpu.load_tuning(text.as_bytes()).unwrap(), [""; 0]);
        assert_eq!(chosen(&gpu, model(), &dense(8, 1)), (48, 3));
        assert_eq!(chosen(&gpu, model(), &dense(1, 2)), (48, chosen(&plain, model(), &dense(1, 2)).1));
        for (config, len) in
            [(model(), 100), (model().with_causal(false), 1), (model().with_batch_invariant(true), 1)]
        {
            assert_eq!(chosen(&gpu, config.clone(), &dense(8, len)), chosen(&plain, config, &dense(8, len)));
        }
    }
}

/// Asserts that a table with an entry for each of `choices` loads whole.
fn assert_loads(name: &str, choices: impl IntoIterator<Item = (Value, Value)>) {
    let mut gpu = described(name);
    let entry = |(shape, choice)| json!({ "shape": shape, "choice": choice, "us": 1.0, "heuristic_us": 2.0 });
    let entries = Vec::from_iter(choices.into_iter().map(entry));
    assert!(!entries.is_empty(), "{name} has no choices");
    let table = json!({ "version": 1, "gpu": gpu.device(), "entries": entries });
    assert_eq!(gpu.load_tuning(table.to_string().as_bytes()).unwrap(), [""; 0], "{name}");
}

#[test]
fn every_choice_of_the_first_release_loads() {
    for line in FIRST_CHOICES.lines().filter(|line| !line.starts_with('#')) {
        let [gpu, model, all_tiles] = Vec::from_iter(line.split(": "))[..] else { panic!("{line}") };
        let [target, cache_type, head_size, value_size, values] = Vec::from_iter(model.split(' '))[..] else {
            panic!("{line}")
        };
        let number = |text: &str| text.parse::<u32>().unwrap();
        let mut shape = serde_json::from_str::<Value>(VERSION_1).unwrap()["entries"][0]["shape"].take();
        for (key, value) in [
            ("target", json!(target)),
            ("cache_type", json!(cache_type)),
            ("head_size", json!(number(head_size))),
            ("value_size", json!(number(value_size))),
            ("values_in_keys", json!(values == "latent")),
        ] {
            shape["model"][key] = value;
        }
        let choice = |tiles: &str| {
            let [rows, warp_rows, column_warps, keys, stages, query_stages, overlapped] =
                Vec::from_iter(tiles.split(',').map(number))[..]
            else {
                panic!("{line}")
            };
            let tiles = json!({
                "rows": rows, "warp_rows": warp_rows, "column_warps": column_warps, "keys": keys,
                "stages": stages, "query_stages": query_stages, "overlapped": overlapped == 1,
            });
            (shape.clone(), json!({ "tiles": tiles, "waves": 4 }))
        };
        assert_loads(gpu, all_tiles.split(' ').map(choice));
    }
}

/// The first release counted 32 multiprocessors on every one.
#[test]
fn a_table_for_a_wgpu_adapter_loads_whatever_its_size() {
    let loads = |name: &str| {
        let mut gpu = described(name);
        let mut table = json!({ "version": 1, "gpu": gpu.device(), "entries": [] });
        table["gpu"]["multiprocessors"] = json!(32);
        gpu.load_tuning(table.to_string().as_bytes()).is_ok()
    };
    assert_eq!(["integrated", "A100"].map(loads), [true, false]);
}

#[test]
fn every_choice_of_todays_search_is_accepted() {
    let sizes = [8, 64, 72, 128, 136, 192, 200, 256, 264, 512, 576];
    let mut configs = Vec::new();
    for (head_size, value_size) in sizes.iter().flat_map(|head| sizes.map(|value| (*head, value))) {
        let config = Config::new(DType::BF16, 1, 1, head_size).with_value_size(value_size);
        for config in [config.clone(), config.with_values_in_keys(value_size)] {
            configs.extend([config.clone(), config.with_cache_type(DType::E4M3)]);
        }
    }
    configs.extend(sizes.map(|size| Config::new(DType::F32, 1, 1, size)));
    configs.retain(|config| config.check().is_ok());
    for gpu in
        ["A100", "RTX 4090", "H100", "MI355X", "MI300X", "RX 7900", "integrated", "Vulkan", "software Vulkan"]
            .map(described)
    {
        for (config, rows) in configs.iter().flat_map(|config| [16, 64, 512, 8192].map(|rows| (config, rows)))
        {
            let shape = Shape::new(gpu.target_for(config), config, &dense(1, rows));
            for choice in shape.candidates(gpu.device()) {
                assert!(shape.accepts(gpu.device(), choice), "{}: {choice} for {shape:?}", gpu.device());
            }
        }
    }
}

#[test]
fn a_table_loads_in_the_middle_of_a_search() {
    let mut table: Value = serde_json::from_str(VERSION_1).unwrap();
    let entry = &table["entries"][0];
    table["trials"] = json!([{ "shape": entry["shape"], "choice": entry["choice"], "us": null }]);
    let mut gpu = described("H100");
    assert_eq!(gpu.load_tuning(table.to_string().as_bytes()).unwrap(), [""; 0]);
    assert_eq!(chosen(&gpu, model(), &dense(8, 1)), (48, 3));
}

/// With NVRTC 12.0, that is what it counts as.
#[test]
fn a_table_of_an_sm_89_serves_it_as_an_sm_86() {
    let open = |capability| {
        Gpu::new(DryRun::new(DeviceInfo::new("L4", Chip::Nvidia(capability), 58, 99 << 10))).unwrap()
    };
    let mut table: Value = serde_json::from_str(VERSION_1).unwrap();
    table["gpu"] = serde_json::to_value(open(89).device()).unwrap();
    assert_eq!(
        [86, 80].map(|capability| open(capability).load_tuning(table.to_string().as_bytes()).is_ok()),
        [true, false]
    );
}

#[test]
fn a_later_table_comes_before_a_nearer_entry() {
    let mut gpu = described("H100");
    let further =
        VERSION_1.replace("\"requests\": 8", "\"requests\": 64").replace("\"keys\": 48", "\"keys\": 32");
    for table in [VERSION_1, &further] {
        assert_eq!(gpu.load_tuning(table.as_bytes()).unwrap(), [""; 0]);
    }
    assert_eq!(chosen(&gpu, model(), &dense(8, 1)).0, 32);
}

#[test]
fn the_h100s_table_is_whole_and_embedded() {
    let device = DeviceInfo::new("NVIDIA H100 80GB HBM3", Chip::Nvidia(90), 132, 227 << 10);
    let text = include_bytes!("../../crates/attn-launch/tuning/nvidia-h100-80gb-hbm3.json");
    let open = |device| Gpu::new(DryRun::new(device)).unwrap();
    let (embedded, mut loaded) = (open(device.clone()), open(device));
    assert_eq!(loaded.load_tuning(text).unwrap(), [""; 0]);
    let strategies = |gpu: &Gpu<DryRun>| {
        Vec::from_iter(Workload::all().iter().filter_map(|workload| {
            let (Operation::Attend { config, batch, .. }, sizes) = outline(workload) else { return None };
            Some(Attention::new(gpu, config).unwrap().strategy(&batch.map(|id| &sizes[*id])).unwrap())
        }))
    };
    assert_eq!(strategies(&embedded), strategies(&loaded));
    assert_ne!(strategies(&embedded), strategies(&described("H100")));
}

#[test]
fn warming_up_compiles_tuned_kernels() {
    let mut gpu = described("H100");
    gpu.load_tuning(VERSION_1.as_bytes()).unwrap();
    let tensor = |len, heads| Tensor::new(&usize::MAX, DType::BF16, [8, len, heads, 128]);
    let operands = Operands::new(tensor(1, 32), tensor(4096, 8), tensor(4096, 8), tensor(1, 32));
    let kernels =
        || HashSet::<_>::from_iter(gpu.executor().take_launches().into_iter().map(|launch| launch.0));
    Attention::new(&gpu, model()).unwrap().warm_up(&dense(8, 1), &operands).unwrap();
    let warm = kernels();
    gpu.attend(&model(), &dense(8, 1), &operands).unwrap();
    assert!(kernels().is_subset(&warm));
}

#[test]
fn bad_tables() {
    let edits = [
        ("\"entries\"", "\"entries"),
        ("\"version\": 1", "\"version\": 2, \"novelty\": 0"),
        ("\"waves\"", "\"wave\""),
        ("\"keys\": 48", "\"keys\": -48"),
        ("132", "114"),
        ("\"keys\": 48", "\"keys\": 4096"),
        ("\"warp_rows\": 16", "\"warp_rows\": 0"),
        ("\"waves\": 3", "\"waves\": 0"),
        ("\"kv_heads\": 8", "\"kv_heads\": 0"),
        ("hopper", "gfx950"),
    ];
    let messages = edits.map(|(old, new)| {
        let mut gpu = described("H100");
        let outcome = gpu.load_tuning(VERSION_1.replace(old, new).as_bytes());
        assert_eq!(chosen(&gpu, model(), &dense(8, 1)), chosen(&described("H100"), model(), &dense(8, 1)));
        outcome.map_or_else(
            |error| format!("error: {error}\n"),
            |warnings| format!("warning: {}\n", warnings.concat()),
        )
    });
    insta::assert_snapshot!(messages.concat());
}

fn candidates_are_right(on: On, q_len: usize) {
    let gpu = on.open_with(|device| device.multiprocessors = 2);
    let case =
        generate::plain(Config::new(DType::BF16, 4, 1, 128).with_causal(true).with_page_size(16), q_len, 900);
    let (Operation::Attend { config, batch, operands }, expected) =
        (&case.operation, case.reference().unwrap())
    else {
        unreachable!()
    };
    let candidates = Shape::new(gpu.target(), config, batch).candidates(gpu.device());
    for choice in candidates.into_iter().rev().step_by(if is_full_run() { 1 } else { 6 }) {
        let buffers = case.upload(&gpu).unwrap();
        let (batch, operands) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
        let attention = Attention::new(&gpu, config.clone()).unwrap().with_choice(Some(choice));
        let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
        attention.run(&attention.plan(&batch, &mut workspace).unwrap(), &operands).unwrap();
        assert_matches(&choice.to_string(), &case, &[gpu.download(operands.out.buffer).unwrap()], &expected);
    }
}

on_every_target! {
    [gpus]
    decode_candidates = |on| candidates_are_right(on, 2);
    prefill_candidates = |on| candidates_are_right(on, 40);
}
