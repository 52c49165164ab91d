//! `attn tune` as a user meets it. Times on the emulator mean nothing, but all else is as on a GPU.

use serde_json::Value;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use tempfile::TempDir;

/// Saved by an editor that adds a byte order mark and CRLF.
const MODEL: &str = "\u{feff}{\r\n\"num_attention_heads\": 2, \"num_key_value_heads\": 1,\r\n\"hidden_size\": 128, \"max_position_embeddings\": 100}\r\n";
const TUNE: [&str; 11] = [
    "tune",
    "--device",
    "hip",
    "--model",
    "config.json",
    "--workloads",
    "decode-1",
    "--rounds",
    "1",
    "--table",
    "table.json",
];

fn folder_with(model: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), model).unwrap();
    folder
}

fn command(folder: &TempDir, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_attn"));
    command.args(arguments).current_dir(folder);
    command
}

/// (exit code, all that was printed).
fn attn(folder: &TempDir, arguments: &[&str]) -> (i32, String) {
    let output = command(folder, arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn table(folder: &TempDir) -> Value {
    serde_json::from_slice(&fs::read(folder.path().join("table.json")).unwrap()).unwrap()
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_search_survives_interruption() {
    let folder = folder_with(MODEL);
    let (code, report) = attn(&folder, &[&TUNE[..], &["--budget", "0"]].concat());
    assert!(code == 0 && report.contains("out of time"), "{report}");

    let mut search = command(&folder, &TUNE).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(search.stdout.take().unwrap()).lines().map(Result::unwrap);
    let first = lines.find(|line| line.contains("µs")).unwrap();
    let (code, rival) = attn(&folder, &TUNE);
    assert!(code == 2 && rival.contains("another `attn tune`"), "{rival}");
    search.kill().unwrap();
    search.wait().unwrap();
    assert!(table(&folder)["trials"][0]["us"].as_f64().unwrap() > 0.0);

    let (code, report) = attn(&folder, &TUNE);
    let tried: Vec<_> = report
        .lines()
        .filter(|line| !line.contains("best"))
        .filter_map(|line| line.split_once("µs"))
        .collect();
    assert!(
        code == 0 && tried.len() > 4 && tried.iter().all(|(_, choice)| !first.ends_with(choice)),
        "{report}"
    );
    let finished = table(&folder);
    assert!(finished["entries"].as_array().unwrap().len() == 1 && finished.get("trials").is_none());
    assert_eq!(
        (attn(&folder, &TUNE).0, table(&folder)),
        (0, finished.clone()),
        "a finished shape is left alone"
    );

    let case = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/vectors/mla_cache_write_plain_bf16.safetensors");
    let run = ["run", case.to_str().unwrap(), "--device", "hip", "--tuning", "table.json"];
    let mut stale = finished;
    stale["entries"][0]["choice"]["tiles"]["keys"] = 7.into();
    fs::write(folder.path().join("table.json"), stale.to_string()).unwrap();
    let (code, report) = attn(&folder, &run);
    assert!(code == 0 && report.contains("warning: 1 x 2 rows"), "{report}");
    let (code, report) = attn(&folder, &[&TUNE[..], &["--budget", "0"]].concat());
    assert!(code == 0 && report.contains("1 x 2 rows of 2/1 heads of 64 keep their entry"), "{report}");
    assert_eq!(table(&folder)["entries"][0]["choice"], stale["entries"][0]["choice"]);

    fs::write(folder.path().join("table.json"), "{\"version\": 1").unwrap();
    for arguments in [&run[..], &TUNE] {
        let (code, report) = attn(&folder, arguments);
        assert!(
            code == 2 && report.contains("attn: table.json: tuning table: got a damaged one"),
            "{report}"
        );
    }
    assert_eq!(fs::read(folder.path().join("table.json")).unwrap(), b"{\"version\": 1");
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_search_never_times_a_wrong_kernel() {
    let folder = folder_with(MODEL);
    // The first scalar is a stride of the queries, and the third that from head to head.
    let output = command(&folder, &TUNE)
        .env("ATTN_EMULATOR_SABOTAGE", "0|scalars_u32[2]|scalars_u32[2] * 0")
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(!output.status.success() && report.contains("WRONG") && !report.contains("µs"), "{report}");
    assert_eq!(table(&folder)["entries"], Value::Array(Vec::new()));
}
