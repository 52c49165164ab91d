//! Cooperative matrices. Software Vulkan has them only for f16, so most other tests of that target reach them only on a card.

use crate::devices::On;
use crate::generate;
use crate::support::{Runner, assert_within_bound, check, is_full_run};
use attn_cases::{Case, Operation};
use attn_launch::{Config, DType, Gpu, Target};
use cubecl::client::Client;

const ON: On = On::Wgpu(Target::Coopmat);

fn takes_matrices(gpu: &Gpu<Client>, case: &Case) -> bool {
    matches!(&case.operation, Operation::Attend { config, .. } if gpu.target_for(config) == Target::Coopmat)
}

fn check_sizes(gpu: &Gpu<Client>, sizes: &[(usize, usize, usize)]) {
    for &(size, value_size, q_len) in sizes {
        let config = Config::new(DType::F16, 4, 1, size).with_value_size(value_size).with_causal(true);
        let case = generate::plain(config.with_page_size(16), q_len, 150);
        assert!(takes_matrices(gpu, &case));
        check(&format!("{size}/{value_size}, {q_len} queries"), &case, gpu);
    }
}

/// (head, value, queries)
const SIZES: [(usize, usize, usize); 6] =
    [(24, 40, 35), (64, 64, 3), (128, 128, 1), (128, 128, 70), (72, 136, 9), (256, 256, 20)];

#[test]
#[ignore = "needs cooperative matrices: cargo xtask test"]
fn spirv_each_class_of_tiles() {
    check_sizes(&ON.open(), if is_full_run() { &SIZES } else { &SIZES[..1] });
}

#[test]
#[ignore = "needs cooperative matrices: cargo xtask test"]
fn spirv_random_problems() {
    let gpu = ON.open_with(|device| device.multiprocessors = 2);
    // Software Vulkan takes minutes for each.
    let count = if gpu.device().name.starts_with("llvmpipe") { 2 } else { 16 };
    let cases = (0..).map(|seed| (seed, generate::attention(seed)));
    for (seed, case) in cases.filter(|(_, case)| takes_matrices(&gpu, case)).take(count) {
        let name = format!("attention seed {seed}");
        assert_within_bound(&name, &case, &check(&name, &case, &gpu));
        let stretched = generate::stretched(&case, seed);
        assert_within_bound(&format!("stretched {name}"), &stretched, &gpu.run(&stretched));
    }
}

/// AMD's and Intel's drivers choose between two widths. Here subgroups of 32 are the wider of a range, and then the narrower.
#[test]
#[ignore = "needs Vulkan on an NVIDIA GPU: cargo xtask pack"]
fn spirv_subgroups_of_either_width() {
    for lanes in [[16, 32], [32, 64]] {
        let gpu = ON.open_with(|device| {
            let matrices = device.matrices.as_mut().unwrap();
            assert_eq!(std::mem::replace(&mut matrices.lanes, lanes), [32, 32]);
        });
        check_sizes(&gpu, &SIZES);
    }
}

#[test]
#[ignore = "needs cooperative matrices: cargo xtask test"]
fn spirv_matrices_are_the_default_for_what_they_can_multiply() {
    let gpu = Gpu::wgpu(0).unwrap();
    let plain = |dtype| Config::new(dtype, 8, 2, 128);
    let latent = Config::new(DType::F16, 8, 1, 576).with_values_in_keys(512);
    let targets = [plain(DType::F16), plain(DType::E4M3), plain(DType::F32), latent]
        .map(|config| gpu.target_for(&config));
    assert_eq!(targets, [Target::Coopmat, Target::Coopmat, Target::Portable, Target::Portable]);
    assert_eq!(Gpu::wgsl(0).unwrap().target(), Target::Portable);
}
