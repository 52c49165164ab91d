//! The results that splits leave in the workspace: in twos, as tensor cores hold them, or in chunks where it is one binding.

use super::stats::Stats;
use crate::abi::{Args, Item, Two, float_chunk, float_of, two};
use crate::layout::RegisterTile;
use cubecl::prelude::*;

/// Where a split keeps a row: the place of its statistics, and that of its first means.
#[cube]
pub fn partial_at(item: &Item, split: u32, row: u32, args: &Args) -> (usize, usize) {
    let at = (item.partial_row + split * item.rows + row) as usize;
    (at, at * comptime![args.problem.value_size as usize / args.problem.partial_width()])
}

/// Keeps as many of a lane's means as go together, from its `n`th of a `row`.
#[cube]
pub fn keep_means(
    at: usize,
    means: &RegisterTile,
    #[comptime] row: usize,
    #[comptime] n: usize,
    args: &mut Args,
) {
    if comptime![args.problem.binds_workspace_whole] {
        args.partials.index_mut(0usize).means[at] = float_chunk(
            means.get(row, n),
            means.get(row, n + 1),
            means.get(row, n + 2),
            means.get(row, n + 3),
        );
    } else {
        args.slices.partial_out[at] = two(means.get(row, n), means.get(row, n + 1));
    }
}

#[cube]
pub fn keep_stats(at: usize, stats: &Stats, args: &mut Args) {
    if comptime![args.problem.binds_workspace_whole] {
        args.partials.index_mut(0usize).stats[at] = float_chunk(stats.row_max, stats.row_sum, 0.0f32, 0.0f32);
    } else {
        args.slices.partial_stats[at] = two(stats.row_max, stats.row_sum);
    }
}

/// Puts the `eighth` eight means of the row at `start` into `values`, from their `first`.
#[cube]
pub fn read_means(
    values: &mut Array<f32>,
    #[comptime] first: usize,
    start: usize,
    eighth: usize,
    args: &Args,
) {
    let width = comptime![args.problem.partial_width()];
    #[unroll]
    for n in 0..8 / width {
        let at = start + 8 / width * eighth + n;
        if comptime![args.problem.binds_workspace_whole] {
            let four = args.partials.index(0usize).means[at];
            #[unroll]
            for i in 0..4usize {
                values[first + 4 * n + i] = float_of(four, i);
            }
        } else {
            let both = args.slices.partial_out[at];
            values[first + 2 * n] = both.extract(0usize);
            values[first + 2 * n + 1] = both.extract(1usize);
        }
    }
}

/// A row's (maximum, sum).
#[cube]
pub fn read_stats(at: usize, args: &Args) -> Two {
    if comptime![args.problem.binds_workspace_whole] {
        let four = args.partials.index(0usize).stats[at];
        two(float_of(four, 0usize), float_of(four, 1usize))
    } else {
        args.slices.partial_stats[at]
    }
}
