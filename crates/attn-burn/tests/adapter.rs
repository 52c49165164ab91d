//! The adapter against `attn-ref` and Burn's own attention, on each back end that is built.

use attn_burn::{
    CacheLayout, Config, DType, LseBase, PagedCache, Pairing, Requests, Rope, Status, attention, mask_hiding,
    mask_showing, merge, try_attention, try_attention_in, view,
};
use attn_cases::{Buffers, Case, Operation};
use attn_launch::{Batch, Keys, Operands, Queries};
use burn::prelude::*;
use burn::tensor::{DType as Burn, ops::AttentionModuleOptions};

/// Multiples of 1/4 up to 1.5, which every cache type but NVFP4 holds exactly.
fn random<const D: usize>(shape: [usize; D], seed: u64, device: &Device) -> Tensor<D> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_| f32::from(rng.i8(-6..=6)) / 4.0).collect();
    Tensor::from_data(TensorData::new(values, shape), device)
}

fn values<const D: usize>(tensor: &Tensor<D>) -> Vec<f32> {
    tensor.to_data().iter().collect()
}

#[track_caller]
fn assert_close<const D: usize>(got: &Tensor<D>, expected: &[f32], tolerance: f32) {
    let got = values(got);
    let worst = got.iter().zip(expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
    assert!(got.len() == expected.len() && worst <= tolerance, "off by {worst}");
}

/// One request by `attn-ref`, from `[tokens, heads, size]` tensors.
fn reference(config: &Config, [q, k, v]: [Tensor<3>; 3], bias: Option<Tensor<4>>) -> Vec<f32> {
    let (mut buffers, mut config) =
        (Buffers::default(), config.clone().with_cache_layout(CacheLayout::Plain));
    (config.query_type, config.cache_type, config.values_in_keys) = (DType::F32, DType::F32, false);
    (config.rope_cache_type, config.token_scales) = (None, false);
    let batch = Batch::new(1, Queries::Uniform { len: q.dims()[0] }, Keys::Dense { len: k.dims()[0] });
    let out = buffers.output(DType::F32, &[q.dims()[0], config.heads, config.value_size]);
    let mut add = |tensor: Tensor<4>| {
        let values = values(&tensor);
        buffers.tabulate(DType::F32, &tensor.dims(), |i| values[i].into())
    };
    let [q, k, v] = [q, k, v].map(|tensor| add(tensor.unsqueeze()));
    let mut operands = Operands::new(q, k, v, out);
    operands.bias = bias.map(add);
    let out = Case { buffers, operation: Operation::Attend { config, batch, operands } }.reference().unwrap();
    out[0].as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn f32_is_rounded_only_on_request(device: Device) {
    // Thirds have no end in binary.
    let [q, k, v] = [1, 2, 3].map(|seed| random([1, 1, 20, 64], seed, &device) / 3.0);
    let expected = reference(
        &Config::new(DType::F32, 1, 1, 64),
        [&q, &k, &v].map(|x| x.clone().reshape([20, 1, 64])),
        None,
    );
    assert_close(
        &attention(q.clone(), k.clone(), v.clone(), None, None, Default::default()),
        &expected,
        // Tensor cores keep 16 bits of each number.
        1e-5,
    );
    let rounded = try_attention_in(DType::F16, q, k, v, None, None, Default::default()).unwrap();
    assert_close(&rounded, &expected, 1e-3);
    assert!(
        rounded.dtype() == Burn::F32
            && values(&rounded).iter().zip(expected).any(|(a, b)| (a - b).abs() > 1e-5)
    );
}

fn a_later_call_gives_a_bad_page_as_an_error(device: Device) {
    let config = Config::new(DType::F32, 1, 1, 8);
    let (cache, q) = (PagedCache::new(&config, 1, &device).unwrap(), random([1, 1, 8], 0, &device));
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, &device);
    let requests = Requests::new(1, ints(&[0, 1]), ints(&[1]).unsqueeze(), ints(&[1])).unwrap();
    let plan = requests.plan(&config).unwrap();
    let error = (0..10_000).find_map(|_| {
        let out = cache.attend(&plan, q.clone());
        out.inspect(|out| assert!(values(out).iter().all(|value| value.is_nan()))).err()
    });
    assert_eq!(error, Some(attn_burn::Error::Reported(Status::BAD_PAGE)));
    assert_eq!(attn_burn::take_status(&device), Ok(Status::BAD_PAGE));
}

fn dense_matches_the_reference(device: Device) {
    // Views that are transposed, sliced, and not yet computed. Burn pads rows of 72.
    let q = random([2, 19, 4, 72], 1, &device).swap_dims(1, 2) * 2.0;
    let k = random([2, 2, 72, 45], 2, &device).swap_dims(2, 3);
    let v = random([2, 2, 50, 40], 3, &device).narrow(2, 5, 45);
    let (bias, mask) =
        (random([1, 4, 19, 45], 4, &device), random([2, 1, 19, 45], 5, &device).greater_elem(0.0));
    let mask = mask
        .slice_assign([0..1, 0..1, 3..4, 0..45], Tensor::<4>::zeros([1, 1, 1, 45], &device).equal_elem(0.0));
    let options = AttentionModuleOptions { scale: Some(0.1), softcap: Some(4.0), is_causal: true };
    let config = Config::new(DType::F32, 4, 2, 72)
        .with_value_size(40)
        .with_scale(0.1)
        .with_soft_cap(4.0)
        .with_causal(true);

    let out = try_attention(q.clone(), k.clone(), v.clone(), Some(mask.clone()), Some(bias.clone()), options)
        .unwrap();
    // A lazy op on the result must see it written.
    let out = out.swap_dims(1, 2) + 1.0;
    for request in 0..2 {
        let own =
            |tensor: &Tensor<4>| tensor.clone().narrow(0, request, 1).squeeze_dim::<3>(0).swap_dims(0, 1);
        let hidden = mask.clone().narrow(0, request, 1).expand([1, 4, 19, 45]);
        let expected = reference(
            &config,
            [&q, &k, &v].map(own),
            Some(bias.clone().mask_fill(hidden, f32::NEG_INFINITY)),
        );
        assert_close(&(out.clone().narrow(0, request, 1) - 1.0), &expected, 1e-5);
    }
}

fn dense_is_a_drop_in(device: Device) {
    let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
    // On tensor cores, Burn's own f32 products are only TF32.
    let one = Tensor::<2>::full([32, 32], 1.0 + 1.0 / 4096.0, &device);
    let of_burn = if values(&one.clone().matmul(one))[0] == 32.0 { 1e-3 } else { 1e-5 };
    for (size, dtype, tolerance) in
        [(32, Burn::F32, of_burn), (32, Burn::F16, 3e-3), (13, Burn::F32, of_burn), (520, Burn::F32, 5e-3)]
    {
        let [q, k, v] =
            [(9, 1), (20, 2), (20, 3)].map(|(len, seed)| random([1, 2, len, size], seed, &device));
        let mask = Some(random([1, 2, 9, 20], 4, &device).greater_elem(0.5));
        let expected = burn::tensor::module::attention_fallback(
            q.clone(),
            k.clone(),
            v.clone(),
            mask.clone(),
            None,
            options,
        );
        let [q, k, v] = [q, k, v].map(|tensor| tensor.cast(dtype));
        let served = try_attention(q.clone(), k.clone(), v.clone(), mask.clone(), None, options).is_ok();
        let out = attention(q, k, v, mask, None, options);
        assert_eq!((served, out.dtype()), (size <= 512, dtype));
        assert_close(&out, &values(&expected), tolerance);
    }
}

/// Prefills 20 tokens into pages 3 and 1, forks the request, and runs a decode beside a chunk of two.
fn serve(config: &Config, device: &Device, tolerance: f32) {
    let Config { heads, kv_heads, head_size, value_size, .. } = *config;
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, device);
    let (q, k) = (random([23, heads, head_size], 1, device), random([23, kv_heads, head_size], 2, device));
    let split = |whole: Tensor<3>| {
        (whole.clone().narrow(2, 0, value_size), whole.narrow(2, value_size, head_size - value_size))
    };
    let v = if config.values_in_keys {
        split(k.clone()).0
    } else {
        random([23, kv_heads, value_size], 3, device)
    };
    let mut cache = PagedCache::new(config, 4, device).unwrap().with_scales(0.5, 0.5).unwrap();
    let append = |cache: &mut PagedCache, first, slots: &[i32]| {
        let [k, v] = [&k, &v].map(|all| all.clone().narrow(0, first, slots.len()));
        if config.values_in_keys {
            cache.write_mla_cache(v, split(k).1, ints(slots))
        } else {
            cache.append(k, v, ints(slots))
        }
        .unwrap();
    };
    append(&mut cache, 0, &Vec::from_iter((48..64).chain(16..20)));
    cache.copy_pages(ints(&[1]), ints(&[0])).unwrap();
    append(&mut cache, 20, &[20, 4, 5]);

    let table = Tensor::from_data([[3, 1, -1], [3, 0, -1]], device);
    let requests = Requests::new(3, ints(&[0, 1, 3]), table, ints(&[21, 22])).unwrap();
    let (plan, queries) = (requests.plan(config).unwrap(), q.clone().narrow(0, 20, 3));
    let out = match config.values_in_keys {
        true => cache.attend_mla(&plan, split(queries.clone()).0, split(queries).1),
        false => cache.attend(&plan, queries),
    };
    let expected = [&[20][..], &[21, 22]].map(|own| {
        let all = ints(&Vec::from_iter((0..20).chain(own.iter().copied())));
        reference(
            config,
            [q.clone().select(0, ints(own)), k.clone().select(0, all.clone()), v.clone().select(0, all)],
            None,
        )
    });
    assert_close(&out.unwrap(), &expected.concat(), tolerance);
    assert!(attn_burn::take_status(device).unwrap().is_ok());
}

fn paged_caches_match_the_reference(device: Device) {
    let model = |dtype| Config::new(dtype, 6, 2, 64).with_page_size(16).with_causal(true);
    serve(&model(DType::F32), &device, 1e-5);
    serve(&model(DType::F16).with_cache_type(DType::E4M3).with_window_left(9), &device, 2e-3);
    // A token's scale takes its numbers off the grid of fp8.
    serve(&model(DType::F16).with_cache_type(DType::E4M3).with_token_scales(true), &device, 6e-2);
}

fn mla_caches_match_the_reference(device: Device) {
    let model =
        |dtype| Config::new(dtype, 4, 1, 576).with_values_in_keys(512).with_page_size(16).with_causal(true);
    serve(&model(DType::F32), &device, 1e-5);
    serve(&model(DType::F16).with_cache_layout(CacheLayout::Shuffled), &device, 2e-3);
    serve(&model(DType::F16).with_cache_type(DType::E4M3).with_rope_cache_type(DType::F16), &device, 2e-3);
}

/// One request of `len` tokens, all of them queries, in the pages of a new cache.
fn prompt(config: &Config, [k, v]: [&Tensor<3>; 2]) -> (PagedCache, Requests) {
    let ([len, ..], device) = (k.dims(), k.device());
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, &device);
    let pages = Tensor::<1, Int>::arange(0..len.div_ceil(config.page_size) as i64, &device).flip([0]);
    let mut cache = PagedCache::new(config, pages.dims()[0], &device).unwrap();
    let requests =
        Requests::new(len, ints(&[0, len as i32]), pages.unsqueeze(), ints(&[len as i32])).unwrap();
    cache.write(k.clone(), v.clone(), &requests, |write| write).unwrap();
    (cache, requests)
}

fn options_reach_the_kernel(device: Device) {
    let config = Config::new(DType::F32, 2, 2, 16).with_page_size(4);
    let [q, k, v] = [1, 2, 3].map(|seed| random([9, 2, 16], seed, &device));
    let (cache, requests) = prompt(&config, [&k, &v]);
    let bias = random([1, 2, 9, 9], 4, &device).swap_dims(2, 3);
    let hidden = random([1, 1, 9, 9], 5, &device).greater_elem(0.5);
    let both = bias.clone().mask_fill(hidden.clone().expand([1, 2, 9, 9]), f32::NEG_INFINITY);
    let expected = reference(&config, [q.clone(), k, v * 2.0], Some(both));
    for mask in [mask_hiding(hidden.clone()), mask_showing(hidden.bool_not())] {
        let two = view(Tensor::<1>::full([2], 2.0, &device));
        let out = cache.attend_with(&requests.plan(&config).unwrap(), q.clone(), |operands| {
            operands.with_mask(mask).with_bias(view(bias.clone())).with_scales(1.0, 1.0, two)
        });
        assert_close(&out.unwrap(), &expected, 2e-5);
    }
}

/// With one key, the output is its latent.
fn a_key_scale_serves_all_of_an_mla_cache(device: Device) {
    let config = Config::new(DType::F32, 1, 1, 16).with_values_in_keys(8);
    let [latent, rope] = [1, 2].map(|seed| random([1, 1, 8], seed, &device));
    let (mut cache, requests) = prompt(&config, [&latent, &rope]);
    let k_scale = || view(Tensor::<1>::full([1], 4.0, &device)).into();
    let scaled = |mut write: attn_burn::Write<_>| {
        write.k_scale = k_scale();
        write
    };
    cache.write(latent.clone(), rope, &requests, scaled).unwrap();
    let out = cache.attend_with(
        &requests.plan(&config).unwrap(),
        random([1, 1, 16], 3, &device),
        |mut operands| {
            operands.k_scale = k_scale();
            operands
        },
    );
    assert_close(&out.unwrap(), &values(&latent), 0.0);
}

/// Queries of zeros weigh the one listed key and the sink alike.
fn lists_and_sinks_reach_the_kernel(device: Device) {
    let config = Config::new(DType::F32, 1, 1, 8).with_page_size(2).with_key_lists(2);
    let (v, chosen) = (random([3, 1, 8], 1, &device), Tensor::<1, Int>::from_data([2, 0, 1], &device));
    let (cache, requests) = prompt(&config, [&v, &v]);
    let lists = Tensor::stack::<2>(vec![chosen.zeros_like() - 1, chosen.clone()], 1);
    let out = cache.attend_with(&requests.plan(&config).unwrap(), v.zeros_like(), |operands| {
        operands.with_key_lists(view(lists)).with_sinks(view(Tensor::<1>::zeros([1], &device)))
    });
    assert_close(&out.unwrap(), &values(&(v.select(0, chosen) / 2.0)), 1e-6);
}

fn packed_sequences_need_no_cache(device: Device) {
    let (config, qkv) = (Config::new(DType::F32, 2, 2, 24), random([12, 6, 24], 1, &device));
    let parts = |first, len| [0, 2, 4].map(|head| qkv.clone().narrow(0, first, len).narrow(1, head, 2));
    let plan =
        Requests::packed(12, Tensor::from_data([0, 5, 5, 12], &device)).unwrap().plan(&config).unwrap();
    let [q, k, v] = parts(0, 12);
    let expected = [parts(0, 5), parts(5, 7)].map(|own| reference(&config, own, None));
    assert_close(&plan.attend(q, k, v, |none| none).unwrap(), &expected.concat(), 1e-5);
}

fn shards_merge_into_the_whole(device: Device) {
    let config = Config::new(DType::F32, 2, 2, 16).with_page_size(4).with_causal(true);
    let [q, k, v] = [1, 2, 3].map(|seed| random([6, 2, 16], seed, &device));
    let shard = |first: usize, len| {
        let batch = Batch::dense(1, 6, len).with_causal_offset(0).with_key_offset(first as i64);
        let [k, v] = [&k, &v].map(|all| all.clone().narrow(0, first, len).unsqueeze::<4>());
        let plan = Requests::from_batch(batch, &device).unwrap().plan(&config).unwrap();
        plan.attend_with_lse(q.clone(), k, v, |none| none).unwrap()
    };
    let (out, lse) = merge(&[shard(0, 2), shard(2, 4)], LseBase::E).unwrap();
    let (cache, requests) = prompt(&config, [&k, &v]);
    let (_, whole) = cache.attend_with_lse(&requests.plan(&config).unwrap(), q.clone(), |none| none).unwrap();
    assert_close(&lse, &values(&whole), 1e-5);
    assert_close(&out, &reference(&config, [q, k, v], None), 1e-5);
}

/// With one key, the output is its value. Nothing is read until the end, and other work keeps fusion's blocks open.
fn calls_keep_their_order(device: Device) {
    let (config, zeros) = (Config::new(DType::F32, 1, 1, 8), Tensor::<3>::zeros([1, 1, 8], &device));
    let (mut cache, requests) = prompt(&config, [&zeros, &zeros]);
    let (plan, mut other, mut rng) =
        (requests.plan(&config).unwrap(), zeros.clone(), fastrand::Rng::with_seed(1));
    let mut lazy = |value: f32| (0..rng.usize(..4)).fold(zeros.clone() + value, |row, _| row * 1.0);
    let outs = Vec::from_iter((0..40).map(|step| {
        let (q, row) = (lazy(0.0), lazy(step as f32));
        other = other.clone() + 1.0;
        cache.write(row.clone(), row, &requests, |write| write).unwrap();
        cache.attend(&plan, q).unwrap()
    }));
    assert_close(&Tensor::cat(outs, 0), &Vec::from_iter((0..320).map(|i| (i / 8) as f32)), 0.0);
    assert_close(&other, &[40.0; 8], 0.0);
}

fn a_rope_table_may_be_transposed(device: Device) {
    let (config, x) = (Config::new(DType::F32, 1, 1, 8), random([8, 1, 8], 1, &device));
    let ((mut cache, requests), table) = (prompt(&config, [&x, &x]), random([8, 8], 2, &device).transpose());
    let [plain, transposed] = [Tensor::<2>::from_data(table.to_data(), &device), table].map(|table| {
        let rope = Rope::new(view(table), Pairing::Halves);
        cache
            .write_with_queries([&x; 3].map(Tensor::clone), &requests, |write| write.with_rope(rope))
            .unwrap()
    });
    assert_close(&transposed, &values(&plain), 0.0);
}

/// Only the launch finds that a list lies outside its buffer.
fn a_cache_outlives_a_failed_write(device: Device) {
    let (config, row) = (Config::new(DType::F32, 1, 1, 8), random([1, 1, 8], 1, &device));
    let (mut cache, requests) = prompt(&config, [&row, &row]);
    let mut slots = attn_burn::Slots::from(&requests);
    if let attn_burn::Slots::Derived(Batch { keys: Keys::Table { lens, .. }, .. }) = &mut slots {
        lens.offset = 1 << 20;
    }
    let refusal = cache
        .write(row.clone(), row.clone() * 2.0, slots, |write| write)
        .and_then(|()| attn_burn::take_status(&device));
    assert!(refusal.unwrap_err().to_string().contains("key lengths"));
    assert_close(&cache.attend(&requests.plan(&config).unwrap(), row.clone()).unwrap(), &values(&row), 0.0);
    assert!(attn_burn::take_status(&device).unwrap().is_ok());
}

fn mistakes_are_errors(device: Device) {
    let config = Config::new(DType::F32, 2, 1, 8).with_page_size(4);
    let (mut cache, rows) =
        (PagedCache::new(&config, 2, &device).unwrap(), |heads| random([1, heads, 8], 0, &device));
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, &device);
    let requests = || Requests::new(1, ints(&[0, 1]), Tensor::from_data([[0]], &device), ints(&[1])).unwrap();
    let dense = |mask: [usize; 4]| {
        let [q, mask] = [[1, 2, 3, 8], mask].map(|shape| random(shape, 0, &device));
        try_attention(q.clone(), q.clone(), q, Some(mask.greater_elem(0.0)), None, Default::default())
            .map(drop)
    };
    let plan = requests().plan(&config).unwrap();
    let with_sinks = |cache: &PagedCache, sinks| {
        cache.attend_with(&plan, rows(2), |operands| operands.with_sinks(sinks)).map(drop)
    };
    let errors = [
        cache.append(rows(2), rows(2), ints(&[0])),
        cache.append(rows(1), rows(1), ints(&[0, 1])),
        cache.write_mla_cache(rows(1), rows(1), ints(&[0])),
        cache.attend(&requests().plan(&config).unwrap(), rows(3)).map(drop),
        cache.attend(&requests().plan(&config.clone().with_causal(true)).unwrap(), rows(2)).map(drop),
        PagedCache::new(&config, usize::MAX, &device).map(drop),
        dense([1, 2, 3, 2]),
        with_sinks(&cache, view(ints(&[0, 0]))),
        with_sinks(&cache, view(random([4], 0, &device)).with_offset(2)),
        cache.attend_with(&plan, rows(2), |operands| operands.with_lse(view(rows(2)))).map(drop),
        cache.attend_with(&plan, rows(2), |operands| operands.clone().with_bias(operands.out)).map(drop),
        cache.write(rows(1), rows(1), &requests(), |write| write.with_queries(view(rows(2)), view(rows(2)))),
    ];
    let messages = String::from_iter(errors.map(|result| format!("{}\n", result.unwrap_err())));
    insta::assert_snapshot!("mistakes", messages);
}

#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs cooperative matrices: cargo xtask test"]
fn spirv_matrices_serve_burn() {
    let (_alone, device) = (DEVICE.lock(), Device::wgpu(DeviceKind::DefaultDevice));
    let [q, k, v] = [1, 2, 3].map(|seed| random([1, 1, 20, 32], seed, &device));
    let (config, rows) =
        (Config::new(DType::F16, 1, 1, 32), [&q, &k, &v].map(|x| x.clone().reshape([20, 1, 32])));
    let out = try_attention_in(DType::F16, q, k, v, None, None, Default::default()).unwrap();
    assert_close(&out, &reference(&config, rows, None), 2e-3);
    // This is the client that Burn has opened.
    assert_eq!(attn_launch::Gpu::wgpu(0).unwrap().target_for(&config), attn_launch::Target::Coopmat);
}

macro_rules! back_ends {
    ($($module:ident, $feature:literal, $needs:literal = $on:expr;)*) => {$(
        #[cfg(feature = $feature)]
        mod $module {
            use super::*;
            back_ends!(@ $needs, $on, dense_matches_the_reference, dense_is_a_drop_in, paged_caches_match_the_reference,
                mla_caches_match_the_reference, mistakes_are_errors, bad_slots_are_reported,
                a_cache_moves_between_threads, a_cache_outlives_a_failed_write, a_rope_table_may_be_transposed, calls_keep_their_order, options_reach_the_kernel,
                a_key_scale_serves_all_of_an_mla_cache, lists_and_sinks_reach_the_kernel,
                packed_sequences_need_no_cache, shards_merge_into_the_whole,
                f32_is_rounded_only_on_request, a_later_call_gives_a_bad_page_as_an_error);
        }
    )*};
    (@ $needs:literal, $on:expr, $($test:ident),*) => {$(
        #[test]
        #[ignore = $needs]
        fn $test() {
            // A device has one status.
            let _alone = DEVICE.lock();
            super::$test($on);
        }
    )*};
}

fn bad_slots_are_reported(device: Device) {
    let mut cache = PagedCache::new(&Config::new(DType::F32, 1, 1, 8), 2, &device).unwrap();
    let rows = random([1, 1, 8], 0, &device);
    cache.append(rows.clone(), rows, Tensor::from_data([2], &device)).unwrap();
    assert_eq!(attn_burn::take_status(&device), Ok(Status::BAD_SLOT));
}

/// With one key, the output is its value.
fn a_cache_moves_between_threads(device: Device) {
    let config = Config::new(DType::F32, 1, 1, 8);
    let mut cache = PagedCache::new(&config, 1, &device).unwrap();
    let ints = |values: &[i32]| Tensor::<1, Int>::from_data(values, &device);
    let requests = Requests::new(1, ints(&[0, 1]), ints(&[0]).unsqueeze(), ints(&[1])).unwrap();
    let plan = requests.plan(&config).unwrap();
    for seed in 0..3 {
        let row = random([1, 1, 8], seed, &device);
        std::thread::scope(|scope| {
            drop(scope.spawn(|| cache.append(row.clone(), row.clone(), ints(&[0])).unwrap()))
        });
        assert_close(&cache.attend(&plan, row.clone()).unwrap(), &values(&row), 0.0);
    }
}

const _: () = {
    const fn is_shareable<T: std::fmt::Debug + Send + Sync + 'static>() {}
    is_shareable::<(PagedCache, Requests, attn_burn::Plan)>();
};

static DEVICE: std::sync::Mutex<()> = std::sync::Mutex::new(());

back_ends! {
    wgpu_portable, "wgpu", "needs Vulkan: cargo xtask test" = Device::wgpu(DeviceKind::DefaultDevice);
    hip_gfx950, "rocm", "needs an AMD GPU" = Device::rocm(0);
    cuda_fastest, "cuda", "needs an NVIDIA GPU" = Device::cuda(0);
}
