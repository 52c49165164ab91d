//! Random problems against `attn-ref`, in shards so that a GPU host compiles them side by side.

use crate::generate;
use crate::support::{On, check, is_full_run};

const SHARDS: u64 = 8;

fn attention(shard: u64, on: On) {
    let count = if is_full_run() { 128 } else { 32 };
    for seed in (shard..count).step_by(SHARDS as usize) {
        // Few multiprocessors make each block run many items; many make it split keys.
        let gpu =
            on.open_with(|device| device.multiprocessors = [1, 3, device.multiprocessors][seed as usize % 3]);
        let (name, case) = (format!("attention seed {seed}"), generate::attention(seed));
        let results = check(&name, &case, &gpu);
        assert!(case.run(&gpu).unwrap() == results, "{name} gave other bits the second time");
    }
}

fn mla_write(on: On) {
    let gpu = on.open();
    for seed in 0..if is_full_run() { 40 } else { 12 } {
        check(&format!("write seed {seed}"), &generate::mla_write(seed), &gpu);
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
    mla_writes = mla_write;
}
