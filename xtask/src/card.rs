//! `cargo xtask amd-card`: all that we would like to know from a real card, in one file.

use crate::record::Record;
use crate::test::Ignored;
use crate::tools::CARGO_GFX950;
use crate::{RELEASE, target_dir};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::path::Path;
use xshell::{Shell, cmd};

/// Each peer of `bench/compare.py`, the package that it needs, and Python that succeeds where that can run.
const PEERS: [(&str, &str, &str); 2] = [
    ("sdpa", "torch", "import torch; assert torch.version.hip; print(torch.__version__)"),
    (
        "aiter",
        "aiter",
        "import aiter, importlib.metadata as m; print([d.version for d in m.distributions(name='amd-aiter')])",
    ),
];

#[derive(clap::Args)]
pub struct Args {
    /// The Python that has PyTorch for ROCm, and perhaps AITER.
    #[arg(long, default_value = "python3")]
    python: String,
    /// Tune and time only these.
    #[arg(long, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    workloads: Vec<String>,
    /// Run only the tests whose names contain one of these.
    #[arg(long, num_args = 1.., value_name = "FILTER")]
    tests: Vec<String>,
}

struct Visit<'a> {
    sh: &'a Shell,
    args: &'a Args,
    /// Cargo as it is, and for a CubeCL client.
    cargos: [&'a str; 2],
    /// Cargo's target folder.
    folder: &'a Path,
}

/// What a step left, even one that failed midway.
fn left_in(sh: &Shell, path: &Path) -> Value {
    sh.read_file(path).ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

impl Visit<'_> {
    fn run(&self) -> Result<()> {
        let path = self.sh.create_dir(self.folder)?.join("amd-card.json");
        let mut record = Record::new(&path);
        if let Some(target) = self.start(&mut record)? {
            self.test(&mut record, &target)?;
            self.time(&mut record)?;
        }
        let (failures, path) = (record.failures().join(", "), path.display());
        ensure!(failures.is_empty(), "these steps failed: {failures}. Please send us {path} all the same");
        eprintln!("Every step passed. Please send us {path}");
        Ok(())
    }

    /// Notes the versions, builds, and gives the card's target if it has one.
    fn start(&self, record: &mut Record) -> Result<Option<String>> {
        let (sh, python, cargo, build) = (self.sh, &self.args.python, self.cargos[0], RELEASE);
        let mut versions = json!({});
        let questions = [
            ("attn", cmd!(sh, "git describe --always --dirty")),
            ("cargo", cmd!(sh, "{cargo} --version")),
            ("hip", cmd!(sh, "hipconfig --version")),
            ("system", cmd!(sh, "uname -srm")),
        ];
        let packages = PEERS.map(|(_, package, probe)| (package, cmd!(sh, "{python} -c {probe}")));
        for (name, question) in questions.into_iter().chain(packages) {
            let answer = question.quiet().ignore_stderr().read().ok();
            versions[name] = json!(answer.as_ref().map(|text| text.lines().last().unwrap_or_default()));
        }
        record.set("versions", versions)?;
        if !record.step("build", cmd!(sh, "{cargo} build {build...}"))? {
            return Ok(None);
        }
        let (attn, vector) =
            (self.folder.join("release/attn"), "tests/vectors/paged_prefill_ragged.safetensors");
        let listing = record.read("devices", cmd!(sh, "{attn} devices"))?.unwrap_or_default();
        let device = listing.lines().find_map(|line| line.strip_prefix("hip 0: "));
        record.set("device", json!(device))?;
        // A card that runs nothing says so before the long steps.
        record.step("first kernel", cmd!(sh, "{attn} run --device hip {vector}"))?;
        let target = device.and_then(|line| line.split_once("target ")?.1.split([' ', ',']).next());
        Ok(target.map(str::to_owned))
    }

    fn test(&self, record: &mut Record, target: &str) -> Result<bool> {
        let (environment, filters) = (vec!["ATTN_TEST_FULL=1".into()], &self.args.tests);
        let tests = Ignored { cargo: self.cargos[1], build: RELEASE, environment, filters };
        record.step("tests", tests.command(self.sh, &["hip_portable", &format!("hip_{target}")], &[]))
    }

    fn time(&self, record: &mut Record) -> Result<()> {
        let (sh, python, attn) = (self.sh, &self.args.python, self.folder.join("release/attn"));
        let parts = sh.create_dir(self.folder.join("amd-card"))?;
        let (table, results) = (parts.join("tuning.json"), parts.join("results.json"));
        let names = &self.args.workloads;
        let chosen = &if names.is_empty() { vec![] } else { [&["--workloads".into()], &names[..]].concat() };

        let is_tuned =
            record.step("tuning", cmd!(sh, "{attn} tune --device hip --table {table} {chosen...}"))?;
        record.set("tuning", left_in(sh, &table))?;
        record.set("times_are_tuned", json!(is_tuned))?;
        let tuning = &if is_tuned { vec![Path::new("--tuning"), &table] } else { vec![] };
        let timed = |record: &mut Record, name: &str, command: xshell::Cmd| {
            sh.remove_path(&results)?;
            record.step(name, command.args(tuning).args(chosen).arg("--json").arg(&results))?;
            record.set(name, left_in(sh, &results))
        };
        timed(record, "times", cmd!(sh, "{attn} bench --device hip --rounds 3"))?;
        // A process for each, so that one's crash leaves the other's times.
        for (peer, package, _) in PEERS {
            if !record.get("versions")[package].is_null() {
                let race = cmd!(sh, "{python} bench/compare.py --attn {attn} --device hip --peers {peer}");
                timed(record, &format!("race_{peer}"), race)?;
            }
        }
        Ok(())
    }
}

pub fn card(sh: &Shell, args: &Args) -> Result<()> {
    Visit { sh, args, cargos: ["cargo", CARGO_GFX950], folder: &target_dir() }.run()
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICES: &str = "devices) echo 'hip 0: a card (gfx942, 304 multiprocessors), target gfx942';;";
    /// Writes its arguments, as JSON, to the file that the last of them names.
    const LEAVE: &str = r#"echo "[\"$*\"]" > "${@: -1}""#;

    /// The outcome and the file, with these stand-ins: cases on the first argument of cargo, `attn` and Python.
    fn visit(cases: [&str; 3]) -> (Result<()>, Value) {
        let sh = Shell::new().unwrap();
        let folder = sh.create_temp_dir().unwrap();
        let programs = ["cargo", "release/attn", "python"].map(|name| folder.path().join(name));
        for (program, cases) in programs.iter().zip(cases) {
            // Written by a child: a file that this process had open could be busy in another thread's fork.
            let script = format!("#!/usr/bin/env bash\ncase $1 in {cases} *) echo \"$*\";; esac\n");
            cmd!(sh, "install -D /dev/stdin {program}").stdin(script).quiet().run().unwrap();
        }
        let [cargo, _, python] = programs.each_ref().map(|program| program.to_str().unwrap());
        let args = Args { python: python.into(), workloads: vec![], tests: vec![] };
        let outcome = Visit { sh: &sh, args: &args, cargos: [cargo; 2], folder: folder.path() }.run();
        (outcome, left_in(&sh, &folder.path().join("amd-card.json")))
    }

    fn step<'a>(file: &'a Value, name: &str) -> &'a Value {
        file["steps"].as_array().unwrap().iter().find(|step| step["name"] == name).unwrap_or(&Value::Null)
    }

    #[test]
    fn one_file_has_every_result() {
        let attn = format!("{DEVICES} tune|bench) {LEAVE};;");
        let (outcome, file) = visit(["", &attn, &format!("-c) echo 2.9;; bench/*) {LEAVE};;")]);
        assert!(outcome.is_ok() && file["versions"]["aiter"] == "2.9", "{file:#}");
        let tests = step(&file, "tests")["output"].to_string();
        assert!(tests.contains("--skip hip_gfx950") && !tests.contains("--skip hip_gfx942"), "{tests}");
        for (field, arguments) in [
            ("device", "a card"),
            ("tuning", "--table"),
            ("times", "--rounds 3 --tuning"),
            ("race_sdpa", "--peers sdpa --tuning"),
            ("race_aiter", "--peers aiter --tuning"),
        ] {
            assert!(file[field].to_string().contains(arguments), "{field} in {file:#}");
        }
    }

    #[test]
    fn failed_steps_are_recorded_and_the_rest_still_run() {
        let attn = format!("{DEVICES} tune) exit 2;; bench) {LEAVE}; exit 1;;");
        let python = "-c) [[ $2 = *torch* ]];; bench/*) kill -KILL $$;;";
        let (outcome, file) = visit(["test) echo 'one failed' >&2; exit 101;;", &attn, python]);
        assert!(outcome.unwrap_err().to_string().contains("failed: tests, tuning, times, race_sdpa."));
        assert_eq!(step(&file, "tests")["output"], json!(["one failed"]));
        assert!(file["times"].is_array() && !file["times"].to_string().contains("--tuning"), "{file:#}");
        assert!(file["race_sdpa"].is_null() && step(&file, "race_aiter").is_null(), "{file:#}");
    }

    #[test]
    fn a_host_that_cannot_build_or_has_no_card_still_gets_a_file() {
        for (cases, failed) in
            [(["build) exit 101;;", "", ""], "build"), (["", "run) exit 2;;", ""], "first kernel")]
        {
            let (outcome, file) = visit(cases);
            assert!(
                outcome.is_err() && step(&file, failed)["outcome"].to_string().contains("failed"),
                "{file:#}"
            );
            assert!(file["versions"]["system"].is_string() && step(&file, "tests").is_null(), "{file:#}");
        }
    }
}
