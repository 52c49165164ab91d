//! The attention call: its checks, and its division into work for the pool.

mod layout;
mod matrix;
mod narrow;
mod prefetch;
mod request;
mod score;
mod softmax;
mod source;
mod tree;
mod walk;
mod wide;

use crate::fold::Mass;
use crate::merge::{Outputs, encoded};
use crate::number::{float_at, scale_at};
use crate::slice::require_rows;
use crate::{Cpu, Slice};
use attn_spec::{Batch, Config, Error, Operands, Result};
use rayon::prelude::*;
use request::{Request, Rows};
use softmax::SEGMENT_KEYS;
use std::iter::repeat;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use walk::Walk;

/// Whole blocks of the products at every vector width.
const TILE_ROWS: usize = 192;
/// A request with few rows is split at multiples of this many keys, whatever the number of threads.
const SPLIT_KEYS: usize = 1024;
/// The parts that are held at once, for each thread.
const PARTS_IN_HAND: usize = 16;
/// The most KV heads that walk together.
const MOST_HEADS: usize = 8;

/// A checked call.
pub struct Problem<'a> {
    config: &'a Config,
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
        let Operands { q, q_rope, k, k_rope, v, .. } = &operands;
        for (name, tensor) in [
            ("q", Some(q)),
            ("q_rope", q_rope.as_ref()),
            ("k", Some(k)),
            ("k_rope", k_rope.as_ref()),
            ("v", v.as_ref()),
        ] {
            tensor.map_or(Ok(()), |tensor| require_rows(name, tensor))?;
        }
        let outputs = Mutex::new(Outputs::take(&mut operands.out, operands.lse.as_mut(), config.lse_base)?);
        if batch.tokens() == 0 {
            return Ok(());
        }
        let problem = Problem { config, operands: operands.map(Slice::bytes).paged() };
        let requests = Request::all(config, batch, &problem.operands)?;

        work(config, &requests).into_iter().par_bridge().for_each(|(rows, kv_heads)| {
            let (mut means, mut masses) = self.attend_rows(&problem, rows, &kv_heads);
            let query_and_head =
                |n| Rows { kv_head: kv_heads.start + n / rows.len, ..rows }.query_and_head(n % rows.len);
            if let Some(sinks) = &problem.operands.sinks {
                for (n, (means, mass)) in means.chunks_mut(config.value_size).zip(&mut masses).enumerate() {
                    mass.fold(means, Mass::of(float_at(sinks, &[query_and_head(n).1]).into()), repeat(0.0));
                }
            }
            for (kv_head, means) in kv_heads.clone().zip(means.chunks_mut(rows.len * config.value_size)) {
                let v_scale =
                    f64::from(scale_at(problem.operands.value_scale(), rows.request.lengths.number, kv_head));
                means.iter_mut().for_each(|mean| *mean *= v_scale);
            }
            let dtype = problem.operands.out.dtype;
            let out = encoded(dtype, &means);

            let mut outputs = outputs.lock().unwrap_or_else(PoisonError::into_inner);
            for (n, (out, mass)) in out.chunks(config.value_size * dtype.bytes()).zip(masses).enumerate() {
                let (query, head) = query_and_head(n);
                outputs.write(rows.request.lengths.tokens.start + query, head, out, mass);
            }
        });
        Ok(())
    }

    /// The means and the mass of each row of each KV head. Parts run side by side, and fold in their own order.
    fn attend_rows(&self, problem: &Problem, rows: Rows, kv_heads: &Range<usize>) -> (Vec<f64>, Vec<Mass>) {
        let (config, all, size) = (problem.config, rows.keys(), problem.config.value_size);
        let (part_keys, parts) = parts(config, rows);
        let walk = |part: usize| {
            let keys = all.start.max(part * part_keys)..all.end.min((part + 1) * part_keys);
            let walk = Walk { problem, rows, kv_heads: kv_heads.clone(), keys };
            self.isa.run(walk).expect("a `Cpu` has an available set")
        };
        let mut masses = vec![Mass::NONE; rows.len * kv_heads.len()];
        let (mut means, in_hand) =
            (vec![0.0; masses.len() * size], PARTS_IN_HAND * rayon::current_num_threads());
        for first in parts.clone().step_by(in_hand) {
            let results: Vec<_> =
                (first..parts.end.min(first + in_hand)).into_par_iter().with_max_len(1).map(walk).collect();
            for part in results {
                let others = part.out.chunks(size).zip(part.masses);
                for ((means, mass), (other_means, other)) in
                    means.chunks_mut(size).zip(&mut masses).zip(others)
                {
                    mass.fold(means, other, other_means.iter().copied());
                }
            }
        }
        (means, masses)
    }
}

/// The keys in each of the parts that a tile is walked in, and which parts those are.
fn parts(config: &Config, rows: Rows) -> (usize, Range<usize>) {
    // With parts of one size, a row's arithmetic does not depend on the rows beside it.
    let has_work_enough = config.batch_invariant || rows.request.windows.len() * rows.group > TILE_ROWS;
    let (size, keys) = (if has_work_enough { SEGMENT_KEYS } else { SPLIT_KEYS }, rows.keys());
    (size, if keys.is_empty() { 0..0 } else { keys.start / size..keys.end.div_ceil(size) })
}

/// Row tiles and their KV heads, the longest first: threads take them in turn, so short ones fill the last gaps.
fn work<'a>(config: &Config, requests: &'a [Request]) -> Vec<(Rows<'a>, Range<usize>)> {
    let tiles = Vec::from_iter(requests.iter().flat_map(|request| request.row_tiles(config, TILE_ROWS)));
    let walks = config.kv_heads * tiles.iter().map(|rows| parts(config, *rows).1.len().max(1)).sum::<usize>();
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
    work.sort_by_cached_key(|(rows, heads)| std::cmp::Reverse(rows.keys().len() * rows.len * heads.len()));
    work
}
