//! The NVIDIA kernels through NVRTC and ptxas.

use super::{folder, kernels, outline, run, workloads};
use crate::generate;
use crate::support::{described, is_full_run};
use attn_kernels::{Dialect, Kernel};
use attn_launch::{Chip, Target};
use rayon::prelude::*;
use std::path::PathBuf;

/// What a default run compiles for the first chip of a target, and any run for the portable one.
const SAMPLE: [&str; 5] = ["P1", "D3", "M1", "W1-fp8", "seed0"];
/// Hopper's kernels differ more with the shape, and more of them are near the limit of registers.
const HOPPER_SAMPLE: [&str; 12] =
    ["P1", "P2", "P4", "P5", "P7", "D1", "D6", "M1", "W1-fp8", "A-decode-128-128", "seed0", "seed0-write"];

fn tool(name: &str, arguments: &[&str]) -> String {
    let toolkit = PathBuf::from(std::env::var_os("CUDA_PATH").expect("CUDA_PATH names the toolkit"));
    run(toolkit.join("bin").join(name), arguments)
}

/// ptxas's report and the machine code.
fn compile(name: &str, kernel: &Kernel, architecture: &str) -> (String, String) {
    let scratch = tempfile::tempdir().unwrap();
    let path = |extension| format!("{}/{name}.{architecture}.{extension}", folder(&scratch).display());
    let source = kernel.source(Dialect::Cuda).unwrap();
    if let Kernel::Attend(bp) = kernel {
        assert!(
            source.shared_bytes <= bp.block().shared_bytes() as usize,
            "{name} takes more shared memory than planned"
        );
    }
    std::fs::write(path("cu"), &source.text).unwrap();
    let options = vec![format!("--gpu-architecture={}", architecture.replace("sm", "compute"))];
    let ptx = cudarc::nvrtc::compile_ptx_with_opts(
        source.text,
        cudarc::nvrtc::CompileOptions { options, ..Default::default() },
    );
    std::fs::write(path("ptx"), ptx.unwrap_or_else(|error| panic!("{name}: {error}")).to_src()).unwrap();
    let report = tool("ptxas", &["-v", "-arch", architecture, &path("ptx"), "-o", &path("cubin")]);
    let sass = tool("nvdisasm", &["-c", &path("cubin")]);
    std::fs::write(path("sass"), format!("{report}{sass}")).unwrap();
    (report, sass)
}

/// What is wrong with a kernel's machine code. Only the benchmark's shapes must be free of spills.
fn faults(name: &str, kernel: &Kernel, architecture: &str, target: Target) -> Vec<String> {
    let (report, sass) = compile(name, kernel, architecture);
    let mut required = Vec::from_iter(kernel.may_start_early().then_some("ACQBULK"));
    if let Kernel::Attend(bp) = kernel
        && target != Target::Portable
    {
        required.push(if target == Target::Hopper {
            if bp.problem.fp8_products { "QGMMA" } else { "HGMMA" }
        } else {
            "HMMA"
        });
        required.extend(bp.problem.tma_keys.map(|_| "UTMALDG"));
        let copies_late = !bp.problem.query_type.is_fp8() || bp.problem.tma_keys.is_none();
        required.extend((copies_late && !bp.problem.is_loose()).then_some("LDGSTS"));
    }
    let mut faults: Vec<_> =
        required.iter().filter(|op| !sass.contains(*op)).map(|op| format!("no {op}")).collect();
    let early = sass.split_once("ACQBULK").filter(|_| matches!(kernel, Kernel::Write(_)));
    if early
        .is_some_and(|(code, _)| code.lines().any(|line| line.contains(" LDG") && !line.contains("STRONG")))
    {
        faults.push("a load before the previous kernel has ended".into());
    }
    let spills = !report.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    // Serialised `wgmma` and an ignored `setmaxnreg` are both reported as a loss of performance.
    if (spills && !name.starts_with("seed"))
        || report.contains("Performance Loss")
        || report.contains("serialized")
    {
        faults.push(report);
    }
    faults.into_iter().map(|fault| format!("{name} for {architecture}: {fault}")).collect()
}

fn assert_sound(device: &str, target: Target, sample: &[&str]) {
    let gpu = described(device).with_target(target).unwrap();
    let Chip::Nvidia(capability) = gpu.device().chip else { panic!("{device} is not NVIDIA's") };
    let architecture = format!("sm_{capability}{}", if capability == 90 { "a" } else { "" });
    let are_named = std::env::var_os("ATTN_TEST_WORKLOADS").is_some();
    let seeds = 0..if are_named { 0 } else { 24 };
    let writes = seeds.clone().map(|seed| outline(format!("seed{seed}-write"), generate::write(seed)));
    let random = seeds.map(|seed| outline(format!("seed{seed}"), generate::attention(seed)));
    let calls = workloads(sample).chain(random).chain(writes);
    let is_sampled = !are_named && (target == Target::Portable || !is_full_run());
    let kernels = kernels(&gpu, calls.filter(|call| !is_sampled || sample.contains(&&*call.0)));
    let faults: Vec<_> =
        kernels.par_iter().flat_map(|(name, kernel)| faults(name, kernel, &architecture, target)).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

macro_rules! architectures {
    ($($name:ident = $device:literal, $target:ident, $sample:expr;)*) => {$(
        #[test]
        #[ignore = "needs NVRTC and ptxas: cargo xtask test"]
        fn $name() {
            assert_sound($device, Target::$target, &$sample);
        }
    )*};
}

architectures! {
    toolkit_sm_80 = "A100", Sm80, SAMPLE;
    toolkit_sm_89 = "RTX 4090", Sm80, ["D6"];
    toolkit_sm_90a = "H100", Hopper, HOPPER_SAMPLE;
    toolkit_portable = "RTX 4090", Portable, SAMPLE;
    toolkit_sm_120 = "RTX 5090", Sm80, ["P1"];
}
