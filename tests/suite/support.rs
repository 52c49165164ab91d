//! Devices, and the one check that every case goes through.

use crate::custom::{Stripes, stripes};
use attn_cases::{Case, CaseFile, Comparison, Operation};
use attn_launch::{Attention, Chip, DeviceInfo, DryRun, Executor, Gpu, Target};
use attn_ref::Oracle;
use cubecl::client::{Client, Graph};
use cubecl::server::Handle;
use std::path::PathBuf;

/// A target and what runs it.
#[derive(Clone, Copy, Debug)]
pub enum On {
    /// The emulator, or a real card.
    Hip(Target),
    Cuda(Target),
}

impl On {
    pub fn open(self) -> Gpu<Client> {
        self.open_with(|_| ())
    }

    /// Opens the device as `edit` describes it, to reach the plans of other GPUs.
    pub fn open_with(self, edit: impl FnOnce(&mut DeviceInfo)) -> Gpu<Client> {
        let (gpu, target) = match self {
            Self::Hip(target) => (Gpu::hip(0).unwrap(), target),
            Self::Cuda(target) => (Gpu::cuda(0).unwrap(), target),
        };
        let mut device = gpu.device().clone();
        edit(&mut device);
        Gpu::described_as(gpu.executor().clone(), device).unwrap().with_target(target).unwrap()
    }
}

/// Makes a test of each `name = function` for every target that executes. The function takes an [`On`].
macro_rules! on_every_target {
    ($($name:ident = $body:expr;)*) => {
        on_every_target!(@ hip_portable, Hip, Portable, "needs the emulator: cargo xtask test", $($name = $body;)*);
        on_every_target!(@ hip_gfx950, Hip, Gfx950, "needs the emulator: cargo xtask test", $($name = $body;)*);
        on_every_target!(@ cuda_hopper, Cuda, Hopper, "needs an H100: cargo xtask pack", $($name = $body;)*);
        on_every_target!(@ cuda_sm80, Cuda, Sm80, "needs an NVIDIA GPU: cargo xtask pack", $($name = $body;)*);
    };
    (@ $module:ident, $runner:ident, $target:ident, $needs:literal, $($name:ident = $body:expr;)*) => {
        mod $module {
            use super::*;
            $(
                #[test]
                #[ignore = $needs]
                fn $name() {
                    $body($crate::support::On::$runner(attn_launch::Target::$target));
                }
            )*
        }
    };
}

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
    for ((output, got), expected) in case.operation.outputs().into_iter().zip(got).zip(expected) {
        let comparison = Comparison::new(&case.operation, output.dtype, got, expected);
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

/// Runs a case in a dirty workspace, and checks that its guard bytes and all inputs are as they were.
pub fn run(case: &Case, gpu: &Gpu<Client>) -> Vec<Vec<u8>> {
    const GUARD: usize = 256;
    let (buffers, mut guarded) = (case.upload(gpu).unwrap(), None);
    launch(&case.operation, gpu, &buffers, |bytes| {
        let whole = guarded.insert(gpu.upload(&vec![0xff; GUARD + bytes + GUARD]).unwrap());
        let end = whole.offset_end.unwrap_or(0) + GUARD as u64;
        let mut inner = whole.clone().offset_start(GUARD as u64);
        inner.offset_end = Some(end);
        inner
    });
    if let Some(bytes) = guarded.map(|whole| gpu.download(&whole).unwrap()) {
        assert_eq!(
            [&bytes[..GUARD], &bytes[bytes.len() - GUARD..]],
            [[0xff; GUARD]; 2],
            "the workspace overflowed"
        );
    }
    let outputs: Vec<_> = case.operation.outputs().iter().map(|output| output.buffer).collect();
    for id in (0..buffers.len()).filter(|id| !outputs.contains(id)) {
        assert!(gpu.download(&buffers[id]).unwrap() == case.bytes(&id), "an input was written");
    }
    outputs.iter().map(|id| gpu.download(&buffers[*id]).unwrap()).collect()
}

pub fn reference(case: &Case) -> Vec<Vec<u8>> {
    match &case.operation {
        Operation::Attend { config, batch, operands } if !operands.extras.is_empty() => {
            let operands = operands.map(|id| case.bytes(id));
            let score = |score, pair| stripes(score, pair, &operands.extras);
            let oracle = Oracle::new(config, batch.map(|id| case.bytes(id)), operands.clone()).unwrap();
            let (out, lse) = oracle.with_score(&score).outputs().unwrap();
            [out].into_iter().chain(lse).collect()
        }
        _ => case.reference().unwrap(),
    }
}

/// Runs a sound case and checks it against `attn-ref`.
#[track_caller]
pub fn check(name: &str, case: &Case, gpu: &Gpu<Client>) -> Vec<Vec<u8>> {
    let results = run(case, gpu);
    assert_matches(name, case, &results, &reference(case));
    assert!(gpu.take_status().unwrap().is_ok(), "{name} reported a bad entry");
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
        "integrated" => (Chip::Other, 8, 32),
        _ => panic!("no description of {name}"),
    };
    Gpu::new(DryRun::new(DeviceInfo::new(name, chip, multiprocessors, shared_kib << 10))).unwrap()
}

/// A workload's call, and its buffers' sizes, without making its gigabytes of input.
pub fn outline(workload: &attn_cases::Workload) -> (Operation, Vec<usize>) {
    let case = workload.case(|buffers, dtype, shape| {
        attn_launch::Tensor::new(buffers.add(dtype, &[], vec![]).buffer, dtype, shape)
    });
    let sizes = vec![usize::MAX; case.buffers.0.len()];
    (case.operation, sizes)
}
