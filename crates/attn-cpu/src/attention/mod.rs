//! The attention call: its checks, and its division into work for the pool.

mod products;
mod request;
mod score;
mod walk;

use crate::merge::{Outputs, fold};
use crate::number::float_at;
use crate::slice::require_rows;
use crate::{Cpu, Slice};
use attn_spec::{Batch, Config, Error, Operands, Result};
use rayon::prelude::*;
use request::{Request, Rows};
use std::sync::{Mutex, PoisonError};
use walk::{Partial, Walk};

/// Whole blocks of the products at every vector width.
const TILE_ROWS: usize = 96;
/// A request with few rows is split at multiples of this many keys, whatever the number of threads.
const SPLIT_KEYS: usize = 1024;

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

        let mut tiles: Vec<_> =
            requests.iter().flat_map(|request| request.row_tiles(config, TILE_ROWS)).collect();
        // Threads take tiles in turn, so the short ones fill the last gaps.
        tiles.sort_by_cached_key(|rows| std::cmp::Reverse(rows.keys(config).len() * rows.len));
        tiles.into_iter().par_bridge().for_each(|rows| {
            let mut result = self.attend_rows(&problem, rows);
            let finished = result.out.chunks_mut(config.value_size).zip(&mut result.lse).enumerate();
            let mut outputs = outputs.lock().unwrap_or_else(PoisonError::into_inner);
            for (row, (out, lse)) in finished {
                let (query, head) = rows.query_and_head(row);
                if let Some(sinks) = &problem.operands.sinks {
                    fold(
                        out,
                        lse,
                        std::iter::repeat(0.0),
                        float_at(sinks, &[head]) * std::f32::consts::LOG2_E,
                    );
                }
                outputs.write(rows.request.first_token + query, head, out, *lse);
            }
        });
        Ok(())
    }

    /// Splits run side by side, and fold in their own order.
    fn attend_rows(&self, problem: &Problem, rows: Rows) -> Partial {
        let (config, all) = (problem.config, rows.keys(problem.config));
        let walk = |keys| self.isa.run(Walk { problem, rows, keys }).expect("a `Cpu` has an available set");
        // Without splits, a row's arithmetic does not depend on the rows beside it.
        if config.batch_invariant || all.len() <= SPLIT_KEYS || rows.request.q_len * rows.group > TILE_ROWS {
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
