//! The `attn` command as a user meets it.

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// (exit code, standard output, standard error), run in `folder`.
fn attn(folder: &Path, arguments: &[&str]) -> (i32, String, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_attn")).args(arguments).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn vector(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/vectors/{name}.safetensors"))
}

/// A case file, open for editing.
struct File {
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    metadata: HashMap<String, String>,
}

impl File {
    fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self {
            tensors: tensors
                .map(|(name, view)| (name, (view.dtype(), view.shape().into(), view.data().into())))
                .collect(),
            metadata: SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap_or_default(),
        }
    }

    fn tensor(&mut self, name: &str) -> &mut (Dtype, Vec<usize>, Vec<u8>) {
        self.tensors.get_mut(name).unwrap()
    }

    /// Sets the low word of an index.
    fn set_index(&mut self, name: &str, at: usize, value: i32) {
        let (dtype, _, bytes) = self.tensor(name);
        bytes[at * dtype.bitsize() / 8..][..4].copy_from_slice(&value.to_le_bytes());
    }

    fn set(&mut self, key: &str, value: &str) {
        self.metadata.insert(key.into(), value.into());
    }

    /// A case of `op` whose tensors hold zeros.
    fn of_zeros(op: &str, tensors: &[(&str, Dtype, &[usize])]) -> Self {
        let zeros = |&(name, dtype, shape): &(&str, Dtype, &[usize])| {
            let bytes = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
            (name.into(), (dtype, shape.into(), bytes))
        };
        Self { tensors: tensors.iter().map(zeros).collect(), metadata: [("op".into(), op.into())].into() }
    }

    /// A folder in which this file is `case`.
    fn save(&self) -> TempDir {
        let views = self.tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(
            folder.path().join("case"),
            safetensors::serialize(views, Some(self.metadata.clone())).unwrap(),
        )
        .unwrap();
        folder
    }
}

const DENSE: &str = "dense_prefill_d128_mask_g1";
const PAGED: &str = "paged_prefill_ragged";
const REL: &str = "rel_decode_fp8_scales_window";
const TOKEN: &str = "token_decode_mla_576_512";
const WRITE: &str = "mla_cache_write_shuffled_fp8";

fn outputs_round_trip(device: &str) {
    for name in [DENSE, PAGED, REL, TOKEN, WRITE] {
        let mut file = File::read(&vector(name));
        let names = file.metadata.remove("expected").unwrap();
        let expected: BTreeMap<_, _> =
            names.split(',').map(|name| file.tensors.remove_entry(name).unwrap()).collect();
        let folder = file.save();
        let (code, report, _) = attn(folder.path(), &["run", "case", "--device", device, "--out", "out"]);
        assert_eq!((code, report.lines().last()), (0, Some("ran case: no expected tensors")));

        let written = File::read(&folder.path().join("out")).tensors;
        assert!(written.keys().eq(expected.keys()));
        file.tensors.extend(written);
        let (code, report, _) = attn(file.save().path(), &["run", "case", "--device", "ref"]);
        assert!(code == 0 && report.contains("\nok case"), "{report}");
    }
}

#[test]
fn out_writes_what_a_file_would_expect() {
    outputs_round_trip("ref");
    outputs_round_trip("cpu");
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn emulator_is_found_and_used() {
    outputs_round_trip("hip");
    let (code, listing, _) = attn(Path::new("."), &["devices"]);
    assert!(
        code == 0 && listing.contains("hip 0: attn emulator (gfx950") && listing.contains("target gfx950"),
        "{listing}"
    );
    let (code, report, _) = attn(Path::new("."), &["run", vector(PAGED).to_str().unwrap()]);
    assert!(code == 0 && !report.contains("CPU"), "{report}");
}

#[test]
fn a_mismatch_exits_with_1_and_later_cases_still_run() {
    let mut file = File::read(&vector(PAGED));
    file.tensor("lse").2[8..12].copy_from_slice(&f32::NEG_INFINITY.to_le_bytes());
    let folder = file.save();
    std::fs::copy(vector(WRITE), folder.path().join("sound")).unwrap();
    let (code, report, _) = attn(folder.path(), &["run", "--device", "ref", "case", "sound"]);
    assert_eq!(code, 1);
    insta::assert_snapshot!(report);
    assert_eq!(attn(folder.path(), &["run", "--device", "ref", "absent", "case"]).0, 2);
}

/// Runs a command that must be refused, and gives its one line.
fn refusal(folder: &TempDir, arguments: &[&str]) -> String {
    let (code, _, complaint) = attn(folder.path(), arguments);
    assert_eq!((code, complaint.lines().count()), (2, 1), "{complaint}");
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 1, "something was written");
    complaint
}

const RUN: [&str; 6] = ["run", "case", "--device", "ref", "--out", "out"];

#[test]
fn bad_cases() {
    type Damage = fn(&mut File);
    let damages: [(&str, Damage); _] = [
        (DENSE, |file| file.metadata.clear()),
        (DENSE, |file| file.set("op", "softmax")),
        (DENSE, |file| file.set("Hq", "3")),
        (DENSE, |file| file.set("is_causal", "yes")),
        (DENSE, |file| drop(file.tensors.remove("mask"))),
        (DENSE, |file| file.tensor("K").0 = Dtype::F16),
        (DENSE, |file| file.tensor("O").1.reverse()),
        (PAGED, |file| drop(file.tensors.remove("k_cache"))),
        (PAGED, |file| file.tensor("q").1.insert(0, 1)),
        (PAGED, |file| file.tensor("kv_indices").0 = Dtype::F32),
        (PAGED, |file| file.tensor("kv_indices").0 = Dtype::U32),
        (PAGED, |file| file.set_index("kv_indices", 3, 1 << 20)),
        (PAGED, |file| file.set_index("qo_indptr", 2, 0)),
        (PAGED, |file| file.set_index("kv_indptr", 3, 1 << 20)),
        (PAGED, |file| file.set("sm_scale", "nan")),
        (REL, |file| file.set_index("cache_seqlens", 0, -1)),
        (REL, |file| file.set_index("cu_seqlens_q", 1, 9)),
        (REL, |file| file.tensor("page_table").2.fill(0xff)),
        (REL, |file| file.set("window_left", "-2")),
        (TOKEN, |file| file.set_index("req_pool_indices", 0, 99)),
        (TOKEN, |file| file.set_index("seq_lens", 0, 1 << 20)),
        (TOKEN, |file| file.tensor("v_buffer").2[0] ^= 1),
        (WRITE, |file| file.set_index("slot_mapping", 0, 1 << 20)),
        (WRITE, |file| file.tensor("slot_mapping").2.fill(0)),
        (WRITE, |file| file.set("cache_format", "fp8_e4m3fnuz")),
        (WRITE, |file| file.set("block_size", "16")),
        (PAGED, |file| drop(file.tensors.remove("lse"))),
        (PAGED, |file| file.set("expected", "output,q")),
        (REL, |file| file.set("sofmax_scale", "0.5")),
        (REL, |file| file.tensor("q").0 = Dtype::U8),
        (REL, |file| file.tensor("k_cache").0 = Dtype::U8),
        (TOKEN, |file| {
            file.metadata.remove("expected");
            let output = file.tensors.remove("output").unwrap();
            file.tensors.insert("out".into(), output);
        }),
    ];
    let messages = damages.map(|(name, damage)| {
        let mut file = File::read(&vector(name));
        damage(&mut file);
        refusal(&file.save(), &RUN)
    });
    insta::assert_snapshot!(messages.concat());
}

#[test]
fn bad_files_and_arguments() {
    let folder = File::read(&vector(REL)).save();
    let mut messages = vec![
        refusal(&folder, &["run", "absent", "--device", "ref"]),
        refusal(&folder, &["run", "case", "case", "--out", "out"]),
        refusal(&folder, &["run", "case", "--out", "./case"]),
        refusal(&folder, &["run", "case", "--device", "ref", "--out", "absent/out"]),
        refusal(&folder, &["run", "case", "--device", "ref", "--target", "sm80"]),
        refusal(&folder, &["run", "case", "--device", "cpu", "--target", "sse"]),
        refusal(&folder, &["run", "case", "--device", "cpu", "--tuning", "case"]),
        refusal(&folder, &["run", "case", "--device", "cpu", "--client"]),
        refusal(&folder, &["bench", "--workloads", "P1,Z9"]),
        refusal(&folder, &["bench", "--json", "absent/out"]),
        refusal(&folder, &["bench", "--device", "ref"]),
    ];
    let whole = std::fs::read(folder.path().join("case")).unwrap();
    let (len, header) = (whole.len(), u64::from_le_bytes(*whole.first_chunk().unwrap()) as usize);
    let fnuz = String::from_utf8_lossy(&whole[8..8 + header]).replace("F8_E4M3", "F8_E4M3FNUZ");
    let fnuz = [&(fnuz.len() as u64).to_le_bytes(), fnuz.as_bytes(), &whole[8 + header..]].concat();
    for bytes in [&whole[..0], &whole[..100], &whole[..len - 1], b"a text file, not a case", &fnuz] {
        std::fs::write(folder.path().join("case"), bytes).unwrap();
        // The header's order, and so a column in it, varies from run to run.
        messages.push(refusal(&folder, &RUN).split(" at line").next().unwrap().trim_end().to_owned() + "\n");
    }
    insta::assert_snapshot!(messages.concat());
}

#[test]
fn a_case_means_the_same_as_python_writes_it() {
    let report = |file: &File| attn(file.save().path(), &["run", "case", "--device", "cpu"]);
    let mut file = File::read(&vector("dense_prefill_d96_mask_causal_g7"));
    let expected = report(&file);
    assert!(expected.0 == 0 && expected.1.contains("ok case"), "{expected:?}");
    for (key, value) in [("is_causal", "True"), ("use_mask", "true"), ("D", "96.0"), ("expected", "['O']")] {
        file.set(key, value);
    }
    let mask = file.tensor("mask");
    (mask.0, mask.2) = (Dtype::U8, mask.2.iter().map(|shown| 255 * shown).collect());
    assert_eq!(report(&file), expected);
    file.set("is_causal", "False");
    assert_eq!(report(&file).0, 1);
}

#[test]
fn an_output_has_the_type_that_is_expected() {
    let mut file = File::read(&vector(PAGED));
    let output = file.tensor("output");
    (output.0, output.2) =
        (Dtype::F32, output.2.chunks(2).flat_map(|bf16| [0, 0, bf16[0], bf16[1]]).collect());
    let folder = file.save();
    let (code, report, _) = attn(folder.path(), &["run", "case", "--device", "cpu", "--out", "out"]);
    assert!(code == 0 && report.contains("ok case: output within"), "{report}");
    assert_eq!(File::read(&folder.path().join("out")).tensor("output").0, Dtype::F32);
    file.tensor("output").2[..4].copy_from_slice(&9f32.to_le_bytes());
    assert_eq!(attn(file.save().path(), &["run", "case", "--device", "cpu"]).0, 1);
}

/// [`attn`] under the shell's `ulimit`. Ten seconds of processor time turn a hang into a failure.
#[cfg(target_os = "linux")]
fn limited(folder: &TempDir, limit: &str, arguments: &str) -> (Option<i32>, String, String) {
    let script = format!("ulimit -c 0; ulimit -t 10; ulimit {limit}; exec \"$0\" {arguments}");
    let mut shell = Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_attn")]).env("RAYON_NUM_THREADS", "2").current_dir(folder);
    let output = shell.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
#[cfg(target_os = "linux")]
fn huge_cases_end_quickly_and_later_cases_still_run() {
    use Dtype::{BF16, F32, I32};
    let attention = |q: &[usize], k: &[usize], value_size| {
        let v = [&k[..3], &[value_size]].concat();
        File::of_zeros("attention", &[("q", BF16, q), ("k", BF16, k), ("v", BF16, &v)])
    };
    let merge =
        |shape: &[usize]| File::of_zeros("merge", &[("outs", F32, shape), ("lses", F32, &shape[..3])]);
    let mut copy = File::of_zeros(
        "copy_pages",
        &[("target", BF16, &[4, 1 << 20, 1 << 20, 0]), ("from", I32, &[1]), ("to", I32, &[1])],
    );
    copy.set_index("to", 0, 1);
    let mut rope = attention(&[1 << 30, 4, 0], &[1, 1, 1, 64], 64);
    rope.tensors.insert("q_rope".into(), (BF16, vec![0, 4, 64], Vec::new()));
    for (file, complaint) in [
        (attention(&[0, 4, 64], &[1 << 28, 0, 2, 64], 64), ""),
        (copy, ""),
        (merge(&[2, 0, 1 << 16, 8]), ""),
        (merge(&[1 << 40, 0, 1, 8]), "outs: got 1099511627776 parts"),
        (attention(&[1 << 30, 4, 0], &[1, 1, 1, 64], 64), "head_size: got 0"),
        (attention(&[0, 4, 64], &[0, (1 << 28) + 1, 2, 64], 64), "tokens in a page of k: got 268435457"),
        (rope, "query tokens: got 1073741824"),
        (attention(&[1 << 21, 1, 8], &[1, 1, 1, 8], 512), "out of memory"),
        (attention(&[1 << 20, 1, 8], &[1, 1, 1, 8], 512), "out of memory"),
    ] {
        let folder = file.save();
        std::fs::copy(vector(WRITE), folder.path().join("sound")).unwrap();
        for device in ["cpu", "ref"] {
            let (code, report, cause) =
                limited(&folder, "-v 2000000", &format!("run case sound --device {device}"));
            let (expected, lines) = if complaint.is_empty() { (0, 0) } else { (2, 1) };
            assert_eq!((code, cause.lines().count()), (Some(expected), lines), "{complaint}: {cause}");
            assert!(cause.contains(complaint) && report.contains("ok sound"), "{complaint}: {cause}{report}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_lack_of_memory_is_an_error() {
    let page = &[1, 1 << 14, 1, 8][..];
    let mut repeats = File::of_zeros(
        "attention",
        &[
            ("q", Dtype::BF16, &[1, 1, 8]),
            ("k", Dtype::BF16, page),
            ("v", Dtype::BF16, page),
            ("page_table", Dtype::I32, &[1, 1 << 14]),
            ("kv_lens", Dtype::I32, &[1]),
        ],
    );
    repeats.set_index("kv_lens", 0, 1 << 28);
    let folder = repeats.save();
    std::fs::File::create(folder.path().join("sparse")).unwrap().set_len(1 << 32).unwrap();
    for arguments in [
        "run case --device ref",
        "run sparse --device cpu",
        "bench --device cpu --workloads 1x1x1048576",
        "tune --heads 8 --head-size 64 --page-size 100000000",
    ] {
        let (code, _, cause) = limited(&folder, "-v 2000000", arguments);
        assert!(code == Some(2) && cause.contains("out of memory") && cause.lines().count() == 1, "{cause}");
    }
}

#[test]
#[cfg(unix)]
fn no_input_is_overwritten() {
    let folder = File::read(&vector(WRITE)).save();
    let at = |name| folder.path().join(name);
    std::fs::write(at("table"), "{}").unwrap();
    let whole = std::fs::read(at("case")).unwrap();
    std::fs::write(at("other"), &whole[..whole.len() - 1]).unwrap();
    std::fs::hard_link(at("table"), at("hard")).unwrap();
    std::os::unix::fs::symlink("table", at("soft")).unwrap();
    std::os::unix::fs::symlink("other", at("link")).unwrap();
    let contents = || ["case", "other", "table"].map(|name| std::fs::read(at(name)).unwrap());
    let before = contents();
    for name in ["case", "other", "link", "table", "hard", "soft"] {
        for command in [&["run", "case", "--out", name][..], &["bench", "--json", name]] {
            let (code, _, complaint) = attn(folder.path(), &[command, &["--tuning", "table"]].concat());
            assert!(code == 2 && complaint.contains("would overwrite"), "{complaint}");
        }
    }
    assert!(contents() == before);
}

#[test]
#[cfg(target_os = "linux")]
fn a_log_that_takes_the_standard_output_is_kept() {
    let folder = File::read(&vector(WRITE)).save();
    std::fs::write(folder.path().join("log"), "earlier").unwrap();
    assert_eq!(limited(&folder, "-f unlimited", "run case --out /dev/stdout >> log").0, Some(2));
    assert_eq!(std::fs::read_to_string(folder.path().join("log")).unwrap(), "earlier");
}

#[test]
#[cfg(target_os = "linux")]
fn an_earlier_output_is_replaced_whole_or_not_at_all() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = File::read(&vector(WRITE)).save();
    let (link, real) = (folder.path().join("out"), folder.path().join("real"));
    symlink("real", &link).unwrap();
    assert_eq!(attn(folder.path(), &RUN).0, 0);
    let whole = std::fs::read(&real).unwrap();
    std::fs::set_permissions(&real, PermissionsExt::from_mode(0o600)).unwrap();

    // A signal ends the process in the middle of its write.
    assert_eq!(limited(&folder, "-f 1", &RUN.join(" ")).0, None);
    assert!(std::fs::read(&real).unwrap() == whole && std::fs::read_dir(&folder).unwrap().count() == 3);
    assert_eq!(attn(folder.path(), &RUN).0, 0);
    assert!(link.is_symlink() && real.metadata().unwrap().permissions().mode() & 0o777 == 0o600);
}

#[test]
fn a_batch_of_any_size_is_timed() {
    let folder = File::read(&vector(REL)).save();
    for name in [
        "0x1x8",
        "1x0x8",
        "1x9x8",
        "2x1x1048576",
        "1048576x1x1",
        "1x1048576x1048576",
        "4294967296x1x4294967296",
        "1x8",
        "1x1x8x8",
        "1xax8",
    ] {
        let complaint = refusal(&folder, &["bench", "--device", "cpu", "--workloads", name]);
        assert!(complaint.contains("requests x queries x keys"), "{complaint}");
    }
    let arguments = ["bench", "--device", "cpu", "--workloads", "3x5x37", "1x1x1", "--json", "times"];
    assert_eq!(attn(folder.path(), &arguments).0, 0);
    let times: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("times")).unwrap()).unwrap();
    assert_eq!([&times[0]["workload"], &times[1]["workload"]], ["3x5x37", "1x1x1"]);
}

#[test]
fn draws_follow_their_seed_and_can_be_named() {
    let folder = tempfile::tempdir().unwrap();
    let print = |arguments: &str| attn(folder.path(), &Vec::from_iter(arguments.split(' '))).1;
    let drawn = print("workloads --draw 2 --seed 9");
    assert_eq!(drawn, print("workloads draw-9-0 draw-9-1"));
    assert_ne!(drawn.replace("draw-9", "draw-8"), print("workloads --draw 2 --seed 8"));
    assert_eq!(attn(folder.path(), &["workloads", "draw-9"]).0, 2);
}

/// The scripts in `bench` read these keys.
#[test]
fn workloads_are_printed_as_json() {
    let folder = File::read(&vector(WRITE)).save();
    let (code, all, _) = attn(folder.path(), &["workloads"]);
    let all: serde_json::Value = serde_json::from_str(&all).unwrap();
    let main = all["workloads"].as_array().unwrap().iter().filter(|workload| workload["group"] == "main");
    assert_eq!((code, main.count()), (0, 18));
    assert!(refusal(&folder, &["workloads", "Z9"]).starts_with("attn: workload: got \"Z9\""));
    insta::assert_snapshot!(attn(folder.path(), &["workloads", "P1", "w1-fp8,K1-prefill", "2x3x40"]).1);
}

/// Holds with or without a GPU: the listing says which.
#[test]
fn a_device_is_used_exactly_if_it_is_listed() {
    let folder = File::read(&vector(WRITE)).save();
    let (code, listing, _) = attn(folder.path(), &["devices"]);
    assert!(code == 0 && listing.ends_with("ref: the f64 reference on the CPU\n"), "{listing}");
    for runtime in ["cuda", "hip"] {
        let arguments = ["run", "case", "--device", runtime];
        match listing.lines().find_map(|line| line.strip_prefix(&format!("{runtime}: "))) {
            Some(cause) => assert_eq!(refusal(&folder, &arguments), format!("attn: {cause}\n")),
            None => assert_eq!(attn(folder.path(), &arguments).0, 0),
        }
    }
}
