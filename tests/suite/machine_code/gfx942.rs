//! The tile configs as gfx942 code objects, and the table of them in the docs.

use super::gfx950::CodeObject;
use super::{Outline, kernels, outline, workloads};
use crate::support::{described, is_full_run};
use crate::{generate, tile_classes};
use attn_kernels::{Blueprint, Dialect, Kernel};
use attn_launch::{Config, DType};
use rayon::prelude::*;

const LDS_BYTES: u32 = 64 << 10;
const SIMDS: u32 = 4;
const SIMD_REGISTERS: u32 = 512;
const PAGE: &str = "../docs/gfx942.md";
const SAMPLE: [&str; 3] = ["128 bf16 300", "128 e4m3 16", "576 bf16 64"];

/// The tile classes of each type, and heads so wide that a tile has only 16 keys.
fn classes() -> impl Iterator<Item = Outline> {
    let types = [DType::BF16, DType::E4M3, DType::F16, DType::F32];
    let wide = [4, 16].map(|q_len| {
        let config = Config::new(DType::BF16, 4, 1, 576).with_value_size(512).with_page_size(16);
        (format!("apart_{q_len}"), generate::plain(config, q_len, 800))
    });
    // Such heads in f32 go to the portable target.
    let all = types.into_iter().flat_map(tile_classes::all).filter(|(name, _)| !name.starts_with("576 f32"));
    all.chain(wide).map(|(name, case)| outline(name, case))
}

/// Whether some load is still in flight after a barrier, when a product starts.
fn overlaps_loads(assembly: &str) -> bool {
    assembly.split("global_load_dwordx").any(|after| {
        let until_product = after.split_once("v_mfma").map_or("", |split| split.0);
        until_product.contains("s_barrier") && !until_product.contains("vmcnt(0)")
    })
}

fn faults(object: &CodeObject, kernel: &Kernel) -> Vec<String> {
    let spills = [".vgpr_spill_count:", ".private_segment_fixed_size:"].map(|key| (key, object.note(key)));
    let mut faults =
        Vec::from_iter(spills.iter().filter(|spill| spill.1 > 0).map(|spill| format!("{spill:?}")));
    let mut require = |holds: bool, fault: &str| faults.extend((!holds).then(|| fault.to_owned()));
    require(!["_fp8", "_bf8"].iter().any(|op| object.assembly.contains(op)), "a conversion in FNUZ");
    if let Kernel::Attend(bp) = kernel {
        let (size, blocks) = (bp.tiles.warp_rows, bp.block().resident_blocks(LDS_BYTES));
        let waves = (blocks * bp.block().threads() / 64).div_ceil(SIMDS);
        require(object.assembly.contains(&format!("v_mfma_f32_{size}x{size}x{}_", 256 / size)), "no MFMA");
        require(overlaps_loads(&object.assembly), "no loads in flight");
        require(object.lds_bytes * blocks <= LDS_BYTES, "too much LDS");
        require(object.note(".vgpr_count:") * waves <= SIMD_REGISTERS, "too many registers");
    }
    faults
}

/// A row of the docs' table, which serves every cache.
fn table_row(name: &str, bp: &Blueprint) -> String {
    let (tiles, block) = (bp.tiles, bp.block());
    let class = name.replace(" bf16", "").replace(" e4m3", "").replace(" 300", " more").replace(' ', " | ");
    let (kib, blocks) = (block.shared_bytes().div_ceil(1024), block.resident_blocks(LDS_BYTES));
    format!("| {class} | {} x {} | {kib} | {blocks} x {} |", tiles.rows, tiles.keys, block.threads() / 64)
}

#[test]
fn the_docs_have_the_tiles() {
    let calls = classes().filter(|(name, _)| name.contains(" bf16 ") || name.contains(" e4m3 "));
    let rows = Vec::from_iter(kernels(&described("MI300X"), calls).iter().filter_map(|(name, kernel)| {
        let Kernel::Attend(bp) = kernel else { return None };
        Some(table_row(name, bp))
    }));
    let page = std::fs::read_to_string(PAGE).unwrap_or_default();
    assert!(
        rows.len() == 28 && rows.iter().all(|row| page.contains(row)),
        "{PAGE} should have:\n{}",
        rows.join("\n")
    );
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_without_spills() {
    let calls = classes().chain(workloads(&[])).filter(|call| is_full_run() || SAMPLE.contains(&&*call.0));
    let all = kernels(&described("MI300X"), calls);
    let found = Vec::from_par_iter(all.par_iter().flat_map_iter(|(name, kernel)| {
        // A `Driver` passes scalars by value, and a CubeCL client does not.
        let dialect = if name.contains(' ') { Dialect::Hip } else { Dialect::HipByValue };
        let object = CodeObject::compile_for("gfx942", name, kernel, dialect);
        faults(&object, kernel).into_iter().map(move |fault| format!("{name}: {fault}"))
    }));
    assert!(all.len() >= SAMPLE.len() && found.is_empty(), "{}", found.join("\n"));
}
