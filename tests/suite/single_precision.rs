//! f32: as an output, and throughout.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_within_bound_if, check, is_full_run, reference};
use attn_cases::{Case, Comparison, Operation};
use attn_launch::{Config, DType, Target};
use attn_ref::number::{byte_offset, decode, encode};

/// One process would take longer to compile all cases than a GPU host allows a test.
const SHARDS: usize = 3;

/// Tensor cores keep 16 bits of each number, where TF32 keeps 11.
fn nothing_is_rounded_to_a_16_bit_type(generate: impl Fn(u64) -> Option<Case>, shard: usize, on: On) {
    let splits = matches!(on, On::Hip(target) | On::Cuda(target) if target != Target::Portable);
    let cases = generate::covering_seeds().iter().filter_map(|seed| Some((seed, generate(*seed)?)));
    for (seed, mut case) in cases.take(cases_on(on)).skip(shard).step_by(SHARDS) {
        if let (On::Cpu(_), Operation::Attend { operands, .. }) = (on, &mut case.operation) {
            operands.extras.clear();
        }
        let (runner, stretched) = (on.runner_with(Some(3)), generate::stretched(&case, *seed));
        assert_within_bound_if(
            splits,
            &format!("stretched seed {seed}"),
            &stretched,
            &runner.run(&stretched),
        );
        let results = check(&format!("seed {seed}"), &case, &*runner);
        let error = Comparison::new(&case.operation, 0, &results[0], &reference(&case)[0]).max_error;
        assert!(error < if splits { 2e-4 } else { 3e-5 }, "seed {seed} is off by {error}");
    }
}

/// A kernel in f32 is long, and slow to compile for the emulator.
fn cases_on(on: On) -> usize {
    match (on, is_full_run()) {
        (On::Cpu(_), _) | (On::Cuda(_), true) => usize::MAX,
        (_, true) => 8,
        _ => SHARDS,
    }
}

/// With and without splits.
fn an_f32_output_rounds_to_the_f16_one(on: On) {
    for (q_len, kv_len) in [(1, 2100), (40, 60)] {
        let narrow = generate::plain(Config::new(DType::F16, 4, 2, 72).with_page_size(16), q_len, kv_len);
        let (mut wide, narrow_out) = (narrow.clone(), narrow.operation.outputs()[0]);
        let Operation::Attend { operands, .. } = &mut wide.operation else { unreachable!() };
        operands.out = wide.buffers.output(DType::F32, &narrow_out.shape);
        let (narrow_bytes, wide_bytes) = (check("f16", &narrow, &*on.runner()), on.runner().run(&wide));
        for (at, element) in generate::indices(&narrow_out.shape).zip(wide_bytes[0].chunks(4)) {
            let mut rounded = [0; 2];
            encode(DType::F16, decode(DType::F32, element), &mut rounded);
            assert_eq!(narrow_bytes[0][byte_offset(narrow_out, &at)..][..2], rounded, "at {at:?}");
        }
    }
}

fn throughout(shard: usize, on: On) {
    nothing_is_rounded_to_a_16_bit_type(generate::attention_in_f32, shard, on);
}

fn throughout_but_the_cache(shard: usize, on: On) {
    nothing_is_rounded_to_a_16_bit_type(|seed| Some(generate::attention_from_f32(seed)), shard, on);
}

on_every_target! {
    throughout_0 = |on| throughout(0, on);
    throughout_1 = |on| throughout(1, on);
    throughout_2 = |on| throughout(2, on);
    throughout_but_the_cache_0 = |on| throughout_but_the_cache(0, on);
    throughout_but_the_cache_1 = |on| throughout_but_the_cache(1, on);
    throughout_but_the_cache_2 = |on| throughout_but_the_cache(2, on);
    output = an_f32_output_rounds_to_the_f16_one;
}
