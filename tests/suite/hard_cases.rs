//! Kinds of fault that attention libraries are known for, each on an input whose answer is plain.

use crate::simple::{NAN, NO_KEY, Simple, ln, one_head};
use crate::support::On;
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Attention, CacheFormat, CacheLayout, Config, DType, MlaWrite, Queries, Target, Tensor};
use attn_ref::number::decode;

fn unused_slots_hold_anything(on: On) {
    for poison in [NAN, f64::INFINITY] {
        let mut case = Simple::paged(one_head(), 1, 1, &[&[0]], &[3]);
        for slot in 3..16 {
            case.set_keys(&[0, slot], poison);
            case.set_values(&[0, slot], poison);
        }
        case.set_page(0, &[1.0, 2.0, 6.0]);
        case.expect_rows(&on.open(), &[(3.0, ln(3))]);
    }
}

fn rows_that_see_nothing(on: On) {
    let mut case = Simple::paged(one_head().with_causal(true), 1, 4, &[&[0]], &[2]);
    case.set_page(0, &[2.0, 6.0]);
    case.expect_rows(&on.open(), &[(0.0, NO_KEY), (0.0, NO_KEY), (2.0, 0.0), (4.0, ln(2))]);
}

fn splits_that_see_nothing(on: On) {
    let mut case = Simple::dense(one_head(), 2, 1, 4096);
    case.set_values(&[], 5.0);
    let mask = case.buffers.tabulate(DType::Bool, &[2, 1, 1, 4096], |i| f64::from(i == 2 * 4096 - 1));
    case.operands.mask = Some(mask);
    case.expect_rows(&on.open(), &[(0.0, NO_KEY), (5.0, 0.0)]);
}

fn any_group_size(on: On) {
    for heads in [10, 12, 14, 32, 128] {
        let mut case =
            Simple::paged(Config::new(DType::BF16, heads, 2, 64).with_page_size(16), 1, 1, &[&[0]], &[3]);
        (0..6).for_each(|i| case.set_values(&[0, i / 2, i % 2], 1.0 + (i % 2) as f64));
        case.expect(&on.open(), |head| Some((if head < heads / 2 { 1.0 } else { 2.0 }, ln(3))));
    }
}

fn more_requests_than_a_grid_axis(on: On) {
    let mut case = Simple::paged(one_head(), 1, 1, &vec![&[0][..]; 65537], &vec![1; 65537]);
    case.set_page(0, &[3.0]);
    case.expect(&on.open_with(|device| device.multiprocessors = 2), |_| Some((3.0, 0.0)));
}

fn a_window_counts_keys_to_the_left(on: On) {
    let mut case = Simple::paged(one_head().with_causal(true).with_window_left(2), 1, 1, &[&[0]], &[5]);
    case.set_page(0, &[64.0, 32.0, 1.0, 2.0, 3.0]);
    case.expect_rows(&on.open(), &[(2.0, ln(3))]);
}

fn a_left_window_without_causality(on: On) {
    let mut case = Simple::dense(one_head().with_window_left(99), 1, 200, 1000);
    (968..1000).for_each(|key| case.set_values(&[0, key], 1.0));
    case.expect(&on.open(), |row| Some((32.0 / (299 - row) as f64, ln(299 - row))));
}

fn keys_and_values_interleaved_by_page(on: On) {
    let mut case = Simple::paged(one_head(), 3, 1, &[&[2, 1]], &[32]);
    let pool =
        case.buffers.tabulate(DType::BF16, &[3, 2, 1024], |i| [9.0, 1.0, 9.0, 2.0, 9.0, 4.0][i / 1024]);
    case.operands.k = Tensor::new(pool.buffer, DType::BF16, [3, 16, 1, 64]).with_strides([2048, 64, 64, 1]);
    case.operands.v = Some(case.operands.k.clone().with_offset(1024));
    case.expect_rows(&on.open(), &[(3.0, ln(32))]);
}

fn a_broadcast_mask_reaches_every_head(on: On) {
    let mut case = Simple::dense(Config::new(DType::F16, 4, 4, 64), 2, 32, 32);
    (0..64).for_each(|i| case.set_values(&[i / 32, i % 32], if i % 32 < 16 { 1.0 } else { 9.0 }));
    case.operands.mask =
        Some(case.buffers.tabulate(DType::Bool, &[1, 1, 32, 32], |i| f64::from(i % 32 < 16)));
    case.expect(&on.open(), |_| Some((1.0, ln(16))));
}

fn spare_capacity_and_a_dirty_workspace(on: On) {
    let table = [&[0][..], &[1], &[-1], &[-1], &[-1], &[-1], &[-1], &[-1]];
    let mut case = Simple::paged(one_head(), 2, 1, &table, &[2, 1, 0, 0, 0, 0, 0, 0]);
    case.set_page(0, &[1.0, 3.0]);
    case.set_page(1, &[7.0]);
    case.batch.queries =
        Queries::Ragged { indptr: case.buffers.indices(&[0, 1, 2, 2, 2, 2, 2, 2, 2]), tokens: 8 };

    let gpu = on.open();
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let (attention, batch) = (Attention::new(&gpu, case.config).unwrap(), case.batch.map(|id| &buffers[*id]));
    let mut workspace = gpu.upload(&vec![0xff; attention.workspace_bytes(&batch).unwrap()]).unwrap();
    let plan = attention.plan(&batch, &mut workspace).unwrap();
    attention.run(&plan, &case.operands.map(|id| &buffers[*id])).unwrap();
    let out = gpu.download(&buffers[case.operands.out.buffer]).unwrap();
    let rows: Vec<_> = out.chunks(128).map(|row| decode(DType::BF16, row)).collect();
    assert_eq!(rows, [2.0, 7.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
}

fn one_plan_serves_many_layers(on: On) {
    let gpu = on.open_with(|device| device.multiprocessors = 3);
    let table: Vec<_> = (0..200).collect();
    let mut case =
        Simple::paged(one_head(), 200, 1, &[&table[..]; 20], &[[3200].as_slice(), &[5; 19]].concat());
    let buffers = case.clone().into_case().upload(&gpu).unwrap();
    let attention = Attention::new(&gpu, case.config.clone()).unwrap();
    let batch = case.batch.map(|id| &buffers[*id]);
    let mut workspace = gpu.allocate(attention.workspace_bytes(&batch).unwrap()).unwrap();
    let plan = attention.plan(&batch, &mut workspace).unwrap();
    for value in [1.0, 2.0, 3.0] {
        case.set_values(&[], value);
        let layer = case.clone().into_case().upload(&gpu).unwrap();
        attention.run(&plan, &case.operands.map(|id| &layer[*id])).unwrap();
        let out = gpu.download(&layer[case.operands.out.buffer]).unwrap();
        assert!(out.chunks(2).all(|element| decode(DType::BF16, element) == value), "layer {value}");
    }
}

fn fp8_scales_apply(on: On) {
    let config = one_head().with_cache_type(DType::E4M3);
    for mut case in [Simple::paged(config.clone(), 1, 1, &[&[0]], &[2]), Simple::dense(config, 1, 1, 2)] {
        case.fill(&case.operands.q.clone(), &[0, 0, 0], 1.0);
        case.set_keys(&[0, 1, 0, 0], 4.0);
        case.set_page(0, &[2.0, 6.0]);
        case.operands = case.operands.with_scales(1.0, 0.25, 0.5);
        case.expect_rows(&on.open(), &[(2.46212, 1.31326)]);
    }
}

fn a_scale_of_any_sign(on: On) {
    for (scale, out, lse) in [(0.0, 4.0, ln(2)), (-1.0, 3.07577, 0.31326)] {
        let mut case = Simple::paged(one_head().with_scale(scale), 1, 1, &[&[0]], &[2]);
        case.fill(&case.operands.q.clone(), &[0, 0, 0], 1.0);
        case.set_keys(&[0, 1, 0, 0], 1.0);
        case.set_page(0, &[2.0, 6.0]);
        case.expect_rows(&on.open(), &[(out, lse)]);
    }
}

fn e4m3_is_not_fnuz(on: On) {
    for (byte, value) in [(0x40, 2.0), (0x80, 0.0), (0x01, 1.0 / 512.0), (0x7e, 448.0), (0x7f, NAN)] {
        let mut case = Simple::dense(one_head().with_cache_type(DType::E4M3), 1, 1, 1);
        case.buffers.0[case.operands.v.as_ref().unwrap().buffer].fill(byte);
        case.expect_rows(&on.open(), &[(value, 0.0)]);
    }
}

fn a_negative_slot_is_skipped(on: On) {
    let mut buffers = Buffers::default();
    let tokens = buffers.tabulate(DType::BF16, &[3, 1, 32], |i| [1.0, NAN, 2.0][i / 32]);
    let slots = buffers.tabulate(DType::I64, &[3], |i| [5.0, -1.0, 0.0][i]);
    let guarded = buffers.tabulate(DType::BF16, &[10, 1, 64], |_| 9.0);
    let cache = Tensor::new(guarded.buffer, DType::BF16, [8, 1, 64]).with_offset(64);
    let operation =
        Operation::WriteMla(MlaWrite::new(tokens.clone(), tokens, slots, cache, CacheFormat::BF16));
    let after = Case { buffers, operation }.run(&on.open()).unwrap();
    let expected = [9.0, 2.0, 9.0, 9.0, 9.0, 9.0, 1.0, 9.0, 9.0, 9.0];
    assert!(
        after[0].chunks(2).enumerate().all(|(i, element)| decode(DType::BF16, element) == expected[i / 64])
    );
}

fn nvfp4_scales_are_in_order(on: On) {
    let mut buffers = Buffers::default();
    let latent = buffers.tabulate(DType::BF16, &[4, 1, 64], |i| 6.0 * (i / 16 + 1) as f64);
    let rope = buffers.tabulate(DType::BF16, &[4, 1, 32], |_| 0.0);
    let write = MlaWrite::new(
        latent,
        rope,
        buffers.indices(&[0, 1, 2, 3]),
        buffers.output(DType::U8, &[1, 1, 128, 54]),
        CacheFormat::Nvfp4,
    );
    let operation = Operation::WriteMla(write.with_layout(CacheLayout::Shuffled));
    let after = &Case { buffers, operation }.run(&on.open()).unwrap()[0];
    for (token, group) in (0..16).map(|i| (i / 4, i % 4)) {
        assert_eq!(
            decode(DType::E4M3, &after[128 * 32 + 16 * token + group..]),
            (4 * token + group + 1) as f64
        );
        assert_eq!(after[group / 2 * 256 + 16 * token + group % 2 * 8..][..8], [0x77; 8]);
    }
}

fn empty_batches_and_caches(on: On) {
    Simple::dense(one_head(), 0, 3, 5).expect_rows(&on.open(), &[]);
    Simple::dense(one_head(), 2, 0, 5).expect_rows(&on.open(), &[]);
    Simple::dense(one_head(), 1, 2, 0).expect_rows(&on.open(), &[(0.0, NO_KEY); 2]);
    Simple::paged(one_head(), 0, 1, &[&[]], &[0]).expect_rows(&on.open(), &[(0.0, NO_KEY)]);
}

on_every_target! {
    unused_slots = unused_slots_hold_anything;
    blind_rows = rows_that_see_nothing;
    blind_splits = splits_that_see_nothing;
    group_sizes = any_group_size;
    huge_batch = more_requests_than_a_grid_axis;
    window_edge = a_window_counts_keys_to_the_left;
    open_window = a_left_window_without_causality;
    interleaved_pool = keys_and_values_interleaved_by_page;
    broadcast_mask = a_broadcast_mask_reaches_every_head;
    dirty_workspace = spare_capacity_and_a_dirty_workspace;
    reused_plan = one_plan_serves_many_layers;
    fp8_scales = fp8_scales_apply;
    scale_signs = a_scale_of_any_sign;
    e4m3_codes = e4m3_is_not_fnuz;
    negative_slot = a_negative_slot_is_skipped;
    nvfp4_scale_order = nvfp4_scales_are_in_order;
    nothing = empty_batches_and_caches;
}

/// Gigabytes: element offsets of 2^31 and 2^32, and page ids past 16 bits.
#[test]
#[ignore = "needs an H100: cargo xtask pack"]
fn cuda_offsets_are_64_bit() {
    let fp8 = |kv_heads| {
        Config::new(DType::BF16, kv_heads, kv_heads, 128).with_cache_type(DType::E4M3).with_page_size(16)
    };
    for gpu in [Target::Hopper, Target::Sm80].map(|target| On::Cuda(target).open()) {
        let mut signed = Simple::paged(fp8(8), 131073, 1, &[&[131072]], &[1]);
        signed.set_page(131072, &[3.0]);
        signed.expect(&gpu, |_| Some((3.0, 0.0)));

        // The second length is a whole tile, which the copy engine moves.
        let latent = Config::new(DType::BF16, 1, 1, 512).with_values_in_keys(512).with_page_size(64);
        let mut wrapping = Simple::paged(latent, 131073, 1, &[&[131072], &[131072]], &[1, 64]);
        wrapping.set_values(&[0], 7.0);
        wrapping.set_values(&[131072], 3.0);
        wrapping.expect_rows(&gpu, &[(3.0, 0.0), (3.0, ln(64))]);

        let mut narrowed = Simple::paged(fp8(4), 262150, 1, &[&[65541, 262149]], &[32]);
        [(65541, 2.0), (262149, 4.0), (5, 96.0)]
            .iter()
            .for_each(|(page, value)| narrowed.set_values(&[*page], *value));
        narrowed.expect(&gpu, |_| Some((3.0, ln(32))));
    }
}
