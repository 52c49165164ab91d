//! The softmax at the ends of the contract's range, on inputs whose answers are plain.

use crate::devices::On;
use crate::simple::{NAN, NO_KEY, Simple, ln, one_head};
use attn_launch::{Config, DType, Status};
use attn_ref::rounding;

const TYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

fn head(dtype: DType) -> Config {
    Config::new(dtype, 1, 1, 64).with_scale(1.0).with_page_size(16)
}

impl Simple {
    /// Sets lane 0 of each query.
    fn set_queries(&mut self, value: impl Fn(usize) -> f64) {
        let q = self.operands.q.clone();
        (0..q.shape[0]).for_each(|token| self.fill(&q, &[token, 0, 0], value(token)));
    }

    fn set_bias(&mut self, keys: usize, bias: impl FnMut(usize) -> f64) {
        self.operands.bias = Some(self.buffers.tabulate(DType::F32, &[1, 1, 1, keys], bias));
    }

    /// Holds the target and the reference to the same rows.
    #[track_caller]
    fn expect_of_both(self, on: On, rows: impl Fn(usize) -> (f64, f64)) {
        self.clone().expect(&Reference, |row| Some(rows(row)));
        self.expect(&*on.runner(), |row| Some(rows(row)));
    }
}

struct Reference;

impl crate::support::Runner for Reference {
    fn run(&self, case: &attn_cases::Case) -> Vec<Vec<u8>> {
        case.reference().unwrap()
    }
}

/// Runs rows of many keys, of which the first scores `loud` and has the first of `values`, and the others 0 and the second.
fn long_rows(on: On, dtype: DType, loud: f64, values: [f64; 2]) {
    // The emulator is slow, and software Vulkan ends longer loops.
    let (keys, queries) = match on {
        On::Cuda(_) => (1 << 22, 200),
        On::Cpu(_) => (1 << 17, 193),
        On::Hip(_) => (1 << 17, 1),
        On::Wgpu(_) => (1 << 14, 1),
    };
    for batch_invariant in [false, true] {
        let config = Config::new(dtype, 1, 1, 8)
            .with_scale(1.0)
            .with_page_size(256)
            .with_batch_invariant(batch_invariant);
        let table = [&[0][..], &vec![1; keys / 256 - 1]].concat();
        let mut case = Simple::paged(config, 2, queries, &[&table], &[keys]);
        case.set_queries(|_| 1.0);
        case.set_keys(&[0, 0, 0, 0], loud);
        case.set_values(&[], values[1]);
        case.set_values(&[0, 0], values[0]);
        let (first, others) = (loud.exp(), (keys - 1) as f64);
        let row = ((first * values[0] + others * values[1]) / (first + others), (first + others).ln());
        // A loud key can hide a segment's worth of the last place of a sum.
        let tolerances = [2.0 * rounding(dtype).max(0.5f64.powi(14)), 2e-4];
        case.expect_within(&*on.runner_with(Some(1)), tolerances, |_| Some(row));
    }
}

fn faint_keys_after_a_loud_one_count(on: On) {
    for dtype in TYPES {
        long_rows(on, dtype, 17.5, [1.0, 1.0]);
        long_rows(on, dtype, 17.5, [1.0, 64.0]);
    }
}

fn long_rows_do_not_drift(on: On) {
    long_rows(on, DType::F16, 0.0, [1031.0 / 1024.0; 2]);
    long_rows(on, DType::F32, 0.0, [1.0068; 2]);
}

/// Software Vulkan cannot run a row this long in one block, and must say so.
#[test]
#[ignore = "needs Vulkan: cargo xtask test"]
fn wgpu_is_right_on_a_long_row_or_says_why_not() {
    let runner = On::Wgpu(attn_launch::Target::Portable).runner_with(Some(1));
    let mut case = Simple::paged(one_head(), 1, 65, &[&vec![0; 1 << 15]], &[1 << 19]);
    case.set_values(&[], 3.0);
    runner.run(&case.clone().into_case());
    match runner.status() {
        Status::CUT_SHORT => {}
        _ => case.expect(&*runner, |_| Some((3.0, ln(1 << 19)))),
    }
}

fn equal_scores_of_any_size_weigh_alike(on: On) {
    for (dtype, least) in [
        (DType::F16, 12864.0),
        (DType::BF16, 102912.0),
        (DType::BF16, -2f64.powi(100)),
        (DType::F32, 32769.0 * 32768.0),
    ] {
        let query = |token: usize| least + (least.abs().log2().floor() - 7.0).exp2() * token as f64;
        let mut case = Simple::dense(head(dtype).with_scale(std::f32::consts::FRAC_1_SQRT_2), 1, 24, 2);
        case.set_queries(query);
        (0..2).for_each(|key| case.set_keys(&[0, key, 0, 0], 40960.0));
        case.set_page(0, &[1.0, 2.0]);
        case.expect_of_both(on, |token| {
            (1.5, query(token) * 40960.0 * std::f64::consts::FRAC_1_SQRT_2 + ln(2))
        });
    }
}

fn a_score_that_all_keys_share_changes_nothing(on: On) {
    for bias in [-4e8, -65504.0, 2.36e38, -2.2e38, f64::from(f32::MAX)] {
        for (keys, valued, value) in [(6144, 0..2048, 3.0), (2050, 2048..2050, 1024.0)] {
            let mut case = Simple::dense(head(DType::F16), 1, 1, keys);
            case.set_bias(keys, |_| bias);
            valued.clone().for_each(|key| case.set_values(&[0, key], value));
            case.expect_of_both(on, |_| (value * valued.len() as f64 / keys as f64, bias + ln(keys)));
        }
    }
}

fn sinks_of_any_size(on: On) {
    for keys in [3, 3000] {
        for (sink, out, lse) in [
            (2.4e38, 0.0, 2.4e38),
            (f64::INFINITY, 0.0, f64::INFINITY),
            (NO_KEY, 2.0, ln(keys)),
            (NAN, NAN, NAN),
        ] {
            let mut case = Simple::dense(one_head(), 1, 1, keys);
            case.set_values(&[], 2.0);
            case.operands.sinks = Some(case.buffers.tabulate(DType::F32, &[1], |_| sink));
            case.expect_of_both(on, |_| (out, lse));
        }
    }
}

fn caps_of_any_size(on: On) {
    for (cap, score) in [(3e38, 2.0), (1e20, 2.0), (1e-30, 0.0)] {
        let mut case = Simple::dense(one_head().with_soft_cap(cap), 1, 1, 2);
        case.set_queries(|_| 1.0);
        case.set_keys(&[0, 0, 0, 0], 2.0);
        case.set_page(0, &[1.0, 0.0]);
        let total = f64::exp(score) + 1.0;
        case.expect_of_both(on, |_| (1.0 - 1.0 / total, total.ln()));
    }
}

fn values_of_any_size(on: On) {
    for (dtype, value) in [
        (DType::F32, 1e35),
        (DType::F32, -3e38),
        (DType::BF16, 2f64.powi(127)),
        (DType::BF16, 0.5f64.powi(90)),
    ] {
        for queries in [1, 40] {
            let mut case = Simple::dense(head(dtype), 1, queries, 4096);
            case.set_values(&[], value);
            case.expect_of_both(on, |_| (value, ln(4096)));
        }
    }
}

/// The second key is within the slack of the peak, and its weight is rounded up.
fn the_largest_values_stay_finite(on: On) {
    for dtype in TYPES {
        let value = f64::from(dtype.largest());
        for (keys, sign) in [(300, 1.0), (3000, -1.0)] {
            let mut case = Simple::dense(head(dtype), 1, 32, keys);
            let score = |token: usize| 2.0 + token as f64 / 16.0;
            case.set_queries(score);
            (1..keys).for_each(|key| case.set_keys(&[0, key, 0, 0], if key == 299 { 1.0 } else { -32.0 }));
            case.set_values(&[], sign * value);
            case.expect_of_both(on, |token| (sign * value, score(token).exp().ln_1p()));
        }
    }
}

fn values_are_scaled_last(on: On) {
    let mut case = Simple::dense(head(DType::BF16), 1, 1, 1);
    case.set_values(&[], 1.0);
    case.operands.v_scale = case.buffers.tabulate(DType::F32, &[1], |_| 1e35).into();
    case.expect_of_both(on, |_| (1e35, 0.0));

    let mut case = Simple::dense(head(DType::BF16), 1, 1, 3000);
    case.set_values(&[], 1e35);
    case.operands.v_scale = 1e10.into();
    case.operands.sinks = Some(case.buffers.tabulate(DType::F32, &[1], |_| 1000.0));
    case.expect_of_both(on, |_| (0.0, 1000.0));
}

fn sinks_at_the_ends_of_f32(on: On) {
    for (bias, sink) in [(NO_KEY, f64::from(f32::MIN)), (f64::from(f32::MAX), f64::INFINITY)] {
        let mut case = Simple::dense(one_head(), 1, 1, 3);
        case.set_values(&[], 2.0);
        case.set_bias(3, |_| bias);
        case.operands.sinks = Some(case.buffers.tabulate(DType::F32, &[1], |_| sink));
        case.expect_of_both(on, |_| (0.0, sink));
    }
}

fn nan_stays_in_its_row(on: On) {
    for (config, keys) in [(one_head(), 5), (one_head(), 3000), (one_head().with_soft_cap(30.0), 5)] {
        let mut case = Simple::dense(config, 3, 2, keys);
        case.set_values(&[], 3.0);
        case.set_queries(|token| if token == 1 { NAN } else { 0.0 });
        case.set_keys(&[2], NAN);
        case.expect_of_both(on, |token| if token == 1 || token >= 4 { (NAN, NAN) } else { (3.0, ln(keys)) });
    }
}

fn the_lowest_biases_hide_every_key(on: On) {
    for lowest in [f64::from(f32::MIN), -2.35e38, NO_KEY] {
        let mut sound = Simple::dense(one_head().with_causal(true), 1, 1, 40);
        sound.set_values(&[], 3.0);
        let (mut biased, mut relative) = (sound.clone(), sound);
        biased.set_bias(40, |_| lowest);
        relative.set_bias(40, |_| 3e38);
        relative.operands.relative_bias =
            Some(relative.buffers.tabulate(DType::F32, &[1, 1, 40], |_| lowest));
        [biased, relative].into_iter().for_each(|case| case.expect_of_both(on, |_| (0.0, NO_KEY)));
    }
}

on_every_target! {
    faint_keys = faint_keys_after_a_loud_one_count;
    long_means = long_rows_do_not_drift;
    huge_scores = equal_scores_of_any_size_weigh_alike;
    shared_score = a_score_that_all_keys_share_changes_nothing;
    sinks = sinks_of_any_size;
    caps = caps_of_any_size;
    values = values_of_any_size;
    largest_values = the_largest_values_stay_finite;
    value_scales = values_are_scaled_last;
    end_sinks = sinks_at_the_ends_of_f32;
    nan = nan_stays_in_its_row;
    lowest_bias = the_lowest_biases_hide_every_key;
}
