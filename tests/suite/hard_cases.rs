//! Kinds of fault that attention libraries are known for, each on an input whose answer is plain.

use crate::devices::On;
use crate::generate;
use crate::simple::{NAN, NO_KEY, Simple, ln, one_head};
use crate::support::check;
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{
    Append, Attention, CacheLayout, Config, DType, LseBase, Merge, MlaWrite, Partial, Queries, Scale, Target,
    Tensor,
};
use attn_ref::number::decode;

fn unused_slots_hold_anything(on: On) {
    for poison in [NAN, f64::INFINITY] {
        let mut case = Simple::paged(one_head(), 1, 1, &[&[0]], &[3]);
        for slot in 3..16 {
            case.set_keys(&[0, slot], poison);
            case.set_values(&[0, slot], poison);
        }
        case.set_page(0, &[1.0, 2.0, 6.0]);
        case.expect_rows(&*on.runner(), &[(3.0, ln(3))]);
    }
}

fn rows_that_see_nothing(on: On) {
    let mut case = Simple::paged(one_head().with_causal(true), 1, 4, &[&[0]], &[2]);
    case.set_page(0, &[2.0, 6.0]);
    case.expect_rows(&*on.runner(), &[(0.0, NO_KEY), (0.0, NO_KEY), (2.0, 0.0), (4.0, ln(2))]);
}

fn splits_that_see_nothing(on: On) {
    let mut case = Simple::dense(one_head(), 2, 1, 4096);
    case.set_values(&[], 5.0);
    let mask = case.buffers.tabulate(DType::Bool, &[2, 1, 1, 4096], |i| f64::from(i == 2 * 4096 - 1));
    case.operands.mask = Some(mask);
    case.expect_rows(&*on.runner(), &[(0.0, NO_KEY), (5.0, 0.0)]);
}

fn any_group_size(on: On) {
    for heads in [10, 12, 14, 32, 128] {
        let mut case =
            Simple::paged(Config::new(DType::BF16, heads, 2, 64).with_page_size(16), 1, 1, &[&[0]], &[3]);
        (0..6).for_each(|i| case.set_values(&[0, i / 2, i % 2], 1.0 + (i % 2) as f64));
        case.expect(&*on.runner(), |head| Some((if head < heads / 2 { 1.0 } else { 2.0 }, ln(3))));
    }
}

fn more_requests_than_a_grid_axis(on: On) {
    // Software Vulkan cannot loop over so many requests, so there it is their heads that pass the axis.
    let (requests, heads) = if matches!(on, On::Wgpu(_)) { (32769, 2) } else { (65537, 1) };
    let mut config = one_head();
    (config.heads, config.kv_heads) = (heads, heads);
    let mut case = Simple::paged(config, 1, 1, &vec![&[0][..]; requests], &vec![1; requests]);
    case.set_page(0, &[3.0]);
    case.expect(&*on.runner_with(Some(2)), |_| Some((3.0, 0.0)));
}

fn a_window_counts_keys_to_the_left(on: On) {
    let mut case = Simple::paged(one_head().with_causal(true).with_window_left(2), 1, 1, &[&[0]], &[5]);
    case.set_page(0, &[64.0, 32.0, 1.0, 2.0, 3.0]);
    case.expect_rows(&*on.runner(), &[(2.0, ln(3))]);
}

fn a_left_window_without_causality(on: On) {
    let mut case = Simple::dense(one_head().with_window_left(99), 1, 200, 1000);
    (968..1000).for_each(|key| case.set_values(&[0, key], 1.0));
    case.expect(&*on.runner(), |row| Some((32.0 / (299 - row) as f64, ln(299 - row))));
}

fn keys_and_values_interleaved_by_page(on: On) {
    let mut case = Simple::paged(one_head(), 3, 1, &[&[2, 1]], &[32]);
    let pool =
        case.buffers.tabulate(DType::BF16, &[3, 2, 1024], |i| [9.0, 1.0, 9.0, 2.0, 9.0, 4.0][i / 1024]);
    case.operands.k = Tensor::new(pool.buffer, DType::BF16, [3, 16, 1, 64]).with_strides([2048, 64, 64, 1]);
    case.operands.v = Some(case.operands.k.clone().with_offset(1024));
    case.expect_rows(&*on.runner(), &[(3.0, ln(32))]);
}

fn a_broadcast_mask_reaches_every_head(on: On) {
    let mut case = Simple::dense(Config::new(DType::F16, 4, 4, 64), 2, 32, 32);
    (0..64).for_each(|i| case.set_values(&[i / 32, i % 32], if i % 32 < 16 { 1.0 } else { 9.0 }));
    case.operands.mask =
        Some(case.buffers.tabulate(DType::Bool, &[1, 1, 32, 32], |i| f64::from(i % 32 < 16)));
    case.expect(&*on.runner(), |_| Some((1.0, ln(16))));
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
        case.expect_rows(&*on.runner(), &[(2.46212, 1.31326)]);
    }
}

fn a_scale_of_any_sign(on: On) {
    for (scale, out, lse) in [(0.0, 4.0, ln(2)), (-1.0, 3.07577, 0.31326)] {
        let mut case = Simple::paged(one_head().with_scale(scale), 1, 1, &[&[0]], &[2]);
        case.fill(&case.operands.q.clone(), &[0, 0, 0], 1.0);
        case.set_keys(&[0, 1, 0, 0], 1.0);
        case.set_page(0, &[2.0, 6.0]);
        case.expect_rows(&*on.runner(), &[(out, lse)]);
    }
}

fn e4m3_is_not_fnuz(on: On) {
    for (byte, value) in [(0x40, 2.0), (0x80, 0.0), (0x01, 1.0 / 512.0), (0x7e, 448.0), (0x7f, NAN)] {
        let mut case = Simple::dense(one_head().with_cache_type(DType::E4M3), 1, 1, 1);
        case.buffers.0[case.operands.v.as_ref().unwrap().buffer].fill(byte);
        case.expect_rows(&*on.runner(), &[(value, 0.0)]);
    }
}

/// That chip widens them by their bits: to f16, and by way of that to bf16 where values are in the keys.
#[test]
#[ignore = "needs the emulator: cargo xtask test --full"]
fn hip_gfx942_reads_every_fp8_code() {
    for (dtype, is_latent) in itertools::iproduct!([DType::E4M3, DType::E5M2], [false, true]) {
        let config = one_head().with_cache_type(dtype);
        let mut case =
            Simple::dense(if is_latent { config.with_values_in_keys(64) } else { config }, 256, 1, 1);
        let values = &mut case.buffers.0[case.operands.v.as_ref().unwrap_or(&case.operands.k).buffer];
        values.chunks_mut(64).zip(0..=255).for_each(|(row, code)| row.fill(code));
        case.expect_within(&*On::Hip(Target::Gfx942).runner(), [0.0, 1e-4], |code| {
            let value = decode(dtype, &[code as u8]);
            (!value.is_infinite()).then_some((value, if is_latent && value.is_nan() { NAN } else { 0.0 }))
        });
    }
}

fn a_negative_slot_is_skipped(on: On) {
    let mut buffers = Buffers::default();
    let tokens = buffers.tabulate(DType::BF16, &[3, 1, 32], |i| [1.0, NAN, 2.0][i / 32]);
    let slots = buffers.tabulate(DType::I64, &[3], |i| [5.0, -1.0, 0.0][i]);
    let [mla, k, v] = [64, 32, 32].map(|size| {
        let guarded = buffers.tabulate(DType::BF16, &[10, size], |_| 9.0);
        Tensor::new(guarded.buffer, DType::BF16, [2, 4, 1, size]).with_offset(size)
    });
    let append = Append::new(tokens.clone(), tokens.clone(), slots.clone(), k, v);
    for operation in
        [Operation::WriteMla(MlaWrite::new(tokens.clone(), tokens, slots, mla)), Operation::Append(append)]
    {
        for after in on.runner().run(&Case { buffers: buffers.clone(), operation }) {
            let expected = [9.0, 2.0, 9.0, 9.0, 9.0, 9.0, 1.0, 9.0, 9.0, 9.0];
            let slot = |i| i * 20 / after.len();
            assert!(
                after
                    .chunks(2)
                    .enumerate()
                    .all(|(i, element)| decode(DType::BF16, element) == expected[slot(i)])
            );
        }
    }
}

fn nvfp4_is_read_as_it_was_written(on: On) {
    let config = Config::new(DType::BF16, 1, 1, 96).with_values_in_keys(64).with_page_size(128);
    let mut case = Simple::paged(
        config.with_cache_type(DType::Nvfp4).with_cache_layout(CacheLayout::Shuffled),
        1,
        1,
        &[&[0]],
        &[4],
    );
    let latent = case.buffers.tabulate(DType::BF16, &[4, 1, 64], |i| 6.0 * (i / 16 + 1) as f64);
    let (rope, slots) =
        (case.buffers.tabulate(DType::BF16, &[4, 1, 32], |_| 0.0), case.buffers.indices(&[0, 1, 2, 3]));
    let write =
        MlaWrite::new(latent, rope, slots, case.operands.k.clone()).with_cache_layout(CacheLayout::Shuffled);
    let after = on
        .runner()
        .run(&Case { buffers: case.buffers.clone(), operation: Operation::WriteMla(write) })
        .remove(0);
    for (token, group) in (0..16).map(|i| (i / 4, i % 4)) {
        assert_eq!(
            decode(DType::E4M3, &after[128 * 32 + 16 * token + group..]),
            (4 * token + group + 1) as f64
        );
        assert_eq!(after[group / 2 * 256 + 16 * token + group % 2 * 8..][..8], [0x77; 8]);
    }

    case.buffers.0[case.operands.k.buffer] = after;
    let out = on.runner().run(&case.into_case()).remove(0);
    let columns = Vec::from_iter(out.chunks(2).map(|element| decode(DType::BF16, element)));
    assert_eq!(columns, [[42.0; 16], [48.0; 16], [54.0; 16], [60.0; 16]].concat());
}

/// Merges results of one row of 64, each given as its two buffers.
fn merged(on: On, parts: [&[Vec<u8>]; 2], base: LseBase) -> Vec<Vec<u8>> {
    let mut buffers = Buffers::default();
    let parts = parts.map(|part| {
        Partial::new(
            buffers.add(DType::BF16, &[1, 1, 64], part[0].clone()),
            buffers.add(DType::F32, &[1, 1], part[1].clone()),
        )
    });
    let merge = Merge::new(parts, buffers.output(DType::BF16, &[1, 1, 64]), base)
        .with_lse(buffers.output(DType::F32, &[1, 1]));
    on.runner().run(&Case { buffers, operation: Operation::Merge(merge) })
}

fn row(out: f64, lse: f64) -> Vec<Vec<u8>> {
    let mut buffers = Buffers::default();
    buffers.tabulate(DType::BF16, &[64], |_| out);
    buffers.tabulate(DType::F32, &[1], |_| lse);
    buffers.0
}

fn a_part_of_plus_infinity_is_empty(on: On) {
    for out in [0.0, NAN] {
        assert_eq!(merged(on, [&row(out, f64::INFINITY), &row(3.0, 0.0)], LseBase::E), row(3.0, 0.0));
    }
    assert_eq!(merged(on, [&row(0.0, f64::INFINITY); 2].map(Vec::as_slice), LseBase::Two), row(0.0, NO_KEY));
}

fn parts_of_any_size_merge(on: On) {
    for (lse, base) in [(-4e8, LseBase::E), (3e38, LseBase::E), (-3e38, LseBase::Two)] {
        assert_eq!(merged(on, [&row(1.0, lse), &row(3.0, lse)], base), row(2.0, lse));
    }
    let lowest = row(3.0, f32::MIN.into());
    assert_eq!(merged(on, [&row(0.0, NO_KEY), &lowest], LseBase::E), lowest);
    assert_eq!(merged(on, [&lowest, &row(0.0, NO_KEY)], LseBase::E), lowest);
    let huge = row(3e38, 0.0);
    assert_eq!(merged(on, [&huge, &huge], LseBase::Two), row(3e38, 1.0));
}

fn a_rope_part_may_be_the_wider(on: On) {
    for (size, rope) in [(64, 128), (64, 512), (128, 136)] {
        let whole =
            generate::plain(Config::new(DType::BF16, 16, 1, size + rope).with_values_in_keys(128), 1, 70);
        let mut parted = whole.clone();
        let Operation::Attend { operands, .. } = &mut parted.operation else { unreachable!() };
        let mut q_rope = operands.q.clone().with_offset(operands.q.offset + size);
        (operands.q.shape[2], q_rope.shape[2]) = (size, rope);
        operands.q_rope = Some(q_rope);
        assert!(check("in parts", &parted, &*on.runner()) == on.runner().run(&whole));
    }
}

fn values_in_the_keys_take_their_scale(on: On) {
    for (v_scale, out) in [(Scale::Unset, 1.5), (1.0.into(), 3.0)] {
        let mut case = Simple::dense(one_head().with_values_in_keys(64), 1, 1, 2);
        case.set_values(&[], 3.0);
        (case.operands.k_scale, case.operands.v_scale) = (0.5.into(), v_scale);
        case.expect_rows(&*on.runner(), &[(out, ln(2))]);
    }
}

fn nan_is_written_as_nan(on: On) {
    let mut buffers = Buffers::default();
    let tokens = buffers.tabulate(DType::BF16, &[1, 1, 8], |i| [NAN, 1e9, -1e9, -NAN][i % 4]);
    let [k, v] = [(); 2].map(|()| buffers.output(DType::E4M3, &[1, 1, 1, 8]));
    let operation = Operation::Append(Append::new(tokens.clone(), tokens, buffers.indices(&[0]), k, v));
    assert_eq!(on.runner().run(&Case { buffers, operation })[0], [0x7f, 0x7e, 0xfe, 0x7f].repeat(2));
}

fn empty_results_merge(on: On) {
    let nothing = merged(on, [&row(0.0, NO_KEY); 2].map(Vec::as_slice), LseBase::E);
    assert_eq!(nothing, row(0.0, NO_KEY));
    let something = merged(on, [&nothing, &row(5.0, 1.0)], LseBase::E);
    assert_eq!(something[0], row(5.0, 1.0)[0]);
    assert!((decode(DType::F32, &something[1]) - 1.0).abs() < 1e-6);
}

fn parts_merge_in_either_base(on: On) {
    for (base, lse) in [(LseBase::E, ln(4)), (LseBase::Two, 2.0)] {
        let [prefix, suffix] = [&[1.0; 3][..], &[5.0]].map(|values| {
            let mut case = Simple::paged(one_head().with_lse_base(base), 1, 1, &[&[0]], &[values.len()]);
            case.set_page(0, values);
            on.runner().run(&case.into_case())
        });
        let whole = merged(on, [&prefix, &suffix], base);
        assert_eq!(whole[0], row(2.0, lse)[0]);
        assert!((decode(DType::F32, &whole[1]) - lse).abs() < 1e-5);
    }
}

/// A window leaves out the leading keys; a mask leaves their splits in, with nothing to see.
fn a_sink_counts_once(on: On) {
    for (config, kv_len) in [(one_head().with_window_left(1), 512), (one_head(), 4096)] {
        let mut case = Simple::dense(config, 1, 1, kv_len);
        case.set_values(&[], 6.0);
        case.operands.sinks = Some(case.buffers.tabulate(DType::F32, &[1], |_| 0.0));
        case.operands.mask =
            Some(case.buffers.tabulate(DType::Bool, &[1, 1, 1, kv_len], |key| f64::from(key + 2 >= kv_len)));
        case.expect_rows(&*on.runner(), &[(4.0, ln(3))]);
    }
}

/// Frameworks hide keys with the most negative finite bias, or with one that is merely huge.
fn a_huge_negative_bias_hides_keys(on: On) {
    for huge in [f64::from(f32::MIN), -1e30, -1e9] {
        let mut case = Simple::dense(one_head().with_scale(0.3), 1, 1, 600);
        case.set_values(&[0, 599], 2.0);
        case.operands.bias = Some(
            case.buffers.tabulate(DType::F32, &[1, 1, 1, 600], |key| if key < 598 { huge } else { 0.0 }),
        );
        case.expect_rows(&*on.runner(), &[(1.0, ln(2))]);
    }
}

fn empty_batches_and_caches(on: On) {
    Simple::dense(one_head(), 0, 3, 5).expect_rows(&*on.runner(), &[]);
    Simple::dense(one_head(), 2, 0, 5).expect_rows(&*on.runner(), &[]);
    Simple::dense(one_head(), 1, 2, 0).expect_rows(&*on.runner(), &[(0.0, NO_KEY); 2]);
    Simple::paged(one_head(), 0, 1, &[&[]], &[0]).expect_rows(&*on.runner(), &[(0.0, NO_KEY)]);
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
    fp8_scales = fp8_scales_apply;
    scale_signs = a_scale_of_any_sign;
    e4m3_codes = e4m3_is_not_fnuz;
    negative_slot = a_negative_slot_is_skipped;
    nvfp4_scale_order = nvfp4_is_read_as_it_was_written;
    empty_merge = empty_results_merge;
    foreign_empty_merge = a_part_of_plus_infinity_is_empty;
    huge_merge = parts_of_any_size_merge;
    wide_rope = a_rope_part_may_be_the_wider;
    latent_scale = values_in_the_keys_take_their_scale;
    nan_write = nan_is_written_as_nan;
    merge_bases = parts_merge_in_either_base;
    sink_once = a_sink_counts_once;
    huge_bias = a_huge_negative_bias_hides_keys;
    nothing = empty_batches_and_caches;
    [gpus]
    dirty_workspace = spare_capacity_and_a_dirty_workspace;
    reused_plan = one_plan_serves_many_layers;
}

/// Gigabytes: element offsets of 2^31 and 2^32, and page ids past 16 bits.
#[test]
#[ignore = "needs an H100: cargo xtask pack"]
fn cuda_offsets_are_64_bit() {
    let fp8 = |kv_heads| {
        Config::new(DType::BF16, kv_heads, kv_heads, 128).with_cache_type(DType::E4M3).with_page_size(16)
    };
    for on in [On::Cuda(Target::Hopper), On::Cuda(Target::Sm80), On::Cpu(attn_cpu::Cpu::new().isa())] {
        let runner = on.runner();
        let mut signed = Simple::paged(fp8(8), 131073, 1, &[&[131072]], &[1]);
        signed.set_page(131072, &[3.0]);
        signed.expect(&*runner, |_| Some((3.0, 0.0)));

        // The second length is a whole tile, which TMA moves.
        let latent = Config::new(DType::BF16, 1, 1, 512).with_values_in_keys(512).with_page_size(64);
        let mut wrapping = Simple::paged(latent, 131073, 1, &[&[131072], &[131072]], &[1, 64]);
        wrapping.set_values(&[0], 7.0);
        wrapping.set_values(&[131072], 3.0);
        wrapping.expect_rows(&*runner, &[(3.0, 0.0), (3.0, ln(64))]);

        let mut narrowed = Simple::paged(fp8(4), 262150, 1, &[&[65541, 262149]], &[32]);
        [(65541, 2.0), (262149, 4.0), (5, 96.0)]
            .iter()
            .for_each(|(page, value)| narrowed.set_values(&[*page], *value));
        narrowed.expect(&*runner, |_| Some((3.0, ln(32))));
    }
}
