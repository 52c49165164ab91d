//! The one check that every case goes through.

use crate::custom::{Stripes, stripes};
use attn_cases::{Case, CaseFile, Comparison, Operation};
use attn_launch::{Attention, Chip, DType, DeviceInfo, DryRun, Executor, Gpu, Matrices, Status};
use attn_ref::number::{byte_offset, decode};
use attn_ref::{Oracle, rounding};
use cubecl::client::{Client, Graph};
use cubecl::server::Handle;
use std::path::PathBuf;

/// Whether `cargo xtask test --full`, or a GPU host, asks for everything instead of a fixed sample.
pub fn is_full_run() -> bool {
    std::env::var_os("ATTN_TEST_FULL").is_some()
}

/// The vectors whose names start with `prefix`, from the working directory: the package, or a pack.
pub fn vectors(prefix: &str) -> Vec<(String, CaseFile)> {
    let mut paths: Vec<PathBuf> =
        std::fs::read_dir("vectors").unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    paths.sort();
    let named = paths.iter().map(|path| (path.file_stem().unwrap().to_str().unwrap().to_owned(), path));
    let found: Vec<_> = named
        .filter(|(name, _)| name.starts_with(prefix))
        .map(|(name, path)| (name, CaseFile::parse(&std::fs::read(path).unwrap()).unwrap()))
        .collect();
    assert!(!found.is_empty(), "no vector starts with {prefix:?}");
    found
}

#[track_caller]
pub fn assert_reproduces(name: &str, file: &CaseFile, results: &[Vec<u8>]) {
    let comparisons = file.compare(results);
    assert_eq!(comparisons.len(), file.outputs.len(), "{name} lacks an expected tensor");
    for (output, comparison) in comparisons {
        assert!(comparison.passed(), "{name}: {output}: {comparison}");
    }
}

/// Compares whole buffers, so that a write outside a tensor is a mismatch too.
#[track_caller]
pub fn assert_matches(name: &str, case: &Case, got: &[Vec<u8>], expected: &[Vec<u8>]) {
    for (nth, (output, got)) in case.operation.outputs().into_iter().zip(got).enumerate() {
        let comparison = Comparison::new(&case.operation, nth, got, &expected[nth]);
        assert!(comparison.passed(), "{name}: {comparison}\nin {output:?}\nof {:?}", case.operation);
    }
}

/// [`Operation::launch`], with [`Stripes`] if there are extras.
pub fn launch<E: Executor>(
    operation: &Operation,
    gpu: &Gpu<E>,
    buffers: &[E::Buffer],
    workspace: impl FnOnce(usize) -> E::Buffer,
) {
    let launched = || {
        if let Operation::Index(index) = operation {
            let index = index.map(|id| &buffers[*id]);
            return gpu.index(&index, &mut workspace(gpu.index_workspace_bytes(&index)?));
        }
        let Operation::Attend { config, batch, operands } = operation else {
            return operation.launch(gpu, buffers);
        };
        let (batch, operands) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
        let mut attention = Attention::new(gpu, config.clone())?;
        if !operands.extras.is_empty() {
            attention = attention.with_score::<Stripes>();
        }
        let mut workspace = workspace(attention.workspace_bytes(&batch)?);
        attention.run(&attention.plan(&batch, &mut workspace)?, &operands)
    };
    launched().unwrap_or_else(|error| panic!("{error}\nin {operation:?}"));
}

/// Lends `body` the oracle of a case of attention.
fn with_oracle<T>(case: &Case, body: impl FnOnce(Oracle) -> T) -> Option<T> {
    let Operation::Attend { config, batch, operands } = &case.operation else { return None };
    let operands = operands.map(|id| case.bytes(id));
    let score = |score, pair| stripes(score, pair, &operands.extras);
    let oracle = Oracle::new(config, batch.map(|id| case.bytes(id)), operands.clone()).unwrap();
    Some(body(if operands.extras.is_empty() { oracle } else { oracle.with_score(&score) }))
}

pub fn reference(case: &Case) -> Vec<Vec<u8>> {
    match with_oracle(case, |oracle| oracle.outputs()) {
        Some((out, lse)) => [out].into_iter().chain(lse).collect(),
        None => case.reference().unwrap(),
    }
}

/// NaN and the infinities are close only to themselves.
pub fn is_close(got: f64, expected: f64, tolerance: f64) -> bool {
    got == expected
        || (got.is_nan() && expected.is_nan())
        || (expected.is_finite() && (got - expected).abs() <= tolerance)
}

/// Holds each result of attention to the bound that follows from the contract's roundings.
#[track_caller]
pub fn assert_within_bound(name: &str, case: &Case, results: &[Vec<u8>]) {
    assert_within_bound_if(false, name, case, results);
}

/// The same, on a target that `splits_f32` or not.
#[track_caller]
pub fn assert_within_bound_if(splits_f32: bool, name: &str, case: &Case, results: &[Vec<u8>]) {
    let outputs = case.operation.outputs();
    let check = |output: usize, at: &[usize], exact: f64, slack: f64| {
        let dtype = outputs[output].dtype;
        let got = decode(dtype, &results[output][byte_offset(outputs[output], at)..]);
        let last_place = if dtype == DType::F16 { 0.5f64.powi(24) } else { 0.0 };
        let bound = slack + (rounding(dtype) * (exact.abs() + slack)).max(last_place);
        let overflows = got.is_infinite() && got == f64::from(exact as f32);
        assert!(
            overflows || is_close(got, exact, bound),
            "{name}: {got} at {at:?} of output {output} is not within {bound} of {exact}\nof {:?}",
            case.operation
        );
    };
    with_oracle(case, |oracle| {
        let oracle = if splits_f32 { oracle.with_split_f32() } else { oracle };
        for (token, heads) in oracle.rows().into_iter().enumerate() {
            for (head, row) in heads.iter().enumerate() {
                let at = Oracle::row_index(outputs[0], 1, token, head);
                for (column, (exact, slack)) in row.out.iter().zip(&row.out_slack).enumerate() {
                    check(0, &[&at[..], &[column]].concat(), *exact, *slack);
                }
                if let Some(lse) = outputs.get(1) {
                    check(1, &Oracle::row_index(lse, 0, token, head), row.lse, row.lse_slack);
                }
            }
        }
    });
}

pub trait Runner {
    /// The buffers of the case's outputs.
    fn run(&self, case: &Case) -> Vec<Vec<u8>>;

    /// The faults that were reported since this was last asked.
    fn status(&self) -> Status {
        Status::default()
    }
}

/// Runs a sound case of ordinary numbers and checks it against `attn-ref`.
#[track_caller]
pub fn check(name: &str, case: &Case, runner: &dyn Runner) -> Vec<Vec<u8>> {
    let results = runner.run(case);
    assert_matches(name, case, &results, &reference(case));
    assert!(runner.status().is_ok(), "{name} reported a fault");
    results
}

/// Captures launches in a graph.
pub fn capture(gpu: &Gpu<Client>, launch: impl Fn()) -> Graph {
    let client = gpu.executor();
    client.graph_prepare().unwrap();
    launch();
    cubecl::future::block_on(client.sync()).unwrap();
    client.start_capture().unwrap();
    launch();
    client.stop_capture().unwrap()
}

/// Rewrites a buffer in place.
pub fn overwrite(gpu: &Gpu<Client>, buffer: &Handle, bytes: &[u8]) {
    gpu.executor().write(buffer, cubecl::bytes::Bytes::from_elems(bytes.to_vec()));
}

/// GPUs that exist only as descriptions.
pub fn described(name: &str) -> Gpu<DryRun> {
    let (chip, multiprocessors, shared_kib) = match name {
        "A100" => (Chip::Nvidia(80), 108, 163),
        "RTX 4090" => (Chip::Nvidia(89), 128, 99),
        "H100" => (Chip::Nvidia(90), 132, 227),
        "RTX 5090" => (Chip::Nvidia(120), 170, 99),
        "MI355X" => (Chip::Amd("gfx950".into()), 256, 160),
        "MI300X" => (Chip::Amd("gfx942".into()), 304, 64),
        "RX 7900" => (Chip::Amd("gfx1100".into()), 48, 64),
        "RX 9070" => (Chip::Amd("gfx1201".into()), 32, 64),
        "integrated" | "software Vulkan" => (Chip::Other, 8, 32),
        "Vulkan" => (Chip::Other, 48, 64),
        _ => panic!("no description of {name}"),
    };
    let mut device = DeviceInfo::new(name, chip, multiprocessors, shared_kib << 10);
    device.matrices = match name {
        "Vulkan" => Some(Matrices { shape: [16; 3], lanes: [32, 64], has_bf16: true, is_metal: false }),
        "software Vulkan" => Some(Matrices { shape: [8; 3], lanes: [8, 8], has_bf16: true, is_metal: false }),
        _ => None,
    };
    Gpu::new(DryRun::new(device)).unwrap()
}

/// A workload's call, and its buffers' sizes, without making its gigabytes of input.
pub fn outline(workload: &attn_cases::Workload) -> (Operation, Vec<usize>) {
    let case = workload.case(|buffers, dtype, shape| {
        attn_launch::Tensor::new(buffers.add(dtype, &[], vec![]).buffer, dtype, shape)
    });
    let sizes = vec![usize::MAX; case.buffers.0.len()];
    (case.operation, sizes)
}
