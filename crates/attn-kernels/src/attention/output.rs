//! From a lane's sums to global memory, eight neighbouring columns at a time.

use super::args::Args;
use crate::arch::fragment::{lane_row, part, warp_column, warp_row};
use crate::arch::{self, Arch, tile::Smem};
use crate::blueprint::Blueprint;
use crate::schedule::Item;
use crate::signature::{Chunk, chunk_of};
use cubecl::prelude::*;

/// Eight sums as the words of `dtype` elements.
#[cube]
pub fn words_of(
    sums: &Array<f32>,
    #[comptime] registers: [usize; 8],
    #[comptime] dtype: attn_spec::DType,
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
fn regroup(
    words: &mut Array<u32>,
    #[comptime] group: usize,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) -> u32 {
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
    warp_column(bp) / 8 + in_group + group as u32 * fragment.partners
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

#[cube]
pub fn write_lse(lse: f32, item: &Item, row: u32, args: &mut Args, #[comptime] bp: Blueprint) {
    if bp.lse {
        let at = item.offset(row, &args.scalars.lse, bp.group);
        args.slices.lse[at] = lse * args.scalars.lse_per_log2;
    }
}

#[cube]
pub fn write_rows(
    sums: &Array<f32>,
    lse: &Array<f32>,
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
                let chunk = regroup(&mut words, group, smem, bp);
                if row < item.rows && chunk < bp.value_size / 8 {
                    store_eight(&mut args.slices.out, start + chunk as usize, &words);
                }
            }
            if leads_row(bp) && row < item.rows {
                write_lse(lse[held], item, row, args, bp);
            }
        }
    }
}

/// Where a split keeps a row: its place in `partial_lse`, and its first chunk in `partial_out`.
#[cube]
pub fn partial_at(item: &Item, split: u32, row: u32, #[comptime] bp: Blueprint) -> (usize, usize) {
    let at = (item.partial_row + split * item.rows + row) as usize;
    (at, at * (bp.value_size as usize / 4))
}

#[cube]
pub fn write_partials(
    sums: &Array<f32>,
    lse: &Array<f32>,
    item: &Item,
    args: &mut Args,
    smem: &mut Smem,
    #[comptime] bp: Blueprint,
) {
    #[unroll]
    for held in 0..bp.fragment().rows {
        if has_rows(held, item, bp) {
            let row = lane_row(held, bp);
            let (lse_at, start) = partial_at(item, item.split, row, bp);
            #[unroll]
            for group in 0..sums.len().comptime() / bp.fragment().rows / 8 {
                let mut words =
                    words_of(sums, comptime![registers(held, group, bp)], attn_spec::DType::F32, bp.arch);
                let chunk = regroup(&mut words, group, smem, bp);
                if row < item.rows && chunk < bp.value_size / 8 {
                    args.slices.partial_out[start + 2 * chunk as usize] = chunk_of(&words, 0usize);
                    args.slices.partial_out[start + 2 * chunk as usize + 1] = chunk_of(&words, 4usize);
                }
            }
            if leads_row(bp) && row < item.rows {
                args.slices.partial_lse[lse_at] = lse[held];
            }
        }
    }
}
