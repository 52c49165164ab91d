//! Lists of keys, the grouped layout, the indexer and top-k, against `attn-ref`.

use crate::custom::Stripes;
use crate::devices::On;
use crate::simple::{NAN, Simple, ln, one_head};
use crate::support::{Runner, assert_within_bound, assert_within_bound_if, check, described, is_full_run};
use crate::{generate, sparse_layer};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{
    Attention, Batch, Cache, CacheLayout, Config, DType, Index, Keys, Operands, Queries, Status, Target,
    TopK, Write,
};
use attn_ref::number::{decode, encode};

const SHARDS: usize = 4;

/// As many as a full run takes, or else a sample.
fn seeds(all: u64, sample: u64) -> std::ops::Range<u64> {
    0..if is_full_run() { all } else { sample }
}

fn runner(on: On, seed: u64) -> Box<dyn Runner> {
    on.runner_with([Some(1), Some(3), None][seed as usize % 3])
}

/// The CPU has no custom scores.
fn for_target(mut case: Case, on: On) -> Case {
    if let (On::Cpu(_), Operation::Attend { operands, .. }) = (on, &mut case.operation) {
        operands.extras.clear();
    }
    case
}

fn check_attention(name: &str, case: Case, seed: u64, on: On) {
    let (case, runner) = (for_target(case, on), runner(on, seed));
    assert_within_bound(name, &case, &check(name, &case, &*runner));
    let stretched = generate::stretched(&case, seed);
    assert_within_bound(&format!("stretched {name}"), &stretched, &runner.run(&stretched));
}

/// Lists meet every other option.
fn lists(shard: usize, on: On) {
    let count = if is_full_run() || matches!(on, On::Cpu(_)) { usize::MAX } else { 2 };
    for (n, seed) in generate::covering_seeds().iter().enumerate().skip(shard).step_by(SHARDS).take(count) {
        // Each shard goes through all sizes of block.
        let turn = (n / SHARDS + 3 * shard) as u64;
        check_attention(
            &format!("seed {seed}, lists {turn}"),
            generate::with_lists(generate::attention(*seed), turn),
            *seed,
            on,
        );
    }
}

fn deepseek(heads: usize) -> Config {
    Config::new(DType::BF16, heads, 1, 576).with_values_in_keys(512).with_page_size(64)
}

fn grouped(config: Config) -> Config {
    config.with_cache_type(DType::E4M3).with_cache_layout(CacheLayout::Grouped)
}

fn slots(on: On) {
    let plain = Config::new(DType::F16, 6, 2, 64).with_page_size(3);
    let all = [(grouped(deepseek(20)), 1, 150), (deepseek(70), 2, 128), (plain, 9, 70)];
    for (n, (config, queries, entries)) in all.into_iter().enumerate().take(seeds(3, 1).count()) {
        check_attention(&format!("slots {n}"), generate::by_slot(config, queries, entries), n as u64, on);
    }
}

fn other_products(on: On) {
    let in_fp8 = (0..).filter_map(generate::attention_in_fp8).map(|case| (case, false));
    let in_f32 = (0..).filter_map(generate::attention_in_f32).map(|case| (case, true));
    let splits_f32 = !matches!(on, On::Cpu(_) | On::Wgpu(_) | On::Hip(Target::Portable));
    for (seed, (case, is_f32)) in
        in_fp8.take(seeds(3, 1).count()).chain(in_f32.take(seeds(3, 1).count())).enumerate()
    {
        let case = for_target(generate::with_lists(case, seed as u64), on);
        assert_within_bound_if(
            is_f32 && splits_f32,
            &format!("lists {seed}"),
            &case,
            &on.runner().run(&case),
        );
    }
}

fn grouped_caches(on: On) {
    for seed in seeds(6, 1) {
        let case = generate::attention_from_groups(seed, seed == 5);
        check_attention(
            &format!("grouped {seed}"),
            if seed % 2 == 1 { generate::with_lists(case, seed / 2) } else { case },
            seed,
            on,
        );
    }
}

fn cache_writes(on: On) {
    for seed in seeds(8, 2) {
        check(&format!("grouped write {seed}"), &generate::grouped_write(seed), &*on.runner());
        check(&format!("write of keys {seed}"), &generate::key_write(seed), &*on.runner());
    }
}

fn indexers(on: On) {
    for seed in seeds(18, 3) {
        check(&format!("indexer {seed}"), &generate::index(seed, seed % 5 != 2), &*runner(on, seed));
    }
}

fn top_k(on: On) {
    for seed in seeds(12, 3) {
        check(&format!("top-k {seed}"), &generate::top_k(seed), &*on.runner());
    }
}

/// The example's layer on a prompt, and each of its calls on the reference. The indexer's numbers are exact.
fn deepseeks_layer(on: On) {
    let (tokens, heads, chosen) =
        if matches!(on, On::Cuda(_)) && is_full_run() { (300, 128, 128) } else { (70, 2, 24) };
    let (config, pages, mut rng, mut buffers) = (
        sparse_layer::config(heads, chosen),
        tokens / 64 + 1,
        fastrand::Rng::with_seed(0),
        Buffers::default(),
    );
    let table = buffers.tabulate(DType::I32, &[1, pages], |i| (pages - 1 - i) as f64);
    let batch = Batch::paged(Queries::Uniform { len: tokens }, table, buffers.indices(&[tokens]));
    let [q, latent, rope] = [[heads, 576], [1, 512], [1, 64]]
        .map(|row| buffers.tabulate(DType::BF16, &[tokens, row[0], row[1]], |_| 2.0 * rng.f64() - 1.0));
    let [index_q, weights, index_k] = [
        (DType::E4M3, &[tokens, 64, 128][..]),
        (DType::F32, &[tokens, 64]),
        (DType::BF16, &[tokens, 1, 128]),
    ]
    .map(|(dtype, shape)| buffers.tabulate(dtype, shape, |_| rng.i8(-2..=2).into()));

    let cache =
        Cache::latent(buffers.output(DType::E4M3, &[pages, 64, 1, 656])).with_layout(CacheLayout::Grouped);
    let index_cache = Cache::with_scales_in_pages(buffers.output(DType::E4M3, &[pages, 64, 1, 132])).unwrap();
    let (lists, out) =
        (buffers.output(DType::I32, &[tokens, chosen]), buffers.output(DType::BF16, &[tokens, heads, 512]));
    let scales = index_cache.k_token_scales.clone().unwrap();
    let mut case = Case {
        buffers,
        operation: Operation::Write(Write::new(latent.clone(), rope.clone(), batch.clone(), cache.clone())),
    };
    for next in [
        Operation::Write(
            Write::of_keys(index_k.clone(), batch.clone(), index_cache.clone())
                .with_power_of_two_scales(true),
        ),
        Operation::Index(
            Index::new(batch.clone(), index_q.clone(), weights.clone(), index_cache.k, scales)
                .with_lists(lists.clone()),
        ),
        Operation::Attend {
            config: config.clone(),
            batch: batch.clone(),
            operands: Operands::latent(q.clone(), cache.k, out).with_key_lists(lists),
        },
    ] {
        let result = if let On::Cpu(_) = on { on.runner().run(&case) } else { case.reference().unwrap() }
            .swap_remove(0);
        assert!(result == case.reference().unwrap()[0]);
        let written = case.operation.outputs()[0].buffer;
        (case.buffers.0[written], case.operation) = (result, next);
    }
    let results = if let On::Cpu(_) = on {
        on.runner().run(&case)
    } else {
        let gpu = on.open();
        let (layer, buffers) =
            (sparse_layer::Layer::new(&gpu, config, pages).unwrap(), case.upload(&gpu).unwrap());
        let [q, latent, rope, index_q, weights, index_k] =
            [q, latent, rope, index_q, weights, index_k].map(|tensor| tensor.map(|id| &buffers[*id]));
        let out = layer.step(
            &batch.map(|id| &buffers[*id]),
            sparse_layer::Tokens { q, latent, rope, index_q, weights, index_k },
        );
        vec![gpu.download(&out.unwrap().buffer).unwrap()]
    };
    assert_within_bound("the layer", &case, &results);
}

/// Two requests of 256 keys with V = 3, of which the second lists five entries and the first `entries`, of `len` if that is given.
fn two_lists(keys: usize, dtype: DType, entries: [f64; 5], len: Option<f64>) -> Simple {
    let pages: Vec<_> = (0..16).collect();
    let mut case = Simple::paged(one_head(), 16, 1, &[&pages, &pages], &[256, 256]);
    case.set_values(&[], 3.0);
    case.config = case.config.with_block_lists(5, 1, keys);
    case.operands.key_lists =
        Some(case.buffers.tabulate(dtype, &[2, 5], |i| *entries.get(i).unwrap_or(&1.0)));
    case.operands.key_list_lens = len.map(|len| case.buffers.tabulate(dtype, &[2], |i| [len, 5.0][i]));
    case
}

fn bad_lists(on: On) {
    let gpu = on.open();
    let beyond = [
        (1, DType::I32, 256.0),
        (1, DType::I32, 2e9),
        (1, DType::I64, 2f64.powi(32)),
        (128, DType::I32, 2.0),
        (128, DType::I32, 2f64.powi(25)),
    ];
    let cases =
        beyond.map(|(keys, dtype, entry)| (keys, two_lists(keys, dtype, [0.0, -1.0, 1.0, entry, 0.0], None)));
    let lens = [6.0, -1.0].map(|len| (1, two_lists(1, DType::I32, [0.0; 5], Some(len))));
    for (keys, case) in cases.into_iter().chain(lens) {
        assert!(case.clone().into_case().check().is_err());
        case.expect(&gpu, |row| Some(if row == 0 { (NAN, NAN) } else { (3.0, ln(5 * keys)) }));
        assert_eq!(gpu.take_status().unwrap(), Status::BAD_LENGTH);
    }
    let mut case = two_lists(1, DType::I32, [0.0, 256.0, 1.0, 1.0, 0.0], None);
    (case.batch.keys, case.config.causal) = (Keys::Slots, false);
    assert!(case.clone().into_case().check().is_err());
    case.expect(&gpu, |row| Some(if row == 0 { (NAN, NAN) } else { (3.0, ln(5)) }));
    assert_eq!(gpu.take_status().unwrap(), Status::BAD_PAGE);
}

/// Two requests of one token on two pages of 64 keys, where every score is 16.
fn indexer_of(pages: [usize; 4], lens: [usize; 2]) -> Case {
    let mut buffers = Buffers::default();
    let table = buffers.tabulate(DType::I32, &[2, 2], |i| pages[i] as f64);
    let batch = Batch::paged(Queries::Uniform { len: 1 }, table, buffers.indices(&lens));
    let [q, weights, k, scales] = [
        (DType::E4M3, &[2, 1, 16][..]),
        (DType::F32, &[2, 1]),
        (DType::E4M3, &[2, 64, 1, 16]),
        (DType::F32, &[2, 64, 1]),
    ]
    .map(|(dtype, shape)| buffers.tabulate(dtype, shape, |_| 1.0));
    let index = Index::new(batch, q, weights, k, scales).with_scores(buffers.output(DType::F32, &[2, 120]));
    Case { buffers, operation: Operation::Index(index) }
}

fn bad_choices(on: On) {
    let gpu = on.open();
    for (pages, len, nan, status) in [
        ([0, 2, 0, 1], 120, 64, Status::BAD_PAGE),
        ([0, 1, 0, 1], 129, 0, Status::BAD_LENGTH),
        ([0, 1, 0, 1], 121, 0, Status::BAD_LENGTH),
    ] {
        let case = indexer_of(pages, [len, 120]);
        assert!(case.check().is_err());
        let scores = Vec::from_iter(gpu.run(&case)[0].chunks(4).map(|score| decode(DType::F32, score)));
        assert!(
            scores.iter().enumerate().all(|(n, score)| if (nan..120).contains(&n) {
                score.is_nan()
            } else {
                *score == 16.0
            }),
            "{scores:?}"
        );
        assert_eq!(gpu.take_status().unwrap(), status);
    }
    let mut buffers = Buffers::default();
    let top_k =
        TopK::new(buffers.tabulate(DType::F32, &[2, 3], |i| i as f64), buffers.output(DType::I32, &[2, 1]));
    let case = Case { operation: Operation::TopK(top_k.with_lens(buffers.indices(&[4, 3]))), buffers };
    assert!(case.check().is_err());
    assert_eq!(gpu.run(&case)[0], [-1i32, 2].map(i32::to_le_bytes).concat());
    assert_eq!(gpu.take_status().unwrap(), Status::BAD_LENGTH);
}

/// A table with room for 2^24 keys leaves the workspace four tokens at a time.
fn tokens_take_turns(on: On) {
    let mut case = indexer_of([0; 4], [0; 2]);
    let Operation::Index(index) = &mut case.operation else { unreachable!() };
    let table = case.buffers.add(DType::I32, &[1, 1 << 18], vec![0; 4 << 18]);
    index.batch = Batch::paged(Queries::Uniform { len: 10 }, table, case.buffers.indices(&[150]));
    let mut exact =
        |dtype, shape: &[usize]| case.buffers.tabulate(dtype, shape, |i| (i * i / 7 % 5) as f64 - 2.0);
    (index.q, index.weights) = (exact(DType::E4M3, &[10, 32, 32]), exact(DType::F32, &[10, 32]));
    (index.k, index.k_scales) = (exact(DType::E4M3, &[1, 64, 1, 32]), exact(DType::F32, &[1, 64, 1]));
    (index.scores, index.lists, index.list_lens) =
        (None, Some(case.buffers.output(DType::I32, &[10, 20])), None);
    assert_eq!(case.run(&on.open()).unwrap(), case.reference().unwrap());
}

on_every_target! {
    lists_0 = |on| lists(0, on);
    lists_1 = |on| lists(1, on);
    lists_2 = |on| lists(2, on);
    lists_3 = |on| lists(3, on);
    lists_of_slots = slots;
    lists_with_other_products = other_products;
    groups = grouped_caches;
    writes = cache_writes;
    indexer = indexers;
    best = top_k;
    layer = deepseeks_layer;
    [gpus]
    bad_entries = bad_lists;
    bad_indexers = bad_choices;
    turns = tokens_take_turns;
}

/// The bytes are those that vLLM's and SGLang's writers give, whose scales need not be powers of two, and may be 0.
#[test]
fn the_grouped_layout_is_the_one_of_656_bytes() {
    let mut row = [[0x38u8; 128], [0xc0; 128], [0x7e; 128], [0xfe; 128]].concat();
    row.extend([0.3f32, 2.0, f32::MIN_POSITIVE, 0.0].iter().flat_map(|scale| scale.to_le_bytes()));
    row.resize(656, 0);
    encode(DType::BF16, -5.0, &mut row[528 + 2 * 63..]);
    let mut buffers = Buffers::default();
    let (q, k) = (
        buffers.tabulate(DType::BF16, &[1, 1, 576], |i| f64::from(i == 575)),
        buffers.add(DType::E4M3, &[1, 1, 1, 656], row),
    );
    let operands = Operands::latent(q, k, buffers.output(DType::F32, &[1, 1, 512]))
        .with_lse(buffers.output(DType::F32, &[1, 1]));
    let operation = Operation::Attend {
        config: grouped(deepseek(1)).with_scale(1.0),
        batch: Batch::dense(1, 1, 1),
        operands,
    };
    let results = Case { buffers, operation }.reference().unwrap();
    let values = [0, 128, 256, 384].map(|column| decode(DType::F32, &results[0][4 * column..]));
    assert_eq!(values, [0.30078125, -4.0, 448.0 * f64::from(f32::MIN_POSITIVE), 0.0]);
    assert_eq!(decode(DType::F32, &results[1]), -5.0);
}

#[test]
fn mistakes_are_named() {
    let refusal = |mut case: Case, change: &dyn Fn(&mut Operation)| {
        change(&mut case.operation);
        format!("{}\n", case.check().unwrap_err())
    };
    let attention = |change: fn(&mut Config, &mut Batch<usize>, &mut Operands<usize>)| {
        refusal(generate::by_slot(grouped(deepseek(2)), 3, 8), &|operation| {
            let Operation::Attend { config, batch, operands } = operation else { unreachable!() };
            change(config, batch, operands);
        })
    };
    let index = |change: fn(&mut Index<usize>)| {
        refusal(indexer_of([0; 4], [9, 9]), &|operation| {
            let Operation::Index(index) = operation else { unreachable!() };
            change(index);
        })
    };
    let messages = [
        attention(|config, _, _| config.causal = true),
        attention(|config, _, _| config.sparsity = None),
        attention(|_, _, operands| operands.key_lists = None),
        attention(|config, _, _| *config = config.clone().with_key_lists(9)),
        attention(|config, _, _| *config = config.clone().with_block_lists(8, 0, 1)),
        attention(|config, _, _| *config = config.clone().with_block_lists(8, 2, 1 << 26)),
        attention(|config, _, _| config.query_type = DType::F16),
        attention(|config, _, _| config.value_size = 256),
        attention(|_, _, operands| operands.k.offset += 4),
        attention(|_, _, operands| operands.extras.extend(operands.key_lists.clone())),
        index(|index| index.scores = None),
        index(|index| index.batch.keys = Keys::Slots),
        index(|index| index.q.shape[2] = 8),
        index(|index| index.weights.shape[1] = 0),
    ];
    insta::assert_snapshot!(messages.concat());
}

#[test]
fn keys_listed_by_slot_have_no_positions_to_give_a_score_function() {
    let case = generate::by_slot(grouped(deepseek(2)), 3, 8);
    let Operation::Attend { config, batch, operands } = &case.operation else { unreachable!() };
    let attention = Attention::new(&described("H100"), config.clone()).unwrap().with_score::<Stripes>();
    let refusal = attention.check(batch, operands, |id| case.bytes(id).len()).unwrap_err();
    assert_eq!(refusal.to_string(), "score function: got one, expected none, as keys are listed by slot");
}
