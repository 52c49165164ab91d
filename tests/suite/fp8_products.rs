//! Products in fp8. A target that has none keeps its usual accuracy, which is within the same bounds.

use crate::devices::On;
use crate::generate;
use crate::support::{Runner, assert_within_bound, described, is_full_run, reference};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Config, DType, Error, Mistake, Operands, Target, Tensor};
use attn_ref::number::decode;

fn model(heads: usize, size: usize) -> Config {
    Config::new(DType::E4M3, heads, 1, size).with_fp8_products(true)
}

/// `|got - expected| / |expected|`, over all that the call writes of its output.
fn relative_error(case: &Case, got: &[u8]) -> f64 {
    let (out, expected) = (case.operation.outputs()[0], &reference(case)[0]);
    let (mut wrong, mut size) = (0.0, 1e-30);
    for at in generate::indices(&out.shape).map(|at| attn_ref::number::byte_offset(out, &at)) {
        let [got, expected] = [got, expected].map(|bytes| decode(out.dtype, &bytes[at..]));
        (wrong, size) = (wrong + (got - expected).powi(2), size + expected.powi(2));
    }
    (wrong / size).sqrt()
}

fn they_work_with_every_option(on: On) {
    let cases = (0..).filter_map(|seed| Some((seed, generate::attention_in_fp8(seed)?)));
    for (seed, mut case) in cases.take(if is_full_run() { 12 } else { 2 }) {
        if let (On::Cpu(_), Operation::Attend { operands, .. }) = (on, &mut case.operation) {
            operands.extras.clear();
        }
        check(&format!("seed {seed}"), &case, &*on.runner_with([Some(1), None][seed as usize % 2]));
    }
}

/// The needle has as much weight as all the noise together, so each key of that is far below the last place of a sum in 13
/// bits. The noise has a mean, which a single such sum would lose.
fn a_needle_and_its_noise_keep_their_shares(on: On) {
    const KEYS: usize = 128 << 10;
    const SIZE: usize = 16;
    for needle in [5, KEYS / 2 + 77] {
        let (mut buffers, mut rng) = (Buffers::default(), fastrand::Rng::with_seed(1));
        let q = buffers.tabulate(DType::E4M3, &[1, 2, SIZE], |_| 1.0);
        let mut cache = |of_needle, of_noise| {
            let element = |i| if i / SIZE == needle { of_needle } else { of_noise + rng.f64() - 0.5 };
            buffers.tabulate(DType::E4M3, &[1, KEYS, 1, SIZE], element)
        };
        let (k, v) = (cache(3.0, 0.0), cache(1.0, 2.0));
        let operands = Operands::new(q, k, v, buffers.output(DType::F32, &[1, 2, SIZE]));
        let case = Case {
            buffers,
            operation: Operation::Attend {
                config: model(2, SIZE),
                batch: Batch::dense(1, 1, KEYS),
                operands,
            },
        };
        // One block has all the keys.
        let results = on.runner_with(Some(1)).run(&case);
        let (error, mean) = (relative_error(&case, &results[0]), decode(DType::F32, &reference(&case)[0]));
        assert!((1.3..1.7).contains(&mean), "the shares are unequal: the mean is {mean}");
        assert!(error < 0.04, "a needle at {needle} leaves an error of {error}");
    }
}

#[track_caller]
pub fn check(name: &str, case: &Case, runner: &dyn Runner) {
    let results = runner.run(case);
    assert_within_bound(name, case, &results);
    let error = relative_error(case, &results[0]);
    assert!(error < 0.04, "{name}: off by {error}");
}

/// A case for each of gfx950's tiles. The longer request has two runs of keys, some heads end inside a product, and
/// the first has a `q_rope`.
pub fn tile_classes() -> impl Iterator<Item = (String, Case)> {
    let all = [
        (208, 144, 75),
        (128, 128, 75),
        (128, 128, 1),
        (80, 48, 16),
        (256, 256, 16),
        (256, 256, 1),
        (256, 256, 75),
    ];
    all.into_iter().map(|(size, value_size, q_len)| {
        let config = model(4, size).with_value_size(value_size).with_causal(true).with_page_size(16);
        let mut case = generate::plain(config, q_len, 2100);
        if let (Operation::Attend { operands, .. }, 129..256) = (&mut case.operation, size) {
            let (mut rope, last) = (operands.q.clone(), operands.q.shape.len() - 1);
            (operands.q.shape[last], rope.shape[last], rope.offset) = (128, size - 128, rope.offset + 128);
            operands.q_rope = Some(rope);
        }
        (format!("{size}/{value_size} fp8 {}", 4 * q_len), case)
    })
}

/// Rows end before, at and after the end of a run, in tiles of each height.
#[test]
#[ignore = "needs an H100: cargo xtask pack"]
fn cuda_runs_add_up() {
    for (size, q_len, kv_len) in [(128, 96, 4140), (256, 40, 2070), (64, 2, 35_000)] {
        let case = generate::plain(model(8, size).with_causal(true).with_page_size(16), q_len, kv_len);
        check(&format!("heads of {size}"), &case, &*On::Cuda(Target::Hopper).runner_with(Some(1)));
    }
}

#[test]
fn they_are_off_by_default_and_take_only_e4m3() {
    assert!(!Config::new(DType::E4M3, 1, 1, 64).fp8_products);
    let mixed = Config::new(DType::BF16, 1, 1, 64).with_cache_type(DType::E4M3).with_fp8_products(true);
    for (config, expected) in [(mixed, Mistake::Type), (model(1, 72), Mistake::Value)] {
        assert!(
            matches!(config.check(), Err(Error::Invalid { mistake, .. }) if mistake == expected),
            "{config:?}"
        );
    }
}

#[test]
fn rows_that_are_not_aligned_are_refused() {
    let tensor = |dtype, shape: [usize; 4]| Tensor::new(&usize::MAX, dtype, shape);
    let (q, out) = (tensor(DType::E4M3, [1, 1, 2, 64]), tensor(DType::BF16, [1, 1, 2, 64]));
    let mut cache = tensor(DType::E4M3, [1, 100, 1, 64]);
    cache.offset = 8;
    let operands = Operands::new(q, cache.clone(), cache, out);
    for gpu in ["H100", "MI355X"].map(described) {
        let error = gpu.attend(&model(2, 64), &Batch::dense(1, 1, 100), &operands).unwrap_err();
        assert!(error.to_string().contains("aligned to 16 bytes"), "{error}");
    }
}

#[test]
#[ignore = "needs the emulator: cargo xtask test"]
fn hip_gfx950_tiles() {
    for (name, case) in tile_classes().take(if is_full_run() { usize::MAX } else { 1 }) {
        check(&name, &case, &*On::Hip(Target::Gfx950).runner_with(Some(1)));
    }
}

on_every_target! {
    options = they_work_with_every_option;
    [gpus]
    needle = a_needle_and_its_noise_keep_their_shares;
}
