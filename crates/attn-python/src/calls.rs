//! From named arguments to the library's own.

use crate::arguments::{Arguments, required};
use crate::memory::Memory;
use attn_launch::{
    Batch, Cache, CacheLayout, Config, Error, Index, Keys, LseBase, Merge, Norm, Operands, Pairing, Partial,
    Queries, Result, Rope, Scale, Slots, Tensor, TopK, Write,
};

/// The names of a cache's tensors.
pub const CACHE: [&str; 5] = ["k", "v", "k_rope", "k_token_scales", "v_token_scales"];

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Call {
    Attention { config: Config, batch: Batch<Memory>, step: Step },
    Write(Write<Memory>),
    CopyPages { cache: Cache<Memory>, from: Tensor<Memory>, to: Tensor<Memory> },
    Merge(Merge<Memory>),
    Index(Index<Memory>),
    TopK(TopK<Memory>),
}

pub enum Step {
    Plan,
    /// In the workspace that a plan of the same config and batch has filled.
    Run(Operands<Memory>, Memory),
    PlanAndRun(Operands<Memory>),
    WarmUp(Operands<Memory>),
}

impl Call {
    pub fn read(name: &str, mut arguments: Arguments) -> Result<Self> {
        let given = &mut arguments;
        // It tells the device of a call that may have no other tensor.
        given.optional("device");
        let call = match name {
            "write" => Self::Write(write(given)?),
            "copy_pages" => Self::CopyPages {
                cache: cache(given)?,
                from: given.tensor("source")?,
                to: given.tensor("target")?,
            },
            "index" => Self::Index(index(given)?),
            "top_k" => Self::TopK(top_k(given)?),
            "merge" => Self::Merge(merge(given)?),
            _ => Self::Attention { config: config(given)?, batch: batch(given)?, step: step(name, given)? },
        };
        arguments.finish().map(|()| call)
    }
}

fn step(name: &str, given: &mut Arguments) -> Result<Step> {
    Ok(match name {
        "plan" => Step::Plan,
        "run" => Step::Run(operands(given)?, given.tensor("workspace")?.buffer),
        "attend" => Step::PlanAndRun(operands(given)?),
        "warm_up" => Step::WarmUp(operands(given)?),
        _ => return Err(Error::invalid("call", name, "one that the package makes")),
    })
}

fn layout(given: &mut Arguments) -> Result<CacheLayout> {
    match (given.flag("shuffled")?, given.flag("grouped")?) {
        (true, true) => Err(Error::invalid("grouped", "True", "False, as the layout is shuffled")),
        (true, _) => Ok(CacheLayout::Shuffled),
        (_, true) => Ok(CacheLayout::Grouped),
        _ => Ok(CacheLayout::Plain),
    }
}

fn lse_base(given: &mut Arguments) -> Result<LseBase> {
    Ok(if given.flag("lse_base_two")? { LseBase::Two } else { LseBase::E })
}

pub fn config(given: &mut Arguments) -> Result<Config> {
    let dtype = required("dtype", given.dtype("dtype")?)?;
    let mut config =
        Config::new(dtype, given.count("heads")?, given.count("kv_heads")?, given.count("head_size")?);
    config.cache_type = given.dtype("cache_dtype")?.unwrap_or(dtype);
    config.value_cache_type = given.dtype("value_cache_dtype")?.filter(|dtype| *dtype != config.cache_type);
    config.rope_cache_type = given.dtype("rope_cache_dtype")?;
    config.cache_layout = layout(given)?;
    config.lse_base = lse_base(given)?;
    config.value_size = given.option("value_size")?.unwrap_or(config.value_size);
    config.page_size = given.option("page_size")?.unwrap_or(config.page_size);
    config.scale = given.option("scale")?.unwrap_or(config.scale);
    config.window_left = given.option("window_left")?;
    config.window_right = given.option("window_right")?;
    config.chunk = given.option("chunk")?;
    config.soft_cap = given.option("soft_cap")?;
    config.causal = given.flag("causal")?;
    config.values_in_keys = given.flag("values_in_keys")?;
    config.token_scales = given.flag("token_scales")?;
    config.batch_invariant = given.flag("batch_invariant")?;
    config.fp8_products = given.flag("fp8_products")?;
    if let Some(entries) = given.option("list_entries")? {
        let [queries, keys] = ["block_queries", "block_keys"].map(|name| given.option(name));
        config = config.with_block_lists(entries, queries?.unwrap_or(1), keys?.unwrap_or(1));
    }
    config.check().map(|()| config)
}

/// The tensors that are given tell the kind.
fn keys(given: &mut Arguments) -> Result<Keys<Memory>> {
    Ok(if given.flag("lists_of_slots")? {
        Keys::Slots
    } else if let Some(table) = given.optional("page_table") {
        Keys::Table { table, lens: given.tensor("key_lens")?, rows: given.optional("rows") }
    } else if let Some(indices) = given.optional("page_ids") {
        Keys::Csr {
            indptr: given.tensor("key_indptr")?,
            indices,
            last_page_lens: given.optional("last_page_lens"),
        }
    } else if let Some(indptr) = given.optional("key_indptr") {
        Keys::Packed { indptr, tokens: given.count("slots")?, lens: given.optional("key_lens") }
    } else if let Some(lens) = given.optional("key_lens") {
        Keys::Rows { capacity: given.count("slots")?, lens, rows: given.optional("rows") }
    } else {
        Keys::Dense { len: given.count("slots")? }
    })
}

fn batch(given: &mut Arguments) -> Result<Batch<Memory>> {
    let queries = match given.optional("query_indptr") {
        Some(indptr) => Queries::Ragged { indptr, tokens: given.count("queries")? },
        None => Queries::Uniform { len: given.count("queries")? },
    };
    let mut batch = Batch::new(given.count("requests")?, queries, keys(given)?);
    batch.query_lens = given.optional("query_lens");
    batch.first_slots = given.optional("first_slots");
    batch.spans = given.optional("spans");
    batch.causal_offset = given.value("causal_offset")?;
    batch.key_offset = given.value("key_offset")?.unwrap_or(batch.key_offset);
    batch.key_stride = given.option("key_stride")?.unwrap_or(batch.key_stride);
    Ok(batch)
}

fn cache(given: &mut Arguments) -> Result<Cache<Memory>> {
    let mut cache = Cache::latent(given.tensor(CACHE[0])?);
    [cache.v, cache.k_rope, cache.k_token_scales, cache.v_token_scales] =
        [1, 2, 3, 4].map(|n| given.optional(CACHE[n]));
    Ok(cache)
}

fn scales(given: &mut Arguments) -> Result<[Scale<Memory>; 3]> {
    let mut scale = |name| given.value(name).map(|scale| scale.unwrap_or(Scale::Unset));
    Ok([scale("q_scale")?, scale("k_scale")?, scale("v_scale")?])
}

fn operands(given: &mut Arguments) -> Result<Operands<Memory>> {
    let (cache, q, out) = (cache(given)?, given.tensor("q")?, given.tensor("out")?);
    let mut operands = cache.operands(q.borrowed(), out.borrowed()).map(|memory| **memory);
    [operands.q_scale, operands.k_scale, operands.v_scale] = scales(given)?;
    operands.q_rope = given.optional("q_rope");
    operands.lse = given.optional("lse");
    operands.mask = given.optional("mask");
    operands.tree_mask = given.optional("tree_mask");
    operands.bias = given.optional("bias");
    operands.relative_bias = given.optional("relative_bias");
    operands.distance_bias = given.optional("distance_bias");
    operands.alibi_slopes = given.optional("alibi_slopes");
    operands.sinks = given.optional("sinks");
    operands.key_lists = given.optional("key_lists");
    operands.key_list_lens = given.optional("key_list_lens");
    Ok(operands)
}

fn write(given: &mut Arguments) -> Result<Write<Memory>> {
    let slots =
        given.optional("slot_list").map_or_else(|| batch(given).map(Slots::from), |list| Ok(list.into()))?;
    let cache = cache(given)?.with_layout(layout(given)?);
    let mut write = Write::of_keys(given.tensor("new_k")?, slots, cache);
    write.v = given.optional("new_v").unwrap_or(write.v);
    write.power_of_two_scales = given.flag("power_of_two_scales")?;
    [write.q_scale, write.k_scale, write.v_scale] = scales(given)?;
    if let Some(q) = given.optional("q") {
        write.q = Some([q, given.tensor("q_out")?]);
    }
    let mut norm = |name: &str| -> Result<_> {
        let epsilon = given.option(&format!("{name}.epsilon"))?;
        Ok(epsilon.map(|epsilon| Norm::new(given.optional(&format!("{name}.weight")), epsilon)))
    };
    (write.q_norm, write.k_norm) = (norm("q_norm")?, norm("k_norm")?);
    if let Some(table) = given.optional("rope.table") {
        let mut rope = Rope::new(
            table,
            if given.flag("rope.interleaved")? { Pairing::Neighbours } else { Pairing::Halves },
        );
        rope.positions = given.optional("rope.positions");
        write.rope = Some(rope);
    }
    Ok(write)
}

fn merge(given: &mut Arguments) -> Result<Merge<Memory>> {
    let part = |n| {
        Some(Partial::new(given.optional(&format!("outs[{n}]"))?, given.optional(&format!("lses[{n}]"))?))
    };
    let parts = Vec::from_iter((0..).map_while(part));
    Ok(Merge::new(parts, given.tensor("out")?, lse_base(given)?).with_lse(given.tensor("lse")?))
}

fn index(given: &mut Arguments) -> Result<Index<Memory>> {
    let [q, weights, k, scales] = ["q", "weights", CACHE[0], CACHE[3]].map(|name| given.tensor(name));
    let mut index = Index::new(batch(given)?, q?, weights?, k?, scales?);
    [index.scores, index.lists, index.list_lens] =
        ["scores", "lists", "list_lens"].map(|name| given.optional(name));
    Ok(index)
}

fn top_k(given: &mut Arguments) -> Result<TopK<Memory>> {
    let mut top_k = TopK::new(given.tensor("scores")?, given.tensor("lists")?);
    [top_k.lens, top_k.list_lens] = ["lens", "list_lens"].map(|name| given.optional(name));
    Ok(top_k)
}
