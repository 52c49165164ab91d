//! Random problems against `attn-ref`, in shards so that a GPU host compiles them side by side.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_within_bound, check, is_full_run};
use attn_cases::{Case, Operation};

const SHARDS: usize = 8;

fn more_seeds() -> Option<u64> {
    std::env::var("ATTN_TEST_SEEDS").ok().map(|count| count.parse().unwrap())
}

fn attention(shard: usize, on: On) {
    let more = 2000..2000 + more_seeds().unwrap_or(if is_full_run() { 16 } else { 0 });
    let seeds = generate::covering_seeds().iter().copied().chain(more);
    for seed in seeds.skip(shard).step_by(SHARDS) {
        // Few multiprocessors make each block run many items; many make it split keys.
        let runner = on.runner_with([Some(1), Some(3), None][seed as usize % 3]);
        let (name, mut case) = (format!("attention seed {seed}"), generate::attention(seed));
        // The CPU has no custom scores, and must give the same bits on any number of threads.
        let mut again = None;
        if let (On::Cpu(_), Operation::Attend { operands, .. }) = (on, &mut case.operation) {
            operands.extras.clear();
            again = Some(on.runner_with(Some(5)));
        }
        let results = check(&name, &case, &*runner);
        assert_within_bound(&name, &case, &results);
        let stretched = generate::stretched(&case, seed);
        assert_within_bound(&format!("stretched {name}"), &stretched, &runner.run(&stretched));
        assert!(runner.status().is_ok(), "stretched {name} reported a fault");
        assert!(again.unwrap_or(runner).run(&case) == results, "{name} gave other bits the second time");
    }
}

fn merge(seed: u64, on: On) -> Case {
    let mut case = generate::merge(seed);
    if let (On::Wgpu(_), Operation::Merge(merge)) = (on, &mut case.operation) {
        // As many as software Vulkan has bindings for.
        merge.parts.truncate(14);
    }
    case
}

fn other(generate: impl Fn(u64) -> Case, on: On) {
    for seed in 0..more_seeds().unwrap_or(0) + if is_full_run() { 16 } else { 8 } {
        // On one multiprocessor, a write counts as large.
        check(&format!("seed {seed}"), &generate(seed), &*on.runner_with((seed % 2 == 1).then_some(1)));
    }
}

on_every_target! {
    attention_0 = |on| attention(0, on);
    attention_1 = |on| attention(1, on);
    attention_2 = |on| attention(2, on);
    attention_3 = |on| attention(3, on);
    attention_4 = |on| attention(4, on);
    attention_5 = |on| attention(5, on);
    attention_6 = |on| attention(6, on);
    attention_7 = |on| attention(7, on);
    mla_writes = |on| other(generate::mla_write, on);
    appends = |on| other(generate::append, on);
    writes_from_f32 = |on| other(generate::write_from_f32, on);
    fused_writes = |on| other(generate::write, on);
    page_copies = |on| other(generate::page_copy, on);
    merges = |on| other(|seed| merge(seed, on), on);
}
