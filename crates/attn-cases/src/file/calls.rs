//! The operations of a case file that mirror the library's calls, name for name.

use super::reader::{COUNT, NUMBER, Parsed, Reader, usual_out_type};
use crate::Operation;
use crate::case::by_token;
use attn_spec::{
    Append, Batch, CacheLayout, Config, Error, Keys, LseBase, MAX_MERGED, Merge, Operands, PageCopy, Partial,
    Queries, Result, Tensor, Value,
};
use std::str::FromStr;

/// The setting that `key` names, or the first.
fn choice<T: Copy>(file: &Reader, key: &str, choices: &[(&str, T)]) -> Result<T> {
    let accepted = choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(" or ");
    let Some(given) = file.optional::<String>(key, &accepted)? else { return Ok(choices[0].1) };
    let found = choices.iter().find(|choice| choice.0 == given).map(|choice| choice.1);
    found.ok_or_else(|| Error::invalid(format!("metadata {key}"), format!("{given:?}"), accepted))
}

fn lse_base(file: &Reader) -> Result<LseBase> {
    choice(file, "lse_base", &[("e", LseBase::E), ("2", LseBase::Two)])
}

/// A tensor called `name`, or else a number in the metadata.
fn value<T: FromStr>(file: &mut Reader, name: &str) -> Result<Option<Value<T, usize>>> {
    match file.optional_input(name)? {
        Some(scalar) if scalar.shape.is_empty() => {
            Ok(Some(Tensor::new(scalar.buffer, scalar.dtype, [1]).into()))
        }
        Some(tensor) => Ok(Some(tensor.into())),
        None => Ok(file.optional(name, NUMBER)?.map(Value::Host)),
    }
}

/// The cache as the file has it, and as the library sees it.
fn cache(file: &mut Reader, name: &'static str) -> Result<(Tensor<usize>, Tensor<usize>)> {
    let stored = file.input(name, name, 4)?;
    let view = if file.optional_flag("head_major")? { by_token(&stored) } else { stored.clone() };
    Ok((stored, view))
}

fn config(file: &Reader, operands: &Operands<usize>) -> Result<Config> {
    let Operands { q, k, .. } = operands;
    let rope = operands.q_rope.as_ref().and_then(|rope| rope.shape.last()).unwrap_or(&0);
    let mut config = Config::new(q.dtype, q.shape[1], k.shape[2], q.shape[2].saturating_add(*rope))
        .with_cache_type(k.dtype)
        .with_cache_layout(choice(
            file,
            "cache_layout",
            &[("plain", CacheLayout::Plain), ("shuffled", CacheLayout::Shuffled)],
        )?)
        .with_page_size(k.shape[1].max(1))
        .with_causal(file.optional_flag("causal")?)
        .with_lse_base(lse_base(file)?)
        .with_fp8_products(file.optional_flag("fp8_products")?)
        .with_batch_invariant(file.optional_flag("batch_invariant")?);
    config.scale = file.optional("scale", NUMBER)?.unwrap_or(config.scale);
    config.soft_cap = file.optional("soft_cap", NUMBER)?;
    config.window_left = file.optional("window_left", COUNT)?;
    config.window_right = file.optional("window_right", COUNT)?;
    let config = match &operands.v {
        Some(v) => config.with_value_size(v.shape[3]),
        None => config.with_values_in_keys(file.scalar("value_size", "a count, as there is no v")?),
    };
    config.check().map(|()| config)
}

fn batch(file: &mut Reader, operands: &Operands<usize>) -> Result<Batch<usize>> {
    let (requests, keys) = if let Some(table) = file.optional_input("page_table")? {
        file.alias("page_table", "page table");
        file.alias("table_rows", "table rows");
        let lens = file.input("kv_lens", "key lengths", 1)?;
        (lens.len(), Keys::Table { table, lens, rows: file.optional_input("table_rows")? })
    } else if let Some(indptr) = file.optional_input("kv_indptr")? {
        file.alias("kv_indptr", "key indptr");
        file.alias("last_page_lens", "last page lengths");
        let (indices, last_page_lens) =
            (file.input("kv_indices", "page indices", 1)?, file.optional_input("last_page_lens")?);
        (indptr.len().saturating_sub(1), Keys::Csr { indptr, indices, last_page_lens })
    } else {
        (operands.k.shape[0], Keys::Dense { len: operands.k.shape[1] })
    };
    file.alias("q_indptr", "query indptr");
    let tokens = operands.q.shape[0];
    let queries = match file.optional_input("q_indptr")? {
        Some(indptr) => Queries::Ragged { indptr, tokens },
        None => Queries::Uniform { len: tokens.checked_div(requests).unwrap_or(0) },
    };
    let mut batch = Batch::new(requests, queries, keys);
    batch.causal_offset = value(file, "causal_offset")?;
    batch.key_offset = value(file, "key_offset")?.unwrap_or(batch.key_offset);
    Ok(batch)
}

pub(super) fn attention(file: &mut Reader) -> Result<Parsed> {
    let q = file.input("q", "q", 3)?;
    let mut operands = Operands::latent(q.clone(), cache(file, "k")?.1, q.clone());
    operands.v = file.has("v").then(|| cache(file, "v")).transpose()?.map(|v| v.1);
    for (name, tensor) in [
        ("q_rope", &mut operands.q_rope),
        ("mask", &mut operands.mask),
        ("tree_mask", &mut operands.tree_mask),
        ("bias", &mut operands.bias),
        ("relative_bias", &mut operands.relative_bias),
        ("alibi_slopes", &mut operands.alibi_slopes),
        ("sinks", &mut operands.sinks),
    ] {
        *tensor = file.optional_input(name)?;
    }
    // Each is 1 unless it is given, and so is `v_scale` where the values are in the keys.
    for (name, scale) in [
        ("q_scale", &mut operands.q_scale),
        ("k_scale", &mut operands.k_scale),
        ("v_scale", &mut operands.v_scale),
    ] {
        *scale = value(file, name)?.unwrap_or(Value::Host(1.0));
    }
    file.alias("tokens in a page of k", "page_size");
    let (config, batch) = (config(file, &operands)?, batch(file, &operands)?);

    let out = file.out("out", usual_out_type(q.dtype), &[q.shape[0], q.shape[1], config.value_size])?;
    let lse = file.lse(&q.shape[..2]);
    (operands.out, operands.lse) = (out.clone(), Some(lse.clone()));
    Ok((Operation::Attend { config, batch, operands }, vec![("out", out), ("lse", lse)]))
}

pub(super) fn append(file: &mut Reader) -> Result<Parsed> {
    let (k, v, slots) =
        (file.input("k", "k", 3)?, file.input("v", "v", 3)?, file.input("slots", "slots", 1)?);
    let (k_cache, v_cache) = (cache(file, "k_cache")?, cache(file, "v_cache")?);
    let [k_scale, v_scale] =
        ["k_scale", "v_scale"].map(|name| Ok(value(file, name)?.unwrap_or(Value::Host(1.0))));
    let write = Append::new(k, v, slots, k_cache.1, v_cache.1).with_scales(k_scale?, v_scale?);
    Ok((Operation::Append(write), vec![("k_cache_after", k_cache.0), ("v_cache_after", v_cache.0)]))
}

pub(super) fn copy_pages(file: &mut Reader) -> Result<Parsed> {
    let (stored, target) = cache(file, "target")?;
    let source = if file.has("source") { cache(file, "source")?.1 } else { target.clone() };
    let copy = PageCopy::new(source, target, file.input("from", "from", 1)?, file.input("to", "to", 1)?);
    Ok((Operation::CopyPages(copy), vec![("target_after", stored)]))
}

pub(super) fn merge(file: &mut Reader) -> Result<Parsed> {
    let (outs, lses) = (file.parts("outs", 4, MAX_MERGED)?, file.parts("lses", 3, MAX_MERGED)?);
    let [outs_shape, lses_shape] = [&outs, &lses].map(|parts| [&[parts.len()], &parts[0].shape[..]].concat());
    if lses_shape != outs_shape[..3] {
        let given = format_args!("shapes {outs_shape:?} and {lses_shape:?}");
        return Err(Error::invalid("outs and lses", given, "the same parts and rows"));
    }
    let (out, lse) = (file.out("out", outs[0].dtype, &outs[0].shape)?, file.lse(&lses[0].shape));
    let parts = Vec::from_iter(outs.into_iter().zip(lses).map(|(out, lse)| Partial::new(out, lse)));
    let merge = Merge::new(parts, out.clone(), lse_base(file)?).with_lse(lse.clone());
    Ok((Operation::Merge(merge), vec![("out", out), ("lse", lse)]))
}
