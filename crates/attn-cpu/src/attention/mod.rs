//! The attention call: its checks, and its division into work for the pool.

mod blocked;
mod finish;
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

use crate::isa::units::MatrixUnit;
use crate::merge::Outputs;
use crate::slice::require_rows;
use crate::{Cpu, Slice};
use attn_spec::{Batch, Config, Error, Operands, Result, Tensor};
use finish::{Fold, Folded};
use rayon::prelude::*;
use request::{Request, Rows};
use softmax::SEGMENT_KEYS;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use walk::{Walk, suits_bf16};

/// Whole blocks of the products at every vector width.
const TILE_ROWS: usize = 192;
/// A matrix unit is so fast that copying keys counts. So it takes up to so many tiles as one, if that leaves a request so many.
const MOST_JOINED: usize = 4;
const LEAST_JOINED_TILES: usize = 96;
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
    /// The processor's, if it suits the config.
    unit: Option<MatrixUnit>,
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
        let unit = self.isa.matrix_unit().filter(|_| suits_bf16(config));
        let problem = Problem { config, operands: operands.map(Slice::bytes).paged(), unit };
        let requests = Request::all(config, batch, &problem.operands)?;

        work(&problem, &requests).into_iter().par_bridge().for_each(|(rows, kv_heads)| {
            let list = config.sparsity.map(|_| rows.listed_keys(config, &problem.operands, kv_heads.start));
            let folded = self.attend_rows(&problem, Rows { list: list.as_deref(), ..rows }, &kv_heads);
            let outs = folded.out.chunks(config.value_size * problem.operands.out.dtype.bytes());
            let mut outputs = outputs.lock().unwrap_or_else(PoisonError::into_inner);
            for (n, (out, mass)) in outs.zip(&folded.masses).enumerate() {
                let (query, head) = folded.query_and_head(n);
                outputs.write(rows.request.lengths.tokens.start + query, head, out, *mass);
            }
        });
        Ok(())
    }

    /// Parts run side by side, and fold in their own order.
    fn attend_rows<'a>(&self, problem: &'a Problem, rows: Rows<'a>, kv_heads: &Range<usize>) -> Folded<'a> {
        let (all, (part_keys, parts)) = (rows.keys(), parts(problem.config, rows));
        let walk = |part: usize| {
            let keys = all.start.max(part * part_keys)..all.end.min((part + 1) * part_keys);
            self.run(Walk { problem, rows, kv_heads: kv_heads.clone(), keys })
        };
        let in_hand = PARTS_IN_HAND * rayon::current_num_threads();
        let mut folded = Folded::new(problem, rows, kv_heads, parts.len() <= in_hand);
        for first in (parts.start..parts.end.max(parts.start + 1)).step_by(in_hand) {
            let end = parts.end.min(first + in_hand);
            let results: Vec<_> = (first..end).into_par_iter().with_max_len(1).map(walk).collect();
            self.run(Fold { into: &mut folded, parts: &results, are_last: end == parts.end });
        }
        folded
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
fn work<'a>(
    Problem { config, operands, unit }: &Problem,
    requests: &'a [Request],
) -> Vec<(Rows<'a>, Range<usize>)> {
    let tile_rows = |request: &Request| {
        let joined = request.windows.len() * config.heads / (TILE_ROWS * LEAST_JOINED_TILES);
        TILE_ROWS * joined.clamp(1, if unit.is_some() { MOST_JOINED } else { 1 })
    };
    let tiles =
        Vec::from_iter(requests.iter().flat_map(|request| request.row_tiles(config, tile_rows(request))));
    let walks = config.kv_heads * tiles.iter().map(|rows| parts(config, *rows).1.len().max(1)).sum::<usize>();
    // Reading part of a token's heads wastes bandwidth, so they are parted only to leave each thread two walks.
    let have_own_lists = |lists: &Tensor<_>| matches!(lists.shape[..], [_, .., heads, _] if heads > 1);
    let most_heads = if operands.key_lists.as_ref().is_some_and(have_own_lists) { 1 } else { MOST_HEADS };
    let most_heads = (walks / (2 * rayon::current_num_threads())).clamp(1, most_heads);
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
