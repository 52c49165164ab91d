//! The ways of ordering and splitting items that only some batches reach.

use crate::devices::On;
use crate::generate;
use crate::support::{assert_matches, check, reference};
use attn_cases::{Case, Operation};
use attn_launch::{Attention, Config, DType};

/// Checks a case on so many multiprocessors, and gives its (blocks, items).
fn run(case: &Case, multiprocessors: u32, on: On) -> (u32, u32) {
    let gpu = on.open_with(|device| device.multiprocessors = multiprocessors);
    let Operation::Attend { config, batch, operands } = &case.operation else { unreachable!() };
    let buffers = case.upload(&gpu).unwrap();
    let (batch, operands) = (batch.map(|id| &buffers[*id]), operands.map(|id| &buffers[*id]));
    let attention = Attention::new(&gpu, config.clone()).unwrap();
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    attention.run(&attention.plan(&batch, &mut workspace).unwrap(), &operands).unwrap();
    let results = [gpu.download(operands.out.buffer).unwrap()];
    assert_matches("the schedule", case, &results, &reference(case));
    let items = u32::from_le_bytes(*gpu.download(&workspace).unwrap().first_chunk().unwrap());
    (attention.strategy(&batch).unwrap().room.blocks, items)
}

fn model(kv_heads: usize) -> Config {
    Config::new(DType::BF16, 2 * kv_heads, kv_heads, 64).with_page_size(16).with_causal(true)
}

/// Four waves and a bit are too many for any request to be split as a whole.
fn a_last_wave_shares_the_idle_blocks(on: On) {
    let (blocks, _) = run(&generate::plain(model(1), 1, 48), 4, on);
    let kv_heads = 2 * blocks + 1;
    let case = generate::with_lens(model(kv_heads as usize), &[(1, 1100); 2]);
    let (_, items) = run(&case, 4, on);
    assert!(2 * kv_heads < items && items <= 5 * blocks, "{items} items on {blocks} blocks");
}

/// In proportion to its work, the long request would spill into a second wave.
fn a_long_request_among_short_ones_takes_one_wave(on: On) {
    let (blocks, _) = run(&generate::plain(model(1), 1, 48), 3, on);
    let shorts = 2 * blocks - 1;
    let lens = [vec![(1, 1500 * blocks as usize)], vec![(1, 20); shorts as usize]].concat();
    let (_, items) = run(&generate::with_lens(model(1), &lens), 3, on);
    assert!((blocks * 3 / 4..=blocks).contains(&(items - shorts)), "{items} items on {blocks} blocks");
}

/// Units that leave nearly half the device idle are split over several waves. A few too many are left to the tail.
fn splits_take_several_waves_only_if_that_ends_sooner(on: On) {
    let (blocks, _) = run(&generate::plain(model(1), 1, 48), 7, on);
    let items = |kv_heads: u32| run(&generate::with_lens(model(kv_heads as usize), &[(1, 14_000)]), 7, on).1;
    let (of_half, of_all) = (items(blocks / 2 + 1), items(blocks + 1));
    assert!(of_half > blocks && of_all <= 2 * blocks, "{of_half} and {of_all} items on {blocks} blocks");
}

/// Two groups, one of them nested, among requests that share nothing or too little.
fn shared_prefixes_are_items_of_their_own(on: On) {
    let copied = [(0, 0), (0, 0), (0, 2100), (1, 1100), (0, 1000), (2, 2100), (1, 1100), (0, 40), (0, 0)];
    let lens = Vec::from_iter((0..copied.len()).map(|request| (2, 2200 + 17 * request)));
    // The shortest of the three prefixes ends before the page by which the windows are grouped.
    for (config, prefixes) in
        [(model(2), 3), (model(2).with_window_left(2000).with_cache_type(DType::E4M3), 2)]
    {
        let case = generate::with_prefixes(config, &lens, &copied);
        let items = run(&case, 1, on).1;
        assert!(items >= 2 * (lens.len() as u32 + prefixes), "{items} items with {prefixes} prefixes");
        run(&case, 64, on);
    }
}

/// More members than an item holds, in two rounds of the search.
fn many_requests_share_a_prefix(on: On) {
    let config = Config::new(DType::BF16, 1, 1, 8).with_page_size(64).with_causal(true);
    let lens = Vec::from_iter((0..300).map(|request| (1, 700 + request % 9)));
    let (_, items) = run(&generate::with_prefixes(config, &lens, &[(0, 640); 300]), 2, on);
    assert!(items >= 300 + 300 / 32, "{items} items");
}

/// Either class may be the larger, and requests are ranked 256 at a time.
fn decodes_and_prefills_alternate(on: On) {
    let gpu = on.open_with(|device| device.multiprocessors = 3);
    let prefills = [(300, 300), (0, 9), (170, 400)];
    for decodes in [1, 9, 290] {
        let mut lens = Vec::from_iter((0..decodes).map(|i| (1, 1 + 37 * i % 90)));
        lens.splice(decodes / 2..decodes / 2, prefills);
        lens.push(prefills[2]);
        let case = generate::with_lens(model(1), &lens);
        check(&format!("{decodes} decodes"), &case, &gpu);
    }
}

on_every_target! {
    [gpus]
    last_wave = a_last_wave_shares_the_idle_blocks;
    skewed = a_long_request_among_short_ones_takes_one_wave;
    waves = splits_take_several_waves_only_if_that_ends_sooner;
    prefixes = shared_prefixes_are_items_of_their_own;
    crowd = many_requests_share_a_prefix;
    mixed = decodes_and_prefills_alternate;
}
