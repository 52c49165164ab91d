//! The kernels in the Metal Shading Language. Apple's compiler needs a Mac, so clang checks their syntax and types
//! against a header of our own, which declares what they use of Metal's library.

use super::{folder, kernels, outline, run};
use crate::generate;
use crate::support::is_full_run;
use attn_kernels::Dialect;
use attn_launch::{Chip, Config, DType, DeviceInfo, DryRun, Gpu, Matrices, Target};

fn apple() -> Gpu<DryRun> {
    let mut device = DeviceInfo::new("Apple M4 Max", Chip::Other, 32, 32 << 10);
    device.matrices = Some(Matrices { shape: [8, 8, 8], lanes: [32, 32], has_bf16: true, is_metal: true });
    device.subgroup_lanes = 32;
    Gpu::new(DryRun::new(device)).unwrap()
}

#[test]
fn apples_matrices_must_be_asked_for() {
    assert_eq!(apple().target(), Target::Portable);
    assert_eq!(apple().with_target(Target::Coopmat).unwrap().target(), Target::Coopmat);
}

#[test]
#[ignore = "needs clang: cargo xtask test"]
fn toolkit_metal_source_is_well_formed() {
    let scratch = tempfile::tempdir().unwrap();
    let plain = |dtype| generate::plain(Config::new(dtype, 8, 2, 64).with_page_size(16), 40, 100);
    for target in [Target::Coopmat, Target::Portable] {
        let random = (0..if is_full_run() { 8 } else { 0 }).map(generate::attention);
        let cases = [plain(DType::F16), plain(DType::BF16), generate::append(0)].into_iter().chain(random);
        let calls = cases.enumerate().map(|(n, case)| outline(format!("{target}-{n}"), case));
        let mut has_products = false;
        for (name, kernel) in kernels(&apple().with_target(target).unwrap(), calls) {
            let (source, path) =
                (kernel.source(Dialect::Metal).unwrap(), folder(&scratch).join(name + ".metal"));
            assert!(source.shared_bytes <= 32 << 10);
            has_products |= source.text.contains("simdgroup_multiply_accumulate");
            std::fs::write(&path, source.text).unwrap();
            let headers = concat!(env!("CARGO_MANIFEST_DIR"), "/metal");
            run(
                "clang++-22",
                &["-xc++", "-std=c++17", "-fsyntax-only", "-w", "-I", headers, path.to_str().unwrap()],
            );
        }
        assert_eq!(has_products, target == Target::Coopmat);
    }
}
