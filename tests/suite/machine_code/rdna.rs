//! The tile configs as code objects for RDNA 3 and 4.

use super::gfx950::CodeObject;
use super::{kernels, outline, workloads};
use crate::support::{described, is_full_run};
use crate::tile_classes;
use attn_kernels::{Dialect, Kernel};
use attn_launch::DType;
use rayon::prelude::*;

const SAMPLE: [&str; 2] = ["128 bf16 300", "128 e4m3 16"];
/// For the kernels beside that of attention.
const WORKLOADS: [&str; 2] = ["D2", "W1-fp8"];

fn assert_sound(device: &str) {
    let gpu = described(device);
    let classes = [DType::BF16, DType::E4M3].into_iter().flat_map(tile_classes::all);
    let calls = classes
        .map(|(name, case)| outline(name, case))
        .chain(workloads(&WORKLOADS).filter(|call| WORKLOADS.contains(&&*call.0)));
    let all = kernels(&gpu, calls.filter(|call| is_full_run() || SAMPLE.contains(&&*call.0)));
    let faults = Vec::from_par_iter(all.par_iter().filter_map(|(name, kernel)| {
        let object =
            CodeObject::compile_for(&gpu.device().chip.to_string(), name, kernel, Dialect::HipByValue);
        let [lanes, spilt] = [".wavefront_size:", ".private_segment_fixed_size:"].map(|key| object.note(key));
        let has_products =
            object.assembly.contains("v_wmma_f32_16x16x16") == matches!(kernel, Kernel::Attend(_));
        let is_sound =
            lanes == 32 && spilt == 0 && has_products && object.lds_bytes <= gpu.device().shared_memory;
        (!is_sound)
            .then(|| format!("{name}: {lanes} lanes, {spilt} bytes spilt, {} of LDS", object.lds_bytes))
    }));
    assert!(all.len() >= SAMPLE.len() && faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_for_gfx1100() {
    assert_sound("RX 7900");
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_for_gfx1201() {
    assert_sound("RX 9070");
}
