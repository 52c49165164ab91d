//! A block takes a long run of keys in segments, since sums in f32 would lose the faint ones among too many.
//!
//! From one segment to the next, each lane keeps its result in scratch of its own.

use super::args::Args;
use super::mass::{Mass, Masses, Shares};
use super::output;
use crate::arch::tile::Smem;
use crate::blueprint::Blueprint;
use crate::schedule::Item;
use crate::signature::{Chunk, chunk};
use cubecl::prelude::*;
use std::f32::consts::LOG2_E;

/// Where a lane's `n`th chunk lies: the means so far in fours, the latest segment's, then each row's mass.
#[cube]
fn place(n: usize, #[comptime] bp: Blueprint) -> usize {
    (CUBE_POS_X * (bp.carry_chunks() * bp.workers()) + UNIT_POS_X) as usize + n * bp.workers() as usize
}

/// Folds a segment's result into that of the earlier ones. It keeps that for the next, or delivers it.
#[cube]
pub fn carry(
    means: &Array<f32>,
    masses: &mut Masses,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    let fours = means.len().comptime() / 4;
    keep(means, item.resumes as usize * fours, args, bp);
    if item.resumes == 1 {
        fold(masses, item, args, smem, fours, bp);
    }
    #[unroll]
    for row in 0..bp.fragment().rows {
        let mass = masses.get(row);
        args.slices.carry[place(2 * fours + row, bp)] =
            chunk(u32::reinterpret(mass.peak), u32::reinterpret(mass.total), 0u32, 0u32);
    }
}

#[cube]
fn keep(means: &Array<f32>, first: usize, args: &mut Args, #[comptime] bp: Blueprint) {
    #[unroll]
    for n in 0..means.len().comptime() / 4 {
        args.slices.carry[place(first + n, bp)] = chunk(
            u32::reinterpret(means[4 * n]),
            u32::reinterpret(means[4 * n + 1]),
            u32::reinterpret(means[4 * n + 2]),
            u32::reinterpret(means[4 * n + 3]),
        );
    }
}

#[cube]
fn float(four: Chunk, #[comptime] i: usize) -> f32 {
    f32::reinterpret(four.extract(i))
}

/// This takes both results from memory, eight columns of each row at a time. Folding into a lane's sums, or in
/// straight code, makes ptxas spill.
#[cube]
fn fold(
    masses: &mut Masses,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] fours: usize,
    #[comptime] bp: Blueprint,
) {
    let fragment = bp.fragment();
    let mut shares = Sequence::<Shares>::new();
    #[unroll]
    for row in 0..fragment.rows {
        let (latest, kept) = (masses.get(row), args.slices.carry[place(2 * fours + row, bp)]);
        masses.set(row, &Mass { peak: float(kept, 0usize), total: float(kept, 1usize) });
        shares.push(masses.add(row, &latest, LOG2_E));
    }
    let step = 2 * fragment.rows;
    let unforeseen_zero = item.tiles >> 31;
    for group in 0..(fours / step) as u32 + unforeseen_zero {
        let (first, mut means) = (group as usize * step, Array::<f32>::new(4 * step));
        #[unroll]
        for n in 0..step {
            let kept = args.slices.carry[place(first + n, bp)];
            let latest = args.slices.carry[place(fours + first + n, bp)];
            #[unroll]
            for i in 4 * n..4 * n + 4 {
                means[i] = shares.index(fragment.row_of(i)).mix(float(kept, i % 4), float(latest, i % 4));
            }
        }
        if item.later_tiles > 0 {
            keep(&means, first, args, bp);
        } else {
            output::deliver(&mut means, &*masses, group, item, args, smem, bp);
        }
    }
}
