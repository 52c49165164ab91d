//! The calls that need no plan, against the same arithmetic in candle's own ops.

use crate::support::{Result, distance, expected, numbers, on_host};
use attn_candle::{
    Append, Batch, Cache, Config, DType, Index, Keys, LseBase, Merge, MlaWrite, Operands, Ops, PageCopy,
    Partial, Queries, TopK, Write, view, view_as,
};
use candle_core::{DType as Candle, Device, Tensor};

on_each_device!(
    bytes_are_an_fp8_cache_with_a_scale_of_rank_0,
    dense_reads_views_of_one_storage,
    a_pool_is_appended_to_and_attended,
    an_mla_cache_is_written,
    pages_are_copied,
    an_indexer_lists_the_best_keys,
    mistakes_are_errors
);

fn dense_reads_views_of_one_storage(device: &Device) -> Result {
    for (candle, dtype, tolerance) in [(Candle::F32, DType::F32, 1e-5), (Candle::BF16, DType::BF16, 1e-2)] {
        let fused =
            numbers(&[1, 6, 33, 16], &Device::Cpu)?.to_dtype(candle)?.to_device(device)?.transpose(1, 2)?;
        let (q, k, v) = (fused.narrow(2, 0, 4)?, fused.narrow(2, 4, 1)?, fused.narrow(2, 5, 1)?);
        let out = Ops::new(device)?.dense(&Config::new(dtype, 4, 1, 16), &q, &k, &v)?;
        let [out, q, k, v] = [out, q, k, v].map(|tensor| on_host(&tensor)?.get(0));
        assert!(distance(&out?, &expected(&q?, &k?, &v?)?)? < tolerance);
    }
    Ok(())
}

/// Each of two shards attends a page, and their results are merged.
fn a_pool_is_appended_to_and_attended(device: &Device) -> Result {
    let (ops, config) = (Ops::new(device)?, Config::new(DType::F32, 2, 1, 8).with_page_size(4));
    let (q, tokens) = (numbers(&[1, 2, 8], device)?, numbers(&[2, 6, 1, 8], device)?);
    let pool = Tensor::zeros((2, 3, 4, 1, 8), Candle::F32, device)?;
    let (k_cache, v_cache) = (view(&pool.get(0)?)?, view(&pool.get(1)?)?);
    let (k, v, slots) = (tokens.get(0)?, tokens.get(1)?, Tensor::new(&[8u32, 9, 10, 11, 0, 1], device)?);
    ops.append(&Append::new(view(&k)?, view(&v)?, view(&slots)?, k_cache.clone(), v_cache.clone()))?;
    assert_eq!(distance(&pool.get(1)?.get(2)?, &v.narrow(0, 0, 4)?)?, 0.0, "the write is in place");

    let shard = |page: u32, len: u32| -> Result<_> {
        let (table, lens) = (view(&Tensor::new(&[[page]], device)?)?, view(&Tensor::new(&[len], device)?)?);
        let batch = Batch::new(1, Queries::Uniform { len: 1 }, Keys::Table { table, lens, rows: None });
        let (out, lse) = (view(&q.zeros_like()?)?, view(&Tensor::zeros((1, 2), Candle::F32, device)?)?);
        let operands = Operands::new(view(&q)?, k_cache.clone(), v_cache.clone(), out.clone());
        ops.attend(&config, &batch, &operands.with_lse(lse.clone()))?;
        Ok(Partial::new(out, lse))
    };
    let out = q.zeros_like()?;
    ops.merge(&Merge::new(vec![shard(2, 4)?, shard(0, 2)?], view(&out)?, LseBase::E))?;
    assert!(distance(&out, &expected(&q, &k, &v)?)? < 1e-5);
    assert!(ops.take_status()?.is_ok());
    Ok(())
}

fn an_mla_cache_is_written(device: &Device) -> Result {
    let (row, cache) = (numbers(&[1, 1, 96], device)?, Tensor::zeros((2, 1, 1, 96), Candle::BF16, device)?);
    let (latent, rope) = (view(&row.narrow(2, 0, 64)?)?, view(&row.narrow(2, 64, 32)?)?);
    let write = MlaWrite::new(latent, rope, view(&Tensor::new(&[1i64], device)?)?, view(&cache)?);
    Ops::new(device)?.write_mla_cache(&write)?;
    assert_eq!(distance(&cache.get(1)?, &row)?, 0.0);
    Ok(())
}

fn pages_are_copied(device: &Device) -> Result {
    let (ops, pages) = (Ops::new(device)?, numbers(&[3, 4, 1, 8], device)?);
    let (other, page) = (pages.zeros_like()?, |id: u32| Tensor::new(&[id], device));
    for target in [&other, &pages] {
        ops.copy_pages(&PageCopy::new(view(&pages)?, view(target)?, view(&page(2)?)?, view(&page(0)?)?))?;
        assert_eq!(distance(&target.get(0)?, &pages.get(2)?)?, 0.0);
    }
    assert!(distance(&other.get(1)?, &pages.get(1)?)? > 0.0, "other pages are left alone");
    Ok(())
}

/// Each key is 16 times one number, and the query is all ones.
fn an_indexer_lists_the_best_keys(device: &Device) -> Result {
    let (ops, keys) = (Ops::new(device)?, [2f32, 8.0, 1.0, 4.0, 0.5].map(|number| [[number; 16]]));
    let pool = view_as(&Tensor::zeros((1, 8, 1, 20), Candle::U8, device)?, DType::E4M3)?;
    let (cache, slots) = (Cache::with_scales_in_pages(pool)?, view(&Tensor::arange(0u32, 5, device)?)?);
    let write = Write::of_keys(view(&Tensor::new(&keys, device)?)?, slots, cache.clone());
    ops.write(&write.with_power_of_two_scales(true))?;

    let (table, lens) = (view(&Tensor::new(&[[0u32]], device)?)?, view(&Tensor::new(&[5u32], device)?)?);
    let batch = Batch::paged(Queries::Uniform { len: 1 }, table, lens);
    let q = view_as(&Tensor::new(&[[[0x38u8; 16]]], device)?, DType::E4M3)?;
    let weights = view(&Tensor::new(&[[1f32]], device)?)?;
    let index = Index::new(batch, q, weights, cache.k, cache.k_token_scales.unwrap());
    let (two, three) = (Tensor::new(&[[0u32; 2]], device)?, Tensor::new(&[[0u32; 3]], device)?);
    ops.index(&index.clone().with_lists(view(&two)?))?;
    assert_eq!(two.to_vec2::<u32>()?, [[1, 3]]);

    let scores = Tensor::zeros((1, 6), Candle::F32, device)?;
    ops.index(&index.with_scores(view(&scores)?))?;
    assert_eq!(scores.to_vec2::<f32>()?, [[32.0, 128.0, 16.0, 64.0, 8.0, f32::NEG_INFINITY]]);
    ops.top_k(&TopK::new(view(&scores)?, view(&three)?))?;
    assert_eq!(three.to_vec2::<u32>()?, [[0, 1, 3]]);
    Ok(())
}

fn mistakes_are_errors(device: &Device) -> Result {
    let (ops, config, x) =
        (Ops::new(device)?, Config::new(DType::F32, 1, 1, 8), numbers(&[1, 2, 1, 8], device)?);
    let batch = Batch::new(1, Queries::Uniform { len: 2 }, Keys::Dense { len: 2 });
    let errors = [
        ops.attend(&config, &batch, &Operands::new(view(&x)?, view(&x)?, view(&x)?, view(&x)?)).err(),
        ops.dense(&config, &x.get(0)?, &x, &x).err(),
        ops.dense(&config, &x, &x, &Tensor::zeros(x.shape(), Candle::F64, device)?).err(),
    ];
    let expected = [
        "output: got one that shares an input's storage, expected one with its own",
        "q: got shape [2, 1, 8], expected four axes",
        "tensor: got f64, expected bf16, f16, f32, f8e4m3, i32, u32, i64 or u8",
    ];
    assert_eq!(errors.map(|error| error.unwrap().to_string()), expected);
    Ok(())
}

/// Writes a token of twos into slot 0 of two caches, with a scale of 2.
fn append_twos(device: &Device, [k_cache, v_cache]: [attn_candle::Tensor<Tensor>; 2]) -> Result {
    let (token, slots) = (view(&Tensor::new(&[[[2f32; 16]]], device)?)?, Tensor::new(&[0u32], device)?);
    let scale = view(&Tensor::new(&[0f32, 2.0], device)?.get(1)?)?;
    let write = Append::new(token.clone(), token, view(&slots)?, k_cache, v_cache);
    Ok(Ops::new(device)?.append(&write.with_scales(scale.clone(), scale))?)
}

fn bytes_are_an_fp8_cache_with_a_scale_of_rank_0(device: &Device) -> Result {
    let pool = Tensor::zeros((2, 1, 1, 1, 16), Candle::U8, device)?;
    let (k, v) = (pool.get(0)?, pool.get(1)?);
    for (dtype, one) in [(DType::E4M3, 0x38), (DType::E5M2, 0x3c)] {
        append_twos(device, [view_as(&k, dtype)?, view_as(&v, dtype)?])?;
        assert_eq!(pool.flatten_all()?.to_vec1::<u8>()?, [one; 32]);
        let q = Tensor::zeros(k.shape(), Candle::BF16, device)?;
        let out = Ops::new(device)?.dense(
            &Config::new(DType::BF16, 1, 1, 16).with_cache_type(dtype),
            &q,
            &k,
            &v,
        )?;
        assert_eq!(distance(&out, &on_host(&q)?.ones_like()?)?, 0.0);
    }
    assert_eq!(view_as(&k, DType::F16).unwrap_err().to_string(), "tensor: got u8, expected f16");
    Ok(())
}

#[test]
fn one_tensor_as_both_caches_is_refused() -> Result {
    let cache = Tensor::zeros((1, 1, 1, 16), Candle::F8E4M3, &Device::Cpu)?;
    let error = append_twos(&Device::Cpu, [view(&cache)?, view(&cache)?]).unwrap_err().to_string();
    assert!(error.contains("_cache"), "{error}");
    Ok(())
}
