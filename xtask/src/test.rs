//! `cargo xtask test`.

use crate::tools::{self, CARGO_GFX950};
use crate::{TESTED, install, packages, python, target_dir};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use std::sync::Mutex;
use std::time::Instant;
use xshell::{Cmd, Shell, cmd};

/// What the name of an ignored test may say that it needs.
const NEEDS: [&str; 15] = [
    "cuda_",
    "cpu_avx512f",
    "cpu_avx512_bf16",
    "cpu_amx",
    "cpu_arm_bf16",
    "unpatched_",
    "toolkit_",
    "emulator_",
    "hip_portable",
    "hip_gfx950",
    "hip_gfx942",
    "hip_rdna",
    "wgpu_",
    "spirv_",
    "hub_",
];
/// Software Vulkan takes minutes to compile the kernels of these.
const SLOW_ON_VULKAN: [&str; 16] = [
    "extremes::",
    "forms::",
    "fp8_products::",
    "hard_cases::",
    "::token_decode",
    "sparse::wgpu_portable::lists",
    "sparse::wgpu_portable::groups",
    "sparse::wgpu_portable::layer",
    "random::wgpu",
    "invariance::wgpu",
    "shards::wgpu",
    "models::wgpu",
    "trees::wgpu",
    "single_precision::",
    "wgpu_portable::dense_prefill",
    "wgpu_portable::rel_decode",
];
/// Three quarters of the random attention. Only a full run on the emulator has time for them.
const LATER_SHARDS: [&str; 6] =
    ["::attention_2", "::attention_3", "::attention_4", "::attention_5", "::attention_6", "::attention_7"];
/// Software Vulkan takes a quarter of an hour to compile the random attention in f32.
const SLOWEST_ON_VULKAN: &str = "::throughout";
/// What runs on software Vulkan's cooperative matrices, unless there are filters. A default run has only the first two.
const SPIRV_IN_FULL: [&str; 7] = [
    "spirv_each_class",
    "spirv_matrices",
    "spirv_random",
    "::paged_prefill",
    "::mla_cache_write",
    "::lists_0",
    "::indexer",
];
/// Features are written once, so a default run tries most on only one target: these on the emulated portable one.
const PORTABLE_SAMPLE: [&str; 5] =
    ["::attention_0", "tile_classes::hip_portable::bf16", "invariance::", "shards::", "trees::"];
/// What a default run leaves to that target on gfx950, or has no time for.
const NOT_ON_GFX950: [&str; 16] = [
    "invariance::",
    "shards::",
    "trees::",
    "extremes::",
    "forms::",
    "models::",
    "tuning::",
    "::attention_1",
    "::f16",
    "::lists_1",
    "::lists_2",
    "::lists_3",
    "::lists_with",
    "::needle",
    "::throughout",
    "::waves",
];
/// What a full run on an emulated AMD chip runs apart from the rest.
const LARGE_MODULES: [&str; 5] = ["extremes::", "forms::", "random::", "sparse::", "tile_classes::"];
/// All that a default run has time for on a third emulated target.
const GFX942_SAMPLE: [&str; 2] = ["vectors::hip_gfx942::paged_prefill", "vectors::hip_gfx942::token_decode"];
/// What runs on each RDNA, unless there are filters. A default run has only the first.
const RDNA_IN_FULL: [&str; 8] = [
    "vectors::hip_rdna::paged_prefill",
    "::rel_decode",
    "tile_classes::hip_rdna::bf16",
    "::attention_0",
    "::fused_writes",
    "::lists_0",
    "::indexer",
    "::layer",
];
/// What runs on the emulated H100, unless there are filters: by default, and in a full run.
const CUDA_SAMPLE: [&str; 2] = ["vectors::cuda_hopper::paged_prefill", "vectors::cuda_sm80::paged_prefill"];
const CUDA_IN_FULL: [&str; 5] = ["vectors::", "forms::", "sparse::", "random::cuda_hopper", "tile_classes::"];
/// Tests of CUDA whose sizes only a card can afford, or which need more of it than the emulator has.
const CUDA_ON_A_CARD: [&str; 8] = [
    "extremes::",
    "streams::",
    "failures::",
    "::chain",
    "::needle",
    "cuda_offsets",
    "cuda_slices",
    "cuda_three_warpgroups",
];

/// What a full run also runs from gfx950 machine code, unless it is given filters.
const INTERPRETED: [&str; 2] = ["vectors::", "tile_classes::"];

/// The stages that run together. Most keep only one core busy, and each can take 10 GB.
const STAGES_AT_ONCE: usize = 2;

#[derive(Clone, Copy)]
enum Emulated {
    Gfx950,
    Portable,
    Gfx942,
}

/// A way to run ignored tests.
#[derive(Clone)]
pub struct Ignored<'a> {
    pub cargo: &'a str,
    pub build: &'a [&'a str],
    pub environment: Vec<String>,
    pub filters: &'a [String],
}

impl Ignored<'_> {
    /// Runs those that need no more than `available`.
    pub fn run(&self, sh: &Shell, available: &[&str], skipped: &[&str]) -> Result<()> {
        Ok(self.command(sh, available, skipped).quiet().run()?)
    }

    pub fn command<'s>(&self, sh: &'s Shell, available: &[&str], skipped: &[&str]) -> Cmd<'s> {
        let Self { cargo, build, filters, .. } = *self;
        let missing = NEEDS.iter().filter(|need| !available.contains(need));
        let skips = missing.chain(skipped).flat_map(|name| ["--skip", name]);
        let runner = tools::runner(&self.environment);
        cmd!(
            sh,
            "{cargo} test {build...} --tests --no-fail-fast --config {runner} -- --ignored {skips...} {filters...}"
        )
    }

    /// A CubeCL runtime has one thread, and an emulator one chip, so each emulated target gets a process.
    fn emulate(&self, sh: &Shell, target: Emulated, full: bool) -> Result<()> {
        let (tests, need) = match target {
            Emulated::Gfx950 => (self.clone(), "hip_gfx950"),
            Emulated::Portable => (self.clone(), "hip_portable"),
            Emulated::Gfx942 => (self.with("ATTN_EMULATOR_CHIP=gfx942"), "hip_gfx942"),
        };
        match target {
            _ if !self.filters.is_empty() => tests.run(sh, &[need], &[]),
            _ if full => {
                tests.run(sh, &[need], &LARGE_MODULES).and(tests.run_apart(sh, &LARGE_MODULES, need, &[]))
            }
            Emulated::Gfx942 => tests.or_else(&GFX942_SAMPLE.map(String::from)).run(sh, &[need], &[]),
            Emulated::Portable => tests.or_else(&PORTABLE_SAMPLE.map(String::from)).run(sh, &[need], &[]),
            Emulated::Gfx950 => tests.run(sh, &[need], &[&LATER_SHARDS[..], &NOT_ON_GFX950].concat()),
        }
    }

    /// Gives each filter a process. CubeCL keeps a pool of memory for each test's thread, and on the emulator those fill the host.
    fn run_apart(&self, sh: &Shell, filters: &[&str], need: &str, skipped: &[&str]) -> Result<()> {
        let run = |filter: &&str| self.or_else(&[filter.to_string()]).run(sh, &[need], skipped);
        Vec::from_iter(filters.iter().map(run)).into_iter().collect()
    }

    fn emulate_rdna(&self, sh: &Shell, full: bool) -> Result<()> {
        let chosen = Vec::from_iter(RDNA_IN_FULL.map(String::from).into_iter().take(if full {
            usize::MAX
        } else {
            1
        }));
        let on = |chip| {
            self.or_else(&chosen).with(&format!("ATTN_EMULATOR_CHIP={chip}")).run(sh, &["hip_rdna"], &[])
        };
        on("gfx1100").and(on("gfx1201"))
    }

    /// On a Mesa that has cooperative matrices. Debian 12's also crashes on the SPIR-V of Burn's own kernels.
    fn on_new_vulkan(&self) -> Self {
        Self { environment: [&self.environment[..], &tools::new_vulkan()].concat(), ..self.clone() }
    }

    fn multiply_matrices(&self, sh: &Shell, full: bool) -> Result<()> {
        let chosen = SPIRV_IN_FULL.map(String::from);
        let tests = self.or_else(&chosen[..if full { chosen.len() } else { 2 }]);
        tests.on_new_vulkan().run(sh, &["spirv_"], &["spirv_subgroups"])
    }

    fn with(&self, variable: &str) -> Self {
        Self { environment: [&self.environment[..], &[variable.into()]].concat(), ..self.clone() }
    }

    fn emulate_cuda(&self, sh: &Shell, full: bool) -> Result<()> {
        let mut tests = self.clone();
        tests.environment.extend(tools::emulated_cuda(sh)?);
        if full && self.filters.is_empty() {
            return tests.run_apart(sh, &CUDA_IN_FULL, "cuda_", &CUDA_ON_A_CARD);
        }
        tests.or_else(&CUDA_SAMPLE.map(String::from)).run(sh, &["cuda_"], &CUDA_ON_A_CARD)
    }

    /// These filters, unless it has some.
    fn or_else<'f>(&'f self, filters: &'f [String]) -> Ignored<'f> {
        Ignored { filters: if self.filters.is_empty() { filters } else { self.filters }, ..self.clone() }
    }

    fn interpret(&self, sh: &Shell) -> Result<()> {
        let chosen = INTERPRETED.map(String::from);
        self.or_else(&chosen).with("ATTN_EMULATOR_MACHINE_CODE=1").run(sh, &["hip_gfx950"], &[])
    }
}

/// The names of those that this processor can run, and of the others.
fn processor_tests(sh: &Shell) -> (Vec<&'static str>, Vec<&'static str>) {
    let flags = sh.read_file("/proc/cpuinfo").unwrap_or_default();
    let needs = [
        ("cpu_avx512f", " avx512vl"),
        ("cpu_avx512_bf16", " avx512_bf16"),
        ("cpu_amx", " amx_bf16"),
        ("cpu_arm_bf16", " bf16"),
    ];
    let chosen = |can_run| {
        Vec::from_iter(needs.iter().filter(|need| flags.contains(need.1) == can_run).map(|need| need.0))
    };
    (chosen(true), chosen(false))
}

/// A part of the tests. The long ones start first.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, ValueEnum)]
pub enum Stage {
    Gfx950,
    Plain,
    Toolkits,
    Portable,
    Vulkan,
    Coopmat,
    Gfx942,
    Rdna,
    Nvidia,
    Python,
    // From here on, only in a full run.
    Reversed,
    Installs,
    Interpreted,
    Unfused,
}

impl Stage {
    fn run(self, sh: &Shell, tests: &Ignored, full: bool) -> Result<()> {
        let Ignored { cargo, build, filters, .. } = *tests;
        let runner = tools::runner(&tests.environment);
        match self {
            Self::Plain => {
                let plain = cmd!(sh, "{cargo} test {build...} --no-fail-fast -- {filters...}");
                plain.envs(full.then_some(("ATTN_TEST_FULL", "1"))).run()?;
                let unpatched = cmd!(
                    sh,
                    "cargo test {build...} --test hip_client --config {runner} -- --ignored unpatched_"
                );
                Ok(unpatched.quiet().run()?)
            }
            Self::Vulkan if !filters.is_empty() => tests.on_new_vulkan().run(sh, &["wgpu_", "hub_"], &[]),
            Self::Vulkan if full => tests.on_new_vulkan().run(
                sh,
                &["wgpu_", "hub_"],
                &[&LATER_SHARDS[..], &[SLOWEST_ON_VULKAN]].concat(),
            ),
            Self::Vulkan => tests.on_new_vulkan().run(sh, &["wgpu_"], &SLOW_ON_VULKAN),
            Self::Toolkits => {
                tests.run(sh, &[&["toolkit_", "emulator_"], &processor_tests(sh).0[..]].concat(), &[])
            }
            Self::Gfx950 if filters.is_empty() => {
                let example = cmd!(sh, "env")
                    .args(&tests.environment)
                    .arg(target_dir().join("debug/examples/documents"));
                tests.emulate(sh, Emulated::Gfx950, full).and_then(|()| Ok(example.quiet().run()?))
            }
            Self::Gfx950 => tests.emulate(sh, Emulated::Gfx950, full),
            Self::Portable => tests.emulate(sh, Emulated::Portable, full),
            Self::Gfx942 => tests.emulate(sh, Emulated::Gfx942, full),
            Self::Coopmat => tests.multiply_matrices(sh, full),
            Self::Rdna => tests.emulate_rdna(sh, full),
            Self::Nvidia => tests.emulate_cuda(sh, full),
            Self::Python => python::test(sh, &tools::rocm_environment()?, full),
            Self::Interpreted => tests.interpret(sh),
            Self::Reversed => {
                let tests = tests.with("ATTN_EMULATOR_REVERSE=1");
                let targets = [Emulated::Gfx950, Emulated::Portable, Emulated::Gfx942];
                targets.map(|target| tests.emulate(sh, target, full)).into_iter().collect()
            }
            Self::Unfused => {
                let unfused = ["--locked", "-p", "attn-burn", "--no-default-features", "--features", "wgpu"];
                Ignored { build: &unfused, ..tests.clone() }.run(sh, &["wgpu_"], &[])
            }
            Self::Installs => install::all(sh, &runner),
        }
    }
}

/// Gives those that failed.
fn run_stages(sh: &Shell, stages: &[Stage], tests: &Ignored, full: bool) -> Vec<Stage> {
    let waiting = Mutex::new(stages.iter().copied());
    let next = || waiting.lock().expect("taking a stage does not panic").next();
    let fails = |stage: Stage, sh: &Shell| {
        let (start, result) = (Instant::now(), stage.run(sh, tests, full));
        let outcome = result.as_ref().map_or_else(|error| format!("failed ({error})"), |()| "passed".into());
        eprintln!("Stage {stage:?} {outcome} in {} s.", start.elapsed().as_secs());
        result.is_err()
    };
    std::thread::scope(|scope| {
        let workers = [(); STAGES_AT_ONCE].map(|()| {
            let sh = sh.clone();
            scope.spawn(move || Vec::from_iter(std::iter::from_fn(next).filter(|stage| fails(*stage, &sh))))
        });
        workers.into_iter().flat_map(|worker| worker.join().expect("a stage does not panic")).collect()
    })
}

/// Runs the `chosen` stages, or else all that suit. One that fails does not stop the others.
pub fn test(sh: &Shell, full: bool, chosen: &[Stage], filters: &[String]) -> Result<()> {
    let suits = |stage: &Stage| {
        if *stage == Stage::Python { filters.is_empty() } else { full || *stage < Stage::Python }
    };
    let stages = match chosen {
        [] => Stage::value_variants().iter().copied().filter(suits).collect(),
        _ => chosen.to_vec(),
    };
    let needed = [tools::CUDA, tools::OLDEST_NVRTC, tools::CLANG, tools::NEW_VULKAN];
    let pytorch = stages.contains(&Stage::Python).then_some(tools::PYTORCH);
    let old_vulkan = stages.iter().any(|stage| *stage > Stage::Python).then_some(tools::VULKAN);
    let missing = packages::agree(sh, needed.iter().chain(&pytorch).chain(&old_vulkan))?;
    let (cargo, build) = (CARGO_GFX950, TESTED);
    let mut environment = std::thread::scope(|scope| {
        let other = sh.clone();
        let installed = scope.spawn(move || packages::install(&other, &missing));
        let environment = [tools::cuda_toolkit(), tools::emulated_rocm(sh)?, tools::vulkan()].concat();
        cmd!(sh, "{cargo} build {build...} --all-targets").run()?;
        installed.join().expect("installing does not panic").map(|()| environment)
    })?;
    environment.extend(full.then(|| "ATTN_TEST_FULL=1".into()));

    let failed = run_stages(sh, &stages, &Ignored { cargo, build, environment, filters }, full);
    eprintln!("No test ran on an NVIDIA GPU, and only some cuda_* on the emulator: see `cargo xtask pack`.");
    for name in processor_tests(sh).1 {
        eprintln!(
            "The tests named {name}* need such hardware and did not run: see `cargo xtask pack` and `qemu`."
        );
    }
    ensure!(failed.is_empty(), "these stages failed: {failed:?}");
    Ok(())
}
