//! Every tile config as a gfx950 code object, and the table of them in the docs.

use super::{folder, kernels, outline, run, workloads};
use crate::support::{described, is_full_run};
use crate::{fp8_products, generate, tile_classes};
use attn_kernels::{Blueprint, Dialect, Format, Kernel};
use attn_launch::{Config, DType, Target};
use rayon::prelude::*;
use std::path::PathBuf;
use std::sync::LazyLock;

pub const LDS_BYTES: u32 = 160 << 10;
const SIMDS: u32 = 4;
const SIMD_REGISTERS: u32 = 512;
const PAGE: &str = "../docs/gfx950.md";

pub struct CodeObject {
    notes: String,
    pub assembly: String,
    /// Where that is, if `ATTN_KEEP_CODE` is set.
    pub path: PathBuf,
    pub lds_bytes: u32,
}

impl CodeObject {
    fn compile(name: &str, kernel: &Kernel, dialect: Dialect) -> Self {
        Self::compile_for("gfx950", name, kernel, dialect)
    }

    pub fn compile_for(chip: &str, name: &str, kernel: &Kernel, dialect: Dialect) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let path = |extension| {
            format!("{}/{}.{chip}.{extension}", folder(&scratch).display(), name.replace([' ', '/'], "_"))
        };
        let source = kernel.source(dialect).unwrap();
        std::fs::write(path("hip"), &source.text).unwrap();
        let lines: Vec<_> = source.text.lines().filter(|line| !line.starts_with("#include")).collect();
        std::fs::write(path("cpp"), [include_str!("hip_prelude.h"), &lines.join("\n")].concat()).unwrap();
        let flags = format!(
            "-x hip --offload-arch={chip} --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -std=c++17 -O3"
        );
        let (input, object) = (path("cpp"), path("hsaco"));
        run("clang++-22", &flags.split(' ').chain([input.as_str(), "-o", &object]).collect::<Vec<_>>());
        let assembly = run("llvm-objdump-22", &["-d", &object]);
        std::fs::write(path("s"), &assembly).unwrap();
        Self {
            notes: run("llvm-readelf-22", &["--notes", &object]),
            assembly,
            path: path("s").into(),
            lds_bytes: source.shared_bytes as u32,
        }
    }

    pub fn note(&self, key: &str) -> u32 {
        self.notes.lines().find_map(|line| line.trim().strip_prefix(key)).unwrap().trim().parse().unwrap()
    }

    /// Vector and accumulation registers together.
    fn registers(&self) -> u32 {
        self.note(".vgpr_count:")
    }

    fn faults(&self, kernel: &Kernel) -> Vec<String> {
        let spills = [".vgpr_spill_count:", ".private_segment_fixed_size:"]
            .into_iter()
            .filter(|key| self.note(key) > 0);
        let mut faults: Vec<_> = spills.map(|key| format!("{key} {}", self.note(key))).collect();
        let Kernel::Attend(bp) = kernel else { return faults };

        let size = bp.tiles.warp_rows;
        let copy =
            if bp.problem.cache.dtype.bytes() == 1 { "v_cvt_scalef32_pk" } else { "global_load_lds_dwordx4" };
        let multiplied = match bp.problem.query_type {
            DType::F32 => DType::BF16,
            narrow if narrow.is_fp8() => DType::F16,
            own => own,
        };
        let required = if bp.problem.fp8_products {
            ["v_mfma_f32_32x32x64_f8f6f4", "ds_read_b64_tr_b8", "global_load_lds_dwordx4"]
        } else {
            [&format!("v_mfma_f32_{size}x{size}x{}_{multiplied}", 512 / size), "ds_read_b64_tr_b16", copy]
        };
        faults.extend(required.iter().filter(|op| !self.assembly.contains(*op)).map(|op| format!("no {op}")));
        if self.lds_bytes * bp.block().resident_blocks(LDS_BYTES) > LDS_BYTES {
            faults.push(format!("{} bytes of LDS", self.lds_bytes));
        }
        if self.registers() * waves_per_simd(bp) > SIMD_REGISTERS {
            faults.push(format!("{} registers", self.registers()));
        }
        faults
    }
}

fn waves_per_simd(bp: &Blueprint) -> u32 {
    (bp.block().resident_blocks(LDS_BYTES) * bp.block().threads() / 64).div_ceil(SIMDS)
}

/// A row of the docs' table, up to the registers, which vary with the compiler's release.
fn table_row(name: &str, bp: &Blueprint) -> String {
    let (tiles, blocks) = (bp.tiles, bp.block().resident_blocks(LDS_BYTES));
    let mfma = format!("{0}x{0}x{1}", tiles.warp_rows, 512 / tiles.warp_rows);
    let (waves, kib) = (bp.block().threads() / 64, bp.block().shared_bytes().div_ceil(1024));
    let class = name.replace(" 300", " more").replace(' ', " | ");
    format!(
        "| {class} | {mfma} | {} x {} | {} | {kib} | {blocks} x {waves} |",
        tiles.rows, tiles.keys, tiles.stages
    )
}

pub struct Compiled {
    pub name: String,
    kernel: Kernel,
    pub object: CodeObject,
}

impl Compiled {
    fn all(kernels: Vec<(String, Kernel)>) -> Vec<Self> {
        let compile = |(name, kernel): (String, Kernel)| Self {
            object: CodeObject::compile(&name, &kernel, Dialect::Hip),
            name,
            kernel,
        };
        kernels.into_par_iter().map(compile).collect()
    }

    pub fn blueprint(&self) -> &Blueprint {
        let Kernel::Attend(bp) = &self.kernel else { panic!("{} is not attention", self.name) };
        bp
    }
}

/// The attention kernel of each tile config, compiled once for all tests. `ATTN_TEST_CONFIGS` picks some by the starts
/// of their names.
pub fn configs() -> &'static [Compiled] {
    static CONFIGS: LazyLock<Vec<Compiled>> = LazyLock::new(|| {
        let chosen = std::env::var("ATTN_TEST_CONFIGS").ok();
        let count = if is_full_run() { 3 } else { 1 + usize::from(chosen.is_some()) };
        let classes =
            [DType::BF16, DType::E4M3, DType::F16].into_iter().take(count).flat_map(tile_classes::all);
        // DeepSeek's prefill has the tiles of its keys' size, and fewer products.
        let unequal =
            Config::new(DType::BF16, 4, 1, 192).with_value_size(128).with_page_size(16).with_causal(true);
        let calls = classes
            .chain([("192/128 bf16 300".into(), generate::plain(unequal, 75, 800))])
            .filter(|(name, _)| {
                chosen.as_deref().unwrap_or("").split(',').any(|start| name.starts_with(start))
            })
            .map(|(name, case)| outline(name, case));
        let mut all = kernels(&described("MI355X"), calls);
        all.retain_mut(|named| {
            let Kernel::Attend(bp) = &mut named.1 else { return false };
            // Generated caches have odd strides, and an engine's are aligned.
            bp.problem.cache = Format::new(bp.problem.cache.dtype);
            true
        });
        assert!(!all.is_empty(), "no config's name starts with {chosen:?}");
        Compiled::all(all)
    });
    &CONFIGS
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_every_config() {
    let gpu = described("MI355X");
    let mut others = kernels(&gpu, workloads(&["D2", "R1", "W1-fp8"]));
    others.retain(|named| configs().iter().all(|config| config.kernel != named.1));
    let others = Compiled::all(others);
    let faults: Vec<_> = (configs().iter().chain(&others))
        .flat_map(|Compiled { name, kernel, object }| {
            object.faults(kernel).into_iter().map(move |fault| format!("{name}: {fault}"))
        })
        .collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    // The portable kernel only has to compile.
    let mut portable = kernels(
        &gpu.with_target(Target::Portable).unwrap(),
        workloads(&["D6"]).filter(|call| call.0 == "D6"),
    );
    portable.retain(|named| matches!(named.1, Kernel::Attend(_)));
    Compiled::all(portable);

    let table: Vec<_> = (configs().iter())
        .filter(|config| config.blueprint().problem.query_type == DType::BF16 && !config.name.contains('/'))
        .map(|config| (table_row(&config.name, config.blueprint()), config.object.registers()))
        .collect();
    let page = std::fs::read_to_string(PAGE).unwrap();
    let rows: String = table.iter().map(|(row, registers)| format!("{row} {registers} |\n")).collect();
    assert!(table.iter().all(|(row, _)| page.contains(row)), "{PAGE} should have these rows:\n{rows}");
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_products_in_fp8() {
    let cases = fp8_products::tile_classes().take(if is_full_run() { usize::MAX } else { 1 });
    let mut all = kernels(&described("MI355X"), cases.map(|(name, case)| outline(name, case)));
    all.retain(|named| matches!(named.1, Kernel::Attend(bp) if bp.problem.fp8_products));
    assert!(!all.is_empty(), "no kernel multiplies in fp8");
    for Compiled { name, kernel, object } in Compiled::all(all) {
        assert_eq!(object.faults(&kernel), [""; 0], "{name}");
    }
}

#[test]
#[ignore = "needs clang 22: cargo xtask test"]
fn toolkit_compiles_with_scalars_by_value() {
    let sample = workloads(&["P6", "D1", "M1", "A-blocks"]);
    kernels(&described("MI355X"), sample).par_iter().for_each(|(name, kernel)| {
        let faults =
            CodeObject::compile(&format!("{name} by value"), kernel, Dialect::HipByValue).faults(kernel);
        assert!(faults.is_empty(), "{name}: {faults:?}");
    });
}
