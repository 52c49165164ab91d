//! The kernels from their gfx950 instructions, which shows what the compiler made of our waits and assembly.

use crate::devices::On;
use crate::support::check;
use crate::{fp8_products, generate};
use attn_isa::code::{Class, Instruction, Listing};
use attn_isa::cycles::{Launch, Model};
use attn_launch::{Config, DType, Target};
use std::ffi::OsStr;
use std::process::Command;

const MODE: &str = "ATTN_EMULATOR_MACHINE_CODE";
const PREFILL: &str = "emulator_interprets_prefill";

/// Runs a test of this file in a process of its own, since the emulator's mode is that of the process. A failure
/// gives all that it printed.
fn interpret(test: &str, variable: Option<(&str, &OsStr)>) -> Result<(), String> {
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", &format!("machine_code::gfx950_execution::{test}")])
        .env(MODE, "1")
        .envs(variable)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() && text.contains(" 1 passed") { Ok(()) } else { Err(text) }
}

/// Checks a problem with several tiles to an item, in both orders of waves.
fn check_interpreted(test: &str, config: Config, q_len: usize) {
    if std::env::var_os(MODE).is_some() {
        let gpu = On::Hip(Target::Gfx950).open_with(|device| device.multiprocessors = 1);
        let in_fp8 = config.fp8_products;
        let case = generate::plain(config.with_page_size(16).with_causal(true), q_len, 600);
        if in_fp8 {
            fp8_products::check(test, &case, &gpu);
        } else {
            check(test, &case, &gpu);
        }
    } else {
        for order in [None, Some(("ATTN_EMULATOR_REVERSE", "1".as_ref()))] {
            interpret(test, order).unwrap_or_else(|text| panic!("{text}"));
        }
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_interprets_prefill() {
    check_interpreted(PREFILL, Config::new(DType::BF16, 4, 1, 128), 75);
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_interprets_decode() {
    check_interpreted("emulator_interprets_decode", Config::new(DType::BF16, 16, 2, 128), 1);
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_interprets_mla() {
    check_interpreted(
        "emulator_interprets_mla",
        Config::new(DType::BF16, 16, 1, 576).with_values_in_keys(512),
        2,
    );
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_interprets_products_in_fp8() {
    let config = Config::new(DType::E4M3, 4, 1, 128).with_fp8_products(true);
    check_interpreted("emulator_interprets_products_in_fp8", config, 20);
}

/// The prefill kernel's disassembly, and the steady trip round its main loop.
fn prefill_loop() -> (String, Vec<Instruction>) {
    let folder = tempfile::tempdir().unwrap();
    interpret(PREFILL, Some(("ATTN_KEEP_CODE", folder.path().as_ref())))
        .unwrap_or_else(|text| panic!("{text}"));
    let mut texts =
        folder.path().read_dir().unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    let text = texts.find(|text| text.contains("<attn_attend>")).unwrap();
    let launch = Launch { blocks: 1, waves: 8, tile: None, lag: None };
    let trip = Model::new(&Listing::parse(&text).unwrap(), launch).unwrap().waves.remove(0).0.trip;
    (text, trip)
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_catches_a_wait_removed_from_machine_code() {
    let (text, trip) = prefill_loop();
    let is_caught = |wait: &Instruction, counter: &str, symptom: &str| {
        let line = text.lines().find(|line| line.contains(&format!("// {:012X}:", wait.address))).unwrap();
        let edit = format!(
            "0|{line}|{}",
            line.replace(&format!("{counter}({})", wait.number(counter).unwrap()), "")
        );
        interpret(PREFILL, Some(("ATTN_EMULATOR_SABOTAGE", edit.as_ref())))
            .is_err_and(|text| text.contains(symptom))
    };
    // Another wait may cover for one, so it is enough that one of each kind is missed.
    for (counter, symptom) in [("vmcnt", " differ"), ("lgkmcnt", "before a wait has counted its load")] {
        let mut waits =
            trip.iter().filter(|step| step.class == Class::Wait && step.number(counter).is_some());
        assert!(waits.any(|wait| is_caught(wait, counter, symptom)), "no wait for {counter} was missed");
    }
}
