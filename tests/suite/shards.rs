//! Attending to a sequence in parts and merging them equals attending to it whole.

use crate::devices::On;
use crate::sequences::{Request, step};
use crate::support::assert_matches;
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Config, DType, Merge, Partial};

fn shards_equal_the_whole(on: On, config: Config, biased: bool) {
    let runner = on.runner();
    let requests = [Request::newest(0, 380..460), Request::newest(1, 700..701), Request::newest(2, 0..90)];
    let (tokens, heads, size) = (171, config.heads, config.value_size);
    let mut buffers = Buffers::default();
    // The cuts fall inside pages, tiles, windows and the queries' own tokens, and leave one part empty.
    let parts = [[0, 33], [33, 401], [401, usize::MAX]].map(|cuts| {
        let shard = requests.clone().map(|whole| {
            let [start, end] = cuts.map(|cut| cut.min(whole.keys.end));
            Request { keys: start..end, ..whole }
        });
        let [out, lse] = runner.run(&step(&config, &shard, biased, 1)).try_into().unwrap();
        Partial::new(
            buffers.add(DType::F16, &[tokens, heads, size], out),
            buffers.add(DType::F32, &[tokens, heads], lse),
        )
    });
    let merge = Merge::new(parts, buffers.output(DType::F16, &[tokens, heads, size]), config.lse_base)
        .with_lse(buffers.output(DType::F32, &[tokens, heads]));
    let merged = runner.run(&Case { buffers, operation: Operation::Merge(merge) });

    let whole = step(&config, &requests, biased, 2);
    assert_matches("the merged shards", &whole, &merged, &whole.reference().unwrap());
    assert!(runner.status().is_ok());
}

fn model() -> Config {
    Config::new(DType::F16, 4, 2, 64).with_page_size(16)
}

on_every_target! {
    causal = |on| shards_equal_the_whole(on, model().with_causal(true), false);
    windows = |on| shards_equal_the_whole(on, model().with_window_left(70).with_window_right(20), false);
    biases = |on| shards_equal_the_whole(on, model().with_causal(true).with_window_left(500), true);
}
