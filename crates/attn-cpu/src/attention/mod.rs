//! The attention call: its checks, and its division into work for the pool.

mod layout;
mod matrix;
mod narrow;
mod prefetch;
mod request;
mod score;
mod softmax;
mod source;
mod walk;
mod wide;

use crate::merge::{Outputs, fold};
use crate::number::{encode, float_at};
use crate::slice::require_rows;
use crate::{Cpu, Slice};
use attn_spec::{Batch, Config, Error, Operands, Result};
use rayon::prelude::*;
use request::{Request, Rows};
use std::f32::consts::LOG2_E;
use std::iter::repeat;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use walk::{Partial, Walk};

/// Whole blocks of the products at every vector width.
const TILE_ROWS: usize = 192;
/// A request with few rows is split at multiples of this many keys, whatever the number of threads.
const SPLIT_KEYS: usize = 1024;
/// The most KV heads that walk together.
const MOST_HEADS: usize = 8;

/// A checked call.
pub struct Problem<'a> {
    config: &'a Config,
    batch: &'a Batch<&'a [u8]>,
    operands: Operands<&'a [u8]>,
}

impl Cpu {
    /// Any attention: prefill, decode or MLA.
    pub fn attend(&self, config: &Config, batch: &Batch<&[u8]>, mut operands: Operands<Slice>) -> Result<()> {
        batch.check_on_host(config, &operands.map(Slice::bytes))?;
        if !operands.extras.is_empty() {
            return Err(Error::invalid(
                "extras",
                operands.extras.len(),
                "none: the CPU has no custom score functions",
            ));
        }
        let Operands { q, q_rope, k, v, .. } = &operands;
        for (name, tensor) in [("q", Some(q)), ("q_rope", q_rope.as_ref()), ("k", Some(k)), ("v", v.as_ref())]
        {
            tensor.map_or(Ok(()), |tensor| require_rows(name, tensor))?;
        }
        let requests = Request::all(config, batch)?;
        let outputs = Mutex::new(Outputs::take(&mut operands.out, operands.lse.as_mut(), config.lse_base)?);
        let problem = Problem { config, batch, operands: operands.map(Slice::bytes) };

        work(config, &requests).into_iter().par_bridge().for_each(|(rows, kv_heads)| {
            let Partial { mut out, mut lse } = self.attend_rows(&problem, rows, &kv_heads);
            let query_and_head =
                |n| Rows { kv_head: kv_heads.start + n / rows.len, ..rows }.query_and_head(n % rows.len);
            if let Some(sinks) = &problem.operands.sinks {
                for (n, (out, lse)) in out.chunks_mut(config.value_size).zip(&mut lse).enumerate() {
                    fold(out, lse, repeat(0.0), float_at(sinks, &[query_and_head(n).1]) * LOG2_E);
                }
            }
            let dtype = problem.operands.out.dtype;
            let mut encoded = vec![0; out.len() * dtype.bytes()];
            encode(dtype, &out, &mut encoded);

            let mut outputs = outputs.lock().unwrap_or_else(PoisonError::into_inner);
            for (n, (out, lse)) in encoded.chunks(config.value_size * dtype.bytes()).zip(lse).enumerate() {
                let (query, head) = query_and_head(n);
                outputs.write(rows.request.first_token + query, head, out, lse);
            }
        });
        Ok(())
    }

    /// Splits run side by side, and fold in their own order.
    fn attend_rows(&self, problem: &Problem, rows: Rows, kv_heads: &Range<usize>) -> Partial {
        let (config, all) = (problem.config, rows.keys(problem.config));
        let walk = |keys| {
            let walk = Walk { problem, rows, kv_heads: kv_heads.clone(), keys };
            self.isa.run(walk).expect("a `Cpu` has an available set")
        };
        if splits(config, rows) == 1 {
            return walk(all);
        }
        let split = |n: usize| walk(all.start.max(n * SPLIT_KEYS)..all.end.min((n + 1) * SPLIT_KEYS));
        let splits = (all.start / SPLIT_KEYS..all.end.div_ceil(SPLIT_KEYS)).into_par_iter().with_max_len(1);
        let mut results: Vec<_> = splits.map(split).collect();
        let mut whole = results.remove(0);
        for part in results {
            let others = part.out.chunks(config.value_size).zip(part.lse);
            for ((out, lse), (other, other_lse)) in
                whole.out.chunks_mut(config.value_size).zip(&mut whole.lse).zip(others)
            {
                fold(out, lse, other.iter().copied(), other_lse);
            }
        }
        whole
    }
}

/// About how many parts a tile's keys are walked in.
fn splits(config: &Config, rows: Rows) -> usize {
    // Without splits, a row's arithmetic does not depend on the rows beside it.
    let whole = config.batch_invariant || rows.request.q_len * rows.group > TILE_ROWS;
    if whole { 1 } else { rows.keys(config).len().div_ceil(SPLIT_KEYS).max(1) }
}

/// Row tiles and their KV heads, the longest first: threads take them in turn, so short ones fill the last gaps.
fn work<'a>(config: &Config, requests: &'a [Request]) -> Vec<(Rows<'a>, Range<usize>)> {
    let tiles = Vec::from_iter(requests.iter().flat_map(|request| request.row_tiles(config, TILE_ROWS)));
    let walks = config.kv_heads * tiles.iter().map(|rows| splits(config, *rows)).sum::<usize>();
    // Reading part of a token's heads wastes bandwidth, so they are parted only to leave each thread two walks.
    let most_heads = (walks / (2 * rayon::current_num_threads())).clamp(1, MOST_HEADS);
    let mut work = Vec::new();
    for rows in tiles {
        let together = (TILE_ROWS / rows.len).clamp(1, most_heads);
        work.extend(
            (0..config.kv_heads)
                .step_by(together)
                .map(|first| (rows, first..config.kv_heads.min(first + together))),
        );
    }
    work.sort_by_cached_key(|(rows, heads)| {
        std::cmp::Reverse(rows.keys(config).len() * rows.len * heads.len())
    });
    work
}
