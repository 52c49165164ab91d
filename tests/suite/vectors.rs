//! The conformance vectors, on the reference and on every target.

use crate::devices::On;
use crate::support::{assert_reproduces, vectors};
use attn_cases::CaseFile;
use attn_launch::DType;
use attn_ref::number::decode;
use std::fmt::Write;

#[test]
fn the_reference_reproduces_all() {
    let all = vectors("");
    assert_eq!(all.len(), 33);
    for (name, file) in all {
        assert_reproduces(&name, &file, &file.case.reference().unwrap());
    }
}

/// FNV-1a, which unlike the standard library's hasher will never change.
fn fingerprint(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

fn each_output(
    files: Vec<(String, CaseFile)>,
    describe: impl Fn(&CaseFile, DType, &[u8]) -> String,
) -> String {
    let mut text = String::new();
    for (name, file) in files {
        for (output, bytes) in file.outputs.iter().zip(file.case.reference().unwrap()) {
            writeln!(
                text,
                "{name} {} {:?}\n  {}",
                output.name,
                output.shape,
                describe(&file, output.dtype, &bytes)
            )
            .unwrap();
        }
    }
    text
}

#[test]
fn reference_outputs() {
    let files = ["dense", "paged", "rel", "token"].into_iter().flat_map(vectors).collect();
    insta::assert_snapshot!(each_output(files, |_, dtype, bytes| {
        let values: Vec<_> = bytes.chunks(dtype.bytes()).map(|element| decode(dtype, element)).collect();
        let finite = values.iter().filter(|value| value.is_finite());
        let norm = finite.map(|value| value * value).sum::<f64>().sqrt();
        format!("norm {norm:.2}, ends in {:.4?}", &values[values.len() - 4..])
    }));
}

#[test]
fn reference_cache_bytes() {
    insta::assert_snapshot!(each_output(vectors("mla"), |file, _, bytes| {
        let before = file.case.bytes(&file.case.operation.outputs()[0].buffer);
        let first = before.iter().zip(bytes).position(|(before, after)| before != after).unwrap();
        format!("hash {:016x}, from byte {first}: {:02x?}", fingerprint(bytes), &bytes[first..first + 16])
    }));
}

fn reproduce(prefix: &str, on: On) {
    let runner = on.runner();
    for (name, file) in vectors(prefix) {
        assert_reproduces(&name, &file, &runner.run(&file.case));
        assert!(runner.status().is_ok(), "{name} reported a fault");
    }
}

on_every_target! {
    dense_prefill = |on| reproduce("dense_prefill", on);
    paged_prefill = |on| reproduce("paged_prefill", on);
    rel_decode = |on| reproduce("rel_decode", on);
    token_decode = |on| reproduce("token_decode", on);
    mla_cache_write = |on| reproduce("mla_cache_write", on);
}
