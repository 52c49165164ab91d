//! What all those functions come to.

use super::gradient::refusing_gradients;
use crate::ops::Ops;
use crate::views::view;
use attn_spec::{Batch, Config, Error, Keys, Lack, MAX_LENGTH, Mistake, Operands, Queries, Result};
use candle_core::{DType as Candle, Device, Tensor};
use std::sync::{Mutex, PoisonError};

pub enum Form<'a> {
    Dense,
    Packed {
        query_starts: &'a Tensor,
        key_starts: &'a Tensor,
    },
    Paged {
        query_starts: &'a Tensor,
        key_starts: &'a Tensor,
        table: &'a Tensor,
        page_size: usize,
        spans: Option<&'a Tensor>,
    },
}

pub struct Scores<'a> {
    pub scale: f32,
    /// Left and right.
    pub window: [Option<usize>; 2],
    pub slopes: Option<&'a Tensor>,
    pub cap: f32,
}

/// The functions take no handle, so each device's is kept for as long as the process.
fn ops_of(device: &Device) -> Result<Ops> {
    static OPEN: Mutex<Vec<Ops>> = Mutex::new(Vec::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(ops) = open.iter().find(|ops| ops.device.same_device(device)) {
        return Ok(ops.clone());
    }
    Ops::new(device).inspect(|ops| open.push(ops.clone()))
}

/// The first two and the last two axes of a tensor that has `rank`.
fn axes(name: &str, tensor: &Tensor, rank: usize) -> Result<[usize; 4]> {
    let shape = tensor.dims();
    Mistake::Shape.unless(
        shape.len() == rank,
        name,
        format_args!("shape {shape:?}"),
        format_args!("{rank} axes"),
    )?;
    Ok([0, 1, rank - 2, rank - 1].map(|axis| shape[axis]))
}

/// In `candle-flash-attn` a span lifts the window too. Ours lifts only causality, which is the same if it fits the window.
fn require_within_window(spans: &Tensor, config: &Config) -> Result<()> {
    let Some(reach) = config.window_left.into_iter().chain(config.window_right).min() else { return Ok(()) };
    let bounds = spans.to_device(&Device::Cpu)?.to_dtype(Candle::I64)?.flatten_all()?.to_vec1::<i64>()?;
    let lengths = bounds.as_chunks().0.iter().map(|[start, end]| end.saturating_sub(*start));
    match lengths.max().filter(|longest| *longest > reach as i64 + 1) {
        Some(longest) => Err(Error::Unsupported(Lack::Feature(format!(
            "a span of {longest} tokens does not fit a window that reaches {reach}: give `Ops::attend` a mask"
        )))),
        None => Ok(()),
    }
}

pub fn attend([q, k, v]: [&Tensor; 3], form: Form, scores: Scores) -> Result<Tensor> {
    let (query_rank, key_rank) = match form {
        Form::Dense => (4, 4),
        Form::Packed { .. } => (3, 3),
        Form::Paged { .. } => (3, 4),
    };
    let ([first, len, heads, size], [key_first, kv_len, kv_heads, _]) =
        (axes("q", q, query_rank)?, axes("k", k, key_rank)?);
    let (queries, [.., value_size]) = (view(q)?, axes("v", v, key_rank)?);

    let mut config = Config::new(queries.dtype, heads, kv_heads, size).with_value_size(value_size);
    let [left, right] = scores.window.map(|keys| keys.filter(|keys| *keys < MAX_LENGTH));
    (config.scale, config.soft_cap) = (scores.scale, Some(scores.cap).filter(|cap| *cap != 0.0));
    (config.causal, config.window_left, config.window_right) =
        (right == Some(0), left, right.filter(|keys| *keys > 0));

    let ragged = |starts: &Tensor, keys| -> Result<_> {
        let queries = Queries::Ragged { indptr: view(starts)?, tokens: first };
        Ok(Batch::new(starts.elem_count().saturating_sub(1), queries, keys))
    };
    let batch = match form {
        Form::Dense => Batch::dense(first, len, kv_len),
        Form::Packed { query_starts, key_starts } => {
            ragged(query_starts, Keys::Packed { indptr: view(key_starts)?, tokens: key_first, lens: None })?
        }
        Form::Paged { query_starts, key_starts, table, page_size, spans } => {
            // On CUDA, candle has no arithmetic for i32.
            let dtype = key_starts.dtype();
            Mistake::Type.unless(
                [Candle::U32, Candle::I64].contains(&dtype),
                "key_starts",
                dtype.as_str(),
                "u32 or i64",
            )?;
            let (starts, requests) =
                (key_starts.to_dtype(Candle::I64)?, key_starts.dims1()?.saturating_sub(1));
            let lens = view(&(starts.narrow(0, 1, requests)? - starts.narrow(0, 0, requests)?)?)?;
            let mut batch = ragged(query_starts, Keys::Table { table: view(table)?, lens, rows: None })?;
            spans.map(|spans| require_within_window(spans, &config)).transpose()?;
            (config.page_size, batch.spans) = (page_size, spans.map(view).transpose()?);
            batch
        }
    };

    config.check()?;
    batch.check(&config, |_| usize::MAX)?;
    let ops = ops_of(q.device())?;
    let out = ops.output(&[&q.dims()[..query_rank - 1], &[value_size]].concat(), q.dtype())?;
    let mut operands = Operands::new(queries, view(k)?, view(v)?, view(&out)?);
    operands.alibi_slopes = scores.slopes.map(view).transpose()?;
    ops.attend(&config, &batch, &operands)?;
    Ok(refusing_gradients(out, [q, k, v])?)
}
