//! The kernels through each vendor's compiler, with no GPU: are the right instructions there, and no spills?

mod gfx942;
mod gfx950;
mod gfx950_cycles;
mod gfx950_execution;
mod metal;
mod nvidia;
mod rdna;

use crate::support::is_full_run;
use attn_cases::{Operation, Workload};
use attn_kernels::Kernel;
use attn_launch::{DryRun, Gpu};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A named call and its buffers' sizes.
type Outline = (String, (Operation, Vec<usize>));

/// Runs a program, and gives all that it printed.
fn run(program: impl AsRef<Path>, arguments: &[&str]) -> String {
    let output = Command::new(program.as_ref()).args(arguments).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{} failed: {text}", program.as_ref().display());
    text
}

/// Where a compilation's files go: the folder `ATTN_KEEP_CODE` if that is set, for reading.
fn folder(scratch: &TempDir) -> PathBuf {
    std::env::var_os("ATTN_KEEP_CODE").map_or(scratch.path().into(), PathBuf::from)
}

/// Those that `ATTN_TEST_WORKLOADS` names, or else all in a full run, and the `sample` in another.
fn workloads(sample: &[&str]) -> impl Iterator<Item = Outline> {
    let chosen = std::env::var("ATTN_TEST_WORKLOADS").ok();
    let wanted = Workload::all().into_iter().filter(move |workload| match &chosen {
        Some(names) => names.split(',').any(|name| name == workload.name),
        None => is_full_run() || sample.contains(&&*workload.name),
    });
    wanted.map(|workload| (workload.name.clone(), crate::support::outline(&workload)))
}

fn outline(name: String, case: attn_cases::Case) -> Outline {
    (name, (case.operation, case.buffers.0.iter().map(Vec::len).collect()))
}

/// The distinct kernels that the calls launch, each under the name of the first call that does.
fn kernels(gpu: &Gpu<DryRun>, calls: impl Iterator<Item = Outline>) -> Vec<(String, Kernel)> {
    let (mut seen, mut kernels) = (HashSet::new(), Vec::new());
    for (name, (operation, sizes)) in calls {
        crate::support::launch(&operation, gpu, &sizes, |bytes| bytes);
        for (kernel, _) in gpu.executor().take_launches().into_iter().filter(|launch| seen.insert(launch.0)) {
            let is_main = matches!(kernel, Kernel::Attend(_) | Kernel::Write(_));
            kernels.push((
                if is_main { name.clone() } else { format!("{name}.{}", kernel.entry_point()) },
                kernel,
            ));
        }
    }
    kernels
}
