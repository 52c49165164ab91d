//! The operations of a case file that mirror the library's calls, name for name.

use super::reader::{COUNT, NUMBER, Parsed, Reader, usual_out_type};
use crate::Operation;
use crate::case::by_token;
use attn_spec::{
    Append, Batch, Cache, CacheLayout, Config, DType, Error, Index, Keys, LseBase, MAX_MERGED, Merge, Norm,
    Operands, PageCopy, Pairing, Partial, Queries, Result, Rope, Slots, Tensor, TopK, Value, Write,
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
    let lacks_pages = file.has("kv_indptr") && !file.has("kv_indices");
    let stored =
        file.input(name, name, if name.ends_with("_scales") { 3 } else { 4 } - usize::from(lacks_pages))?;
    let paged = if lacks_pages { stored.clone().with_axis(0) } else { stored.clone() };
    Ok((stored, if file.optional_flag("head_major")? { by_token(&paged) } else { paged }))
}

/// The view of a cache that the file may lack.
fn optional_cache(file: &mut Reader, name: &'static str) -> Result<Option<Tensor<usize>>> {
    file.has(name).then(|| Ok(cache(file, name)?.1)).transpose()
}

fn cache_layout(file: &Reader) -> Result<CacheLayout> {
    choice(
        file,
        "cache_layout",
        &[
            ("plain", CacheLayout::Plain),
            ("shuffled", CacheLayout::Shuffled),
            ("grouped", CacheLayout::Grouped),
        ],
    )
}

fn config(file: &Reader, operands: &Operands<usize>) -> Result<Config> {
    let Operands { q, k, .. } = operands;
    let rope = operands.q_rope.as_ref().and_then(|rope| rope.shape.last()).unwrap_or(&0);
    let mut config = Config::new(q.dtype, q.shape[1], k.shape[2], q.shape[2].saturating_add(*rope))
        .with_cache_type(k.dtype)
        .with_cache_layout(cache_layout(file)?)
        .with_page_size(k.shape[1].max(1))
        .with_causal(file.optional_flag("causal")?)
        .with_lse_base(lse_base(file)?)
        .with_fp8_products(file.optional_flag("fp8_products")?)
        .with_batch_invariant(file.optional_flag("batch_invariant")?);
    config.scale = file.optional("scale", NUMBER)?.unwrap_or(config.scale);
    config.soft_cap = file.optional("soft_cap", NUMBER)?;
    config.window_left = file.optional("window_left", COUNT)?;
    config.window_right = file.optional("window_right", COUNT)?;
    config.chunk = file.optional("chunk", COUNT)?;
    config.token_scales = operands.k_token_scales.is_some() || operands.v_token_scales.is_some();
    if let Some(lists) = &operands.key_lists {
        let [queries, keys] = ["block_queries", "block_keys"].map(|key| file.optional(key, COUNT));
        config = config.with_block_lists(
            *lists.shape.last().unwrap_or(&0),
            queries?.unwrap_or(1),
            keys?.unwrap_or(1),
        );
    }
    let config = match (&operands.v, &operands.k_rope) {
        (Some(v), _) if v.dtype == k.dtype => config.with_value_size(v.shape[3]),
        (Some(v), _) => config.with_value_size(v.shape[3]).with_value_cache_type(v.dtype),
        (_, Some(rope)) => config.with_values_in_keys(k.shape[3]).with_rope_cache_type(rope.dtype),
        _ => config.with_values_in_keys(file.scalar("value_size", "a count, as there is no v")?),
    };
    config.check().map(|()| config)
}

/// That of so many query `tokens`, on a cache of keys.
fn batch(file: &mut Reader, tokens: usize, k: &Tensor<usize>) -> Result<Batch<usize>> {
    let (requests, keys) = if file.optional_flag("lists_of_slots")? {
        (1, Keys::Slots)
    } else if let Some(table) = file.optional_input("page_table")? {
        file.alias("page_table", "page table");
        file.alias("table_rows", "table rows");
        let lens = file.input("kv_lens", "key lengths", 1)?;
        (lens.len(), Keys::Table { table, lens, rows: file.optional_input("table_rows")? })
    } else if let Some(indptr) = file.optional_input("kv_indptr")? {
        file.alias("kv_indptr", "key indptr");
        file.alias("last_page_lens", "last page lengths");
        let requests = indptr.len().saturating_sub(1);
        if file.has("kv_indices") {
            let (indices, last_page_lens) =
                (file.input("kv_indices", "page indices", 1)?, file.optional_input("last_page_lens")?);
            (requests, Keys::Csr { indptr, indices, last_page_lens })
        } else {
            (requests, Keys::Packed { indptr, tokens: k.shape[1], lens: file.optional_input("kv_lens")? })
        }
    } else if let Some(lens) = file.optional_input("kv_lens")? {
        file.alias("cache_rows", "cache rows");
        (lens.len(), Keys::Rows { capacity: k.shape[1], lens, rows: file.optional_input("cache_rows")? })
    } else {
        (k.shape[0], Keys::Dense { len: k.shape[1] })
    };
    file.alias("kv_lens", "key lengths");
    file.alias("q_lens", "query_lens");
    file.alias("q_indptr", "query indptr");
    let queries = match file.optional_input("q_indptr")? {
        Some(indptr) => Queries::Ragged { indptr, tokens },
        None => Queries::Uniform { len: tokens.checked_div(requests).unwrap_or(0) },
    };
    let mut batch = Batch::new(requests, queries, keys);
    batch.causal_offset = value(file, "causal_offset")?;
    batch.key_offset = value(file, "key_offset")?.unwrap_or(batch.key_offset);
    batch.key_stride = file.optional("key_stride", COUNT)?.unwrap_or(1);
    batch.query_lens = file.optional_input("q_lens")?;
    batch.first_slots = file.optional_input("first_slots")?;
    batch.spans = file.optional_input("spans")?;
    Ok(batch)
}

pub(super) fn attention(file: &mut Reader) -> Result<Parsed> {
    let q = file.input("q", "q", 3)?;
    let mut operands = Operands::latent(q.clone(), cache(file, "k")?.1, q.clone());
    for (name, tensor) in [
        ("v", &mut operands.v),
        ("k_rope", &mut operands.k_rope),
        ("k_token_scales", &mut operands.k_token_scales),
        ("v_token_scales", &mut operands.v_token_scales),
    ] {
        *tensor = optional_cache(file, name)?;
    }
    for (name, tensor) in [
        ("q_rope", &mut operands.q_rope),
        ("mask", &mut operands.mask),
        ("tree_mask", &mut operands.tree_mask),
        ("bias", &mut operands.bias),
        ("relative_bias", &mut operands.relative_bias),
        ("distance_bias", &mut operands.distance_bias),
        ("alibi_slopes", &mut operands.alibi_slopes),
        ("sinks", &mut operands.sinks),
        ("key_lists", &mut operands.key_lists),
        ("key_list_lens", &mut operands.key_list_lens),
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
    let (config, batch) = (config(file, &operands)?, batch(file, q.shape[0], &operands.k)?);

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
        ["k_scale", "v_scale"].map(|name| value(file, name).map(|scale| scale.unwrap_or(Value::Host(1.0))));
    let write = Append::new(k, v, slots, k_cache.1, v_cache.1).with_scales(k_scale?, v_scale?);
    Ok((Operation::Append(write), vec![("k_cache_after", k_cache.0), ("v_cache_after", v_cache.0)]))
}

fn norm(file: &mut Reader, weight: &str, epsilon: &str) -> Result<Option<Norm<usize>>> {
    let weight = file.optional_input(weight)?;
    let epsilon =
        if weight.is_some() { Some(file.scalar(epsilon, NUMBER)?) } else { file.optional(epsilon, NUMBER)? };
    Ok(epsilon.map(|epsilon| Norm::new(weight, epsilon)))
}

pub(super) fn write(file: &mut Reader) -> Result<Parsed> {
    let k = file.input("k", "k", 3)?;
    let v = file.has("v").then(|| file.input("v", "v", 3)).transpose()?;
    let (stored, keys) = cache(file, "k_cache")?;
    let (mut all, mut outputs) =
        (Cache::latent(keys).with_layout(cache_layout(file)?), vec![("k_cache_after", stored)]);
    for (name, after, tensor) in [
        ("v_cache", "v_cache_after", &mut all.v),
        ("k_rope", "k_rope_after", &mut all.k_rope),
        ("k_token_scales", "k_token_scales_after", &mut all.k_token_scales),
        ("v_token_scales", "v_token_scales_after", &mut all.v_token_scales),
    ] {
        if let Some((stored, view)) = file.has(name).then(|| cache(file, name)).transpose()? {
            outputs.push((after, stored));
            *tensor = Some(view);
        }
    }
    for (name, role) in [
        ("k", "latent"),
        ("v", "rope"),
        ("k_cache", "cache"),
        ("k_scale", "scale"),
        ("rope_table", "rope table"),
    ] {
        file.alias(name, role);
    }
    let slots: Slots<_> = match file.optional_input("slots")? {
        Some(slots) => slots.into(),
        None => batch(file, k.shape[0], &all.k)?.into(),
    };
    let mut write =
        Write::of_keys(k, slots, all).with_power_of_two_scales(file.optional_flag("power_of_two_scales")?);
    write.v = v.unwrap_or(write.v);
    if file.has("q") {
        let q = file.input("q", "q", 3)?;
        let types = [
            ("same", q.dtype),
            ("bf16", DType::BF16),
            ("f16", DType::F16),
            ("e4m3", DType::E4M3),
            ("e5m2", DType::E5M2),
        ];
        let out = file.unallocated(choice(file, "q_out_type", &types)?, &q.shape);
        outputs.push(("q_out", out.clone()));
        write = write.with_queries(q, out);
    }
    write.q_norm = norm(file, "q_norm_weight", "q_norm_epsilon")?;
    write.k_norm = norm(file, "k_norm_weight", "k_norm_epsilon")?;
    if let Some(table) = file.optional_input("rope_table")? {
        let mut rope = Rope::new(
            table,
            choice(file, "pairing", &[("halves", Pairing::Halves), ("neighbours", Pairing::Neighbours)])?,
        );
        rope.positions = file.optional_input("positions")?;
        write = write.with_rope(rope);
    }
    for (name, scale) in
        [("q_scale", &mut write.q_scale), ("k_scale", &mut write.k_scale), ("v_scale", &mut write.v_scale)]
    {
        *scale = value(file, name)?.unwrap_or(Value::Unset);
    }
    Ok((Operation::Write(write), outputs))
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

/// The outputs of top-k, for so many rows.
fn lists(file: &mut Reader, rows: usize) -> Result<[(&'static str, Tensor<usize>); 2]> {
    let entries = file.scalar("entries", COUNT)?;
    Ok([
        ("lists", file.unallocated(DType::I32, &[rows, entries])),
        ("list_lens", file.unallocated(DType::I32, &[rows])),
    ])
}

pub(super) fn index(file: &mut Reader) -> Result<Parsed> {
    let (q, weights) = (file.input("q", "q", 3)?, file.input("weights", "weights", 2)?);
    let (k, scales) = (cache(file, "k")?.1, cache(file, "k_token_scales")?.1);
    file.alias("k_token_scales", "k_scales");
    let (tokens, columns) = (q.shape[0], file.optional("columns", COUNT)?);
    let mut index = Index::new(batch(file, tokens, &k)?, q, weights, k, scales);
    index.scores = columns.map(|columns| file.unallocated(DType::F32, &[tokens, columns]));
    let mut outputs = Vec::from_iter(index.scores.clone().map(|scores| ("scores", scores)));
    if columns.is_none() || file.optional::<usize>("entries", COUNT)?.is_some() {
        let both = lists(file, tokens)?;
        index = index.with_lists(both[0].1.clone()).with_list_lens(both[1].1.clone());
        outputs.extend(both);
    }
    Ok((Operation::Index(index), outputs))
}

pub(super) fn top_k(file: &mut Reader) -> Result<Parsed> {
    let scores = file.input("scores", "scores", 2)?;
    let outputs = lists(file, scores.shape[0])?;
    let mut top_k = TopK::new(scores, outputs[0].1.clone()).with_list_lens(outputs[1].1.clone());
    top_k.lens = file.optional_input("lens")?;
    Ok((Operation::TopK(top_k), outputs.into()))
}
