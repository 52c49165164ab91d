//! Random problems against `attn-ref`, in shards so that a GPU host compiles them side by side.

use crate::generate;
use crate::support::{On, check, is_full_run, run};
use attn_cases::Case;

const SHARDS: usize = 8;

fn attention(shard: usize, on: On) {
    let more = if is_full_run() { 1000..1016 } else { 0..0 };
    let seeds = generate::covering_seeds().iter().copied().chain(more);
    for seed in seeds.skip(shard).step_by(SHARDS) {
        // Few multiprocessors make each block run many items; many make it split keys.
        let gpu =
            on.open_with(|device| device.multiprocessors = [1, 3, device.multiprocessors][seed as usize % 3]);
        let (name, case) = (format!("attention seed {seed}"), generate::attention(seed));
        let results = check(&name, &case, &gpu);
        assert!(run(&case, &gpu) == results, "{name} gave other bits the second time");
    }
}

fn other(generate: fn(u64) -> Case, on: On) {
    let gpu = on.open();
    for seed in 0..if is_full_run() { 16 } else { 8 } {
        check(&format!("seed {seed}"), &generate(seed), &gpu);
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
    page_copies = |on| other(generate::page_copy, on);
    merges = |on| other(generate::merge, on);
}
