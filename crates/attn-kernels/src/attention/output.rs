//! From a lane's sums to global memory, eight neighbouring columns at a time.

use super::args::Args;
use super::mass::{Mass, Masses};
use crate::arch::fragment::{lane_row, part, warp_column, warp_row};
use crate::arch::{self, Arch, Fragment, tile::Smem};
use crate::blueprint::{Blueprint, Side};
use crate::schedule::Item;
use crate::signature::{Chunk, chunk_of};
use attn_spec::DType;
use cubecl::prelude::*;
use std::f32::consts::{LN_2, LOG2_E};

/// Eight sums as the words of `dtype` elements.
#[cube]
pub fn words_of(
    sums: &Array<f32>,
    #[comptime] registers: [usize; 8],
    #[comptime] dtype: DType,
    #[comptime] arch: Arch,
) -> Array<u32> {
    let mut words = Array::<u32>::new(2 * dtype.bytes());
    #[unroll]
    for i in 0..2 * dtype.bytes() {
        words[i] = if dtype.bytes() == 4 {
            u32::reinterpret(sums[registers[i]])
        } else {
            arch::pair(sums[registers[2 * i]], sums[registers[2 * i + 1]], dtype, arch)
        };
    }
    words
}

/// Writes the result of [`words_of`] at `at`, which counts eights of elements.
#[cube]
pub fn store_eight(out: &mut [Chunk], at: usize, words: &Array<u32>) {
    if words.len().comptime() == 4 {
        out[at] = chunk_of(words, 0usize);
    } else {
        out[2 * at] = chunk_of(words, 0usize);
        out[2 * at + 1] = chunk_of(words, 4usize);
    }
}

/// Trades runs among partners, as in a transposition, until each lane's eight values are neighbours.
/// Gives the chunk of the row that they then are.
#[cube]
fn regroup(words: &mut Array<u32>, group: u32, smem: &mut Smem, #[comptime] bp: Blueprint) -> u32 {
    let fragment = bp.fragment();
    let runs = 8 / fragment.run as u32;
    let run_words = words.len().comptime() / runs as usize;
    #[unroll]
    for level in 0..runs.ilog2() {
        let upper = (part(bp) >> level) & 1 == 1;
        let distance = run_words << level;
        #[unroll]
        for i in 0..words.len() {
            if i & distance == 0 {
                let given = select(upper, words[i], words[i + distance]);
                let taken = arch::exchange(given, fragment.partner_stride << level, smem, bp.arch);
                words[i] = select(upper, taken, words[i]);
                words[i + distance] = select(upper, words[i + distance], taken);
            }
        }
    }
    let in_group = part(bp) % runs * (fragment.partners / runs) + part(bp) / runs;
    warp_column(bp) / 8 + in_group + group * fragment.partners
}

fn registers(row: usize, group: usize, bp: Blueprint) -> [usize; 8] {
    std::array::from_fn(|i| bp.fragment().register(row, 8 * group + i))
}

/// Whether any lane of the warp may have a `held`th row that is the item's.
#[cube]
pub fn has_rows(#[comptime] held: usize, item: &Item, #[comptime] bp: Blueprint) -> bool {
    let first = arch::same_for_warp(warp_row(bp), bp.arch) + held as u32 * bp.fragment().row_stride();
    if bp.arch.has_independent_warps() { first < item.rows } else { true.runtime() }
}

/// Whether this lane speaks for its rows where all who share them know the same.
#[cube]
fn leads_row(#[comptime] bp: Blueprint) -> bool {
    part(bp) + warp_column(bp) == 0
}

/// Makes outputs of finished rows' means, and gives their final masses. `means` has the layout of `fragment`, whose first row is `first_row`.
#[cube]
pub fn conclude(
    means: &mut Array<f32>,
    masses: &Masses,
    item: &Item,
    first_row: u32,
    #[comptime] fragment: Fragment,
    args: &Args,
    #[comptime] bp: Blueprint,
) -> Masses {
    let mut masses = masses.copy();
    if bp.has(Side::Sinks) {
        #[unroll]
        for row in 0..fragment.rows {
            let head = item.query_and_head(first_row + row as u32 * fragment.row_stride(), bp.group).1;
            let sink = Mass::of(args.side(Side::Sinks, bp).get(head, 0u32, 0u32, 0u32), true);
            let share = masses.add(row, &sink, LOG2_E).mix(1.0f32, 0.0f32);
            #[unroll]
            for n in 0..means.len().comptime() / fragment.rows {
                means[fragment.register(row, n)] *= share;
            }
        }
    }
    let v_scale = args.scaled(args.scalars.v_scale, item.kv_head, Side::ValueScale, bp);
    if v_scale != 1.0 {
        #[unroll]
        for i in 0..means.len() {
            means[i] *= v_scale;
        }
    }
    if bp.batch_invariant {
        // Folding an empty segment changes nothing but the sign of a zero.
        #[unroll]
        for i in 0..means.len() {
            means[i] = select(u32::reinterpret(means[i]) << 1 == 0, 0.0f32, means[i]);
        }
    }
    masses
}

#[cube]
pub fn write_lse(mass: &Mass, item: &Item, row: u32, args: &mut Args, #[comptime] bp: Blueprint) {
    if bp.lse {
        let at = item.offset(row, &args.scalars.lse, bp.group);
        args.slices.lse[at] = mass.lse(LN_2, args.scalars.lse_per_nat, bp.arch);
    }
}

/// Writes a lane's result, or the part of it that starts at its `first_group` of eight columns: to the output, or to the
/// workspace if other blocks share its rows.
#[cube]
pub fn deliver(
    means: &mut Array<f32>,
    masses: &Masses,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    if item.whole == 0 {
        write_partials(&*means, masses, first_group, item, args, smem, bp);
    } else {
        let masses = conclude(means, masses, item, lane_row(0usize, bp), bp.fragment(), args, bp);
        write_rows(&*means, &masses, first_group, item, args, smem, bp);
    }
}

#[cube]
fn write_rows(
    sums: &Array<f32>,
    masses: &Masses,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    #[unroll]
    for held in 0..bp.fragment().rows {
        if has_rows(held, item, bp) {
            let row = lane_row(held, bp);
            let start = item.offset(row, &args.scalars.out, bp.group);
            #[unroll]
            for group in 0..sums.len().comptime() / bp.fragment().rows / 8 {
                let mut words = words_of(sums, comptime![registers(held, group, bp)], bp.out_type, bp.arch);
                let chunk = regroup(&mut words, first_group + group as u32, smem, bp);
                if row < item.rows && chunk < bp.value_size / 8 {
                    store_eight(&mut args.slices.out, start + chunk as usize, &words);
                }
            }
            if leads_row(bp) && row < item.rows {
                write_lse(&masses.get(held), item, row, args, bp);
            }
        }
    }
}

/// Where a split keeps a row: its place in `partial_mass`, and its first chunk in `partial_out`.
#[cube]
pub fn partial_at(item: &Item, split: u32, row: u32, #[comptime] bp: Blueprint) -> (usize, usize) {
    let at = (item.partial_row + split * item.rows + row) as usize;
    (at, at * (bp.value_size as usize / 4))
}

#[cube]
fn write_partials(
    sums: &Array<f32>,
    masses: &Masses,
    first_group: u32,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    #[unroll]
    for held in 0..bp.fragment().rows {
        if has_rows(held, item, bp) {
            let row = lane_row(held, bp);
            let (mass_at, start) = partial_at(item, item.split, row, bp);
            #[unroll]
            for group in 0..sums.len().comptime() / bp.fragment().rows / 8 {
                let mut words = words_of(sums, comptime![registers(held, group, bp)], DType::F32, bp.arch);
                let chunk = regroup(&mut words, first_group + group as u32, smem, bp);
                if row < item.rows && chunk < bp.value_size / 8 {
                    args.slices.partial_out[start + 2 * chunk as usize] = chunk_of(&words, 0usize);
                    args.slices.partial_out[start + 2 * chunk as usize + 1] = chunk_of(&words, 4usize);
                }
            }
            if leads_row(bp) && row < item.rows {
                let (mass, mut both) = (masses.get(held), Vector::<f32, Const<2>>::empty());
                both.insert(0usize, mass.peak);
                both.insert(1usize, mass.total);
                args.slices.partial_mass[mass_at] = both;
            }
        }
    }
}
