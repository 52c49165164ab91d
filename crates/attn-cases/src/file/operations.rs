//! The five operations of the conformance vectors, as calls of the library.

use super::reader::{COUNT, NUMBER, Parsed, Reader, usual_out_type};
use crate::Operation;
use crate::case::by_token;
use attn_ref::number::{byte_offset, element};
use attn_spec::{
    Batch, CacheLayout, Config, DType, Error, Keys, LseBase, MAX_LENGTH, MlaWrite, Operands, Queries, Result,
    Tensor,
};

fn require_shape(name: &str, tensor: &Tensor<usize>, shape: &[usize]) -> Result<()> {
    let wrong = || Error::invalid(name, format_args!("shape {:?}", tensor.shape), format_args!("{shape:?}"));
    (tensor.shape == shape).then_some(()).ok_or_else(wrong)
}

/// The config that tensors ending in `[heads, size]` imply. It is checked here, where errors can name the tensors.
fn config_of(file: &mut Reader, names: [&'static str; 3], [q, k, v]: [&Tensor<usize>; 3]) -> Result<Config> {
    let from_end = |tensor: &Tensor<usize>, back: usize| tensor.shape[tensor.shape.len() - back];
    let config = Config::new(q.dtype, from_end(q, 2), from_end(k, 2), from_end(q, 1))
        .with_cache_type(k.dtype)
        .with_value_size(from_end(v, 1));
    config.check().map_err(|mut error| {
        if let Error::Invalid { argument, .. } = &mut error {
            let source = match argument.as_str() {
                "cache_type" | "cache_layout" | "kv_heads" => names[1],
                "value_size" => names[2],
                _ => names[0],
            };
            *argument = format!("{argument} of {source}");
        }
        error
    })?;
    file.alias(names[1], "page_size");
    Ok(config)
}

fn out_like(file: &mut Reader, name: &str, q: &Tensor<usize>, config: &Config) -> Result<Tensor<usize>> {
    file.out(name, usual_out_type(q.dtype), &[&q.shape[..q.shape.len() - 1], &[config.value_size]].concat())
}

pub(super) fn dense_prefill(file: &mut Reader) -> Result<Parsed> {
    let count = |key| file.scalar::<usize>(key, COUNT);
    let (requests, q_len, kv_len) = (count("B")?, count("q_len")?, count("kv_len")?);
    let (heads, kv_heads, size) = (count("Hq")?, count("Hk")?, count("D")?);
    let (q, k, v) = (file.input("Q", "q", 4)?, file.input("K", "k", 4)?, file.input("V", "v", 4)?);
    require_shape("Q", &q, &[requests, heads, q_len, size])?;
    require_shape("K", &k, &[requests, kv_heads, kv_len, size])?;
    require_shape("V", &v, &[requests, kv_heads, kv_len, v.shape[3]])?;

    let (q_view, k, v) = (by_token(&q), by_token(&k), by_token(&v));
    let config = config_of(file, ["Q", "K", "V"], [&q_view, &k, &v])?.with_causal(file.flag("is_causal")?);
    let out = out_like(file, "O", &q, &config)?;
    let mut operands = Operands::new(q_view, k, v, by_token(&out));
    if file.flag("use_mask")? {
        let mask = file.input("mask", "mask", 3)?;
        require_shape("mask", &mask, &[requests, q_len, kv_len])?;
        operands = operands.with_mask(mask.with_axis(1));
    } else {
        file.ignore("mask");
    }
    let mut batch = Batch::new(requests, Queries::Uniform { len: q_len }, Keys::Dense { len: kv_len });
    if config.causal {
        // An offset past the limit shows, or hides, just what the limit does.
        let offset = file.scalar::<i64>("causal_offset", "a whole number")?;
        batch = batch.with_causal_offset(offset.clamp(-(MAX_LENGTH as i64), MAX_LENGTH as i64));
    } else {
        file.ignore("causal_offset");
    }
    Ok((Operation::Attend { config, batch, operands }, vec![("O", out)]))
}

pub(super) fn paged_prefill(file: &mut Reader) -> Result<Parsed> {
    let (q, k, v) =
        (file.input("q", "q", 3)?, file.input("k_cache", "k", 4)?, file.input("v_cache", "v", 4)?);
    file.alias("sm_scale", "scale");
    let config = config_of(file, ["q", "k_cache", "v_cache"], [&q, &k, &v])?
        .with_page_size(k.shape[1])
        .with_scale(file.scalar("sm_scale", NUMBER)?)
        .with_causal(true)
        .with_lse_base(LseBase::Two);
    let indptr = file.input("qo_indptr", "query indptr", 1)?;
    let keys = Keys::Csr {
        indptr: file.input("kv_indptr", "key indptr", 1)?,
        indices: file.input("kv_indices", "page indices", 1)?,
        last_page_lens: None,
    };
    let batch =
        Batch::new(indptr.len().saturating_sub(1), Queries::Ragged { indptr, tokens: q.shape[0] }, keys);
    let (out, lse) = (out_like(file, "output", &q, &config)?, file.lse(&q.shape[..2]));
    let operands = Operands::new(q, k, v, out.clone()).with_lse(lse.clone());
    Ok((Operation::Attend { config, batch, operands }, vec![("output", out), ("lse", lse)]))
}

pub(super) fn rel_decode(file: &mut Reader) -> Result<Parsed> {
    let (q, k, v) =
        (file.input("q", "q", 3)?, file.input("k_cache", "k", 4)?, file.input("v_cache", "v", 4)?);
    let mut config = config_of(file, ["q", "k_cache", "v_cache"], [&q, &k, &v])?
        .with_page_size(k.shape[1])
        .with_causal(true);
    file.ignore("max_seqlen_k");
    file.alias("softmax_scale", "scale");
    config.scale = file.optional("softmax_scale", NUMBER)?.unwrap_or(config.scale);
    config.window_left = match file.scalar::<i64>("window_left", "-1 or a count")? {
        -1 => None,
        left => {
            Some(left.try_into().map_err(|_| Error::invalid("metadata window_left", left, "-1 or a count"))?)
        }
    };

    let lens = file.input("cache_seqlens", "key lengths", 1)?;
    let (requests, len) = (lens.len(), file.scalar::<usize>("max_seqlen_q", COUNT)?);
    let starts = file.input("cu_seqlens_q", "query indptr", 1)?;
    require_shape("cu_seqlens_q", &starts, &[requests + 1])?;
    if !matches!(starts.dtype, DType::I32 | DType::I64) {
        return Err(Error::invalid("cu_seqlens_q", format_args!("type {}", starts.dtype), "i32 or i64"));
    }
    for request in 0..=requests {
        let (start, expected) = (element(&file.host(&starts), &[request]), request.saturating_mul(len));
        if start != expected as f64 {
            return Err(Error::invalid(format_args!("cu_seqlens_q[{request}]"), start, expected));
        }
    }
    let keys = Keys::Table { table: file.input("page_table", "page table", 2)?, lens, rows: None };
    let batch = Batch::new(requests, Queries::Uniform { len }, keys);

    let out = out_like(file, "out", &q, &config)?;
    let scale = |key| Ok::<f32, Error>(file.optional(key, NUMBER)?.unwrap_or(1.0));
    let operands = Operands::new(q, k, v, out.clone())
        .with_scales(scale("q_scale")?, scale("k_scale")?, scale("v_scale")?)
        .with_relative_bias(file.input("rel_logits", "relative_bias", 3)?);
    Ok((Operation::Attend { config, batch, operands }, vec![("out", out)]))
}

/// Refuses a file whose values are not the start of its keys, as it claims.
fn require_alias(file: &Reader, k: &Tensor<usize>, v: &Tensor<usize>) -> Result<()> {
    let (k, v) = (file.host(k), file.host(v));
    let row_bytes = v.shape[2] * v.dtype.bytes();
    let same = |at: [usize; 2]| {
        k.buffer[byte_offset(&k, &at)..][..row_bytes] == v.buffer[byte_offset(&v, &at)..][..row_bytes]
    };
    let aliased = k.dtype == v.dtype
        && k.shape[..2] == v.shape[..2]
        && k.shape[2] >= v.shape[2]
        && (0..v.shape[0]).all(|token| (0..v.shape[1]).all(|head| same([token, head])));
    let accepted = "the first columns of k_buffer, as v_aliases_k is 1";
    aliased.then_some(()).ok_or_else(|| {
        Error::invalid("v_buffer", format_args!("other {} {:?} values", v.dtype, v.shape), accepted)
    })
}

pub(super) fn token_decode(file: &mut Reader) -> Result<Parsed> {
    let (q, k, v) =
        (file.input("query", "q", 3)?, file.input("k_buffer", "k", 3)?, file.input("v_buffer", "v", 3)?);
    file.alias("sm_scale", "scale");
    file.alias("logit_cap", "soft_cap");
    file.ignore("num_kv_splits");
    let mut config = config_of(file, ["query", "k_buffer", "v_buffer"], [&q, &k, &v])?
        .with_scale(file.scalar("sm_scale", NUMBER)?);
    config.soft_cap = Some(file.scalar::<f32>("logit_cap", NUMBER)?).filter(|cap| *cap > 0.0 || cap.is_nan());
    config.values_in_keys = file.flag("v_aliases_k")?;
    require_shape("k_buffer", &k, &[k.shape[0], config.kv_heads, config.head_size])?;
    require_shape("v_buffer", &v, &[k.shape[0], config.kv_heads, config.value_size])?;

    let keys = Keys::Table {
        table: file.input("req_to_token", "page table", 2)?,
        lens: file.input("seq_lens", "key lengths", 1)?,
        rows: Some(file.input("req_pool_indices", "table rows", 1)?),
    };
    let batch = Batch::new(q.shape[0], Queries::Uniform { len: 1 }, keys);
    let out = out_like(file, "output", &q, &config)?;
    let operands = if config.values_in_keys {
        require_alias(file, &k, &v)?;
        Operands::latent(q, k.with_axis(1), out.clone())
    } else {
        Operands::new(q, k.with_axis(1), v.with_axis(1), out.clone())
    };
    Ok((Operation::Attend { config, batch, operands }, vec![("output", out)]))
}

pub(super) fn mla_cache_write(file: &mut Reader) -> Result<Parsed> {
    let accepted = "bf16, fp8_e4m3 or nvfp4";
    let format = match file.scalar::<String>("cache_format", accepted)?.as_str() {
        "bf16" => DType::BF16,
        "fp8_e4m3" => DType::E4M3,
        "nvfp4" => DType::Nvfp4,
        other => return Err(Error::invalid("metadata cache_format", format!("{other:?}"), accepted)),
    };
    let (layout, rank) =
        if file.flag("shuffled_kv_cache")? { (CacheLayout::Shuffled, 4) } else { (CacheLayout::Plain, 3) };
    let (latent, rope) = (file.input("k_nope", "latent", 3)?, file.input("k_pe", "rope", 3)?);
    let (slots, cache) = (file.input("slot_mapping", "slots", 1)?, file.input("kv_cache", "cache", rank)?);
    if cache.dtype != format {
        return Err(Error::invalid("kv_cache", format_args!("type {}", cache.dtype), format));
    }
    let row = format.row_len(latent.shape[2].saturating_add(rope.shape[2]));
    require_shape(
        "kv_cache",
        &cache,
        &[&[cache.shape[0], latent.shape[1]], &cache.shape[2..rank - 1], &[row]].concat(),
    )?;
    let pages = if layout == CacheLayout::Plain { cache.clone().with_axis(1) } else { by_token(&cache) };
    file.alias("block_size", "page_size");
    file.alias("shuffled_kv_cache", "cache_layout");
    let mut write = MlaWrite::new(latent, rope, slots, pages).with_cache_layout(layout);
    if file.flag("apply_scale")? {
        file.alias("k_scale", "scale");
        write = write.with_scale(file.scalar::<f32>("k_scale", NUMBER)?);
    } else {
        file.ignore("k_scale");
    }
    let block_size = file.scalar::<usize>("block_size", COUNT)?;
    if block_size != write.cache.shape[1] {
        return Err(Error::invalid(
            "metadata block_size",
            block_size,
            format_args!("{}, as in kv_cache", write.cache.shape[1]),
        ));
    }
    Ok((Operation::WriteMla(write), vec![("kv_cache_after", cache)]))
}
