//! Products in fp8. A target that has none keeps its usual accuracy, which is within the same bounds.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_within_bound, is_full_run, reference};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Config, DType, Error, Mistake, Operands};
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
        let results = on.runner_with([Some(1), None][seed as usize % 2]).run(&case);
        assert_within_bound(&format!("seed {seed}"), &case, &results);
        let error = relative_error(&case, &results[0]);
        assert!(error < 0.04, "seed {seed} is off by {error}");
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

on_every_target! {
    options = they_work_with_every_option;
    [gpus]
    needle = a_needle_and_its_noise_keep_their_shares;
}
