//! The mask and the bias, which are grids of queries by keys.

use super::position::{Keys, Row};
use crate::abi::number::element_of;
use crate::abi::{Args, Aux, Item, View, report};
use crate::algorithm::regroup::{own_eight, regroup};
use crate::chip::{self, Arch, Block};
use crate::layout::{Smem, part};
use attn_spec::{DType, Status};
use cubecl::prelude::*;

/// The elements of a grid for eight neighbouring keys.
#[derive(CubeType)]
pub struct Eight {
    /// Where their row starts, and the first's place in it.
    pub row: usize,
    pub place: u32,
}

/// Whether the `count` elements of each row from `place` can be read eight at a time.
#[cube]
pub fn has_whole_eights(place: u32, count: u32, args: &Args, #[comptime] grid: Aux) -> bool {
    let is_aligned = (args.scalars.aligned_grids >> comptime![grid as u32]) & 1 == 1;
    is_aligned && place % 8 == 0 && place + (count - 1) <= args.aux(grid).layout.d.last
}

/// The words of each of `eights`, whose keys lie `stride` apart.
#[cube]
pub fn read(
    view: &View,
    eights: &Sequence<Eight>,
    are_whole: bool,
    #[comptime] stride: u32,
    #[comptime] arch: Arch,
) -> Sequence<Array<u32>> {
    let (count, per_word) = comptime![(2 * view.dtype.bytes(), 4 / view.dtype.bytes() as u32)];
    let mut all = Sequence::<Array<u32>>::new();
    #[unroll]
    for _ in 0..eights.len() {
        all.push(Array::<u32>::new(count));
    }
    if are_whole {
        #[unroll]
        for n in 0..eights.len() {
            let at = (eights.index(n).row + eights.index(n).place as usize) / 8 * count;
            chip::load_words(all.index_mut(n), &view.words, at, arch);
        }
    } else {
        // A word of each at a time, shifted in from the end. Straight code would spill its addresses.
        let unforeseen_zero = view.layout.d.last >> 31;
        for word in 0..count as u32 + unforeseen_zero {
            #[unroll]
            for n in 0..eights.len() {
                let (eight, words) = (eights.index(n), all.index_mut(n));
                #[unroll]
                for i in 1..count {
                    words[i - 1] = words[i];
                }
                words[count - 1] = 0;
                #[unroll]
                for i in 0..per_word {
                    words[count - 1] |= view.bits(eight.row, eight.place + (word * per_word + i) * stride)
                        << (32 / per_word * i);
                }
            }
        }
    }
    all
}

/// A lane's elements of a row, in at least 16 bits each.
#[derive(CubeType)]
pub struct Elements {
    eights: Sequence<Array<u32>>,
    #[cube(comptime)]
    dtype: DType,
}

#[cube]
impl Elements {
    pub fn number(&self, #[comptime] n: usize) -> f32 {
        element_of(self.eights.index(n / 8), n % 8, self.dtype)
    }

    pub fn is_true(&self, #[comptime] n: usize) -> bool {
        self.eights.index(n / 8)[n % 8 / 2] & (0xffffu32 << (n as u32 % 2 * 16)) != 0
    }
}

#[cube]
pub fn read_row(
    row: &Row,
    keys: &Keys,
    item: &Item,
    args: &Args,
    smem: &mut Smem,
    #[comptime] grid: Aux,
    #[comptime] block: Block,
) -> Elements {
    let (view, stride) = (args.aux(grid), comptime![args.problem.key_stride]);
    let (start, place) =
        (view.row(row.request, row.head, row.query), item.key_offset + keys.tile_first * stride);
    let mut eights = Sequence::<Array<u32>>::new();
    if comptime![(block.arch.has_independent_warps || block.score_fragment().run == 8) && !block.scatters] {
        read_eights(&mut eights, start, place, args, smem, grid, block);
    } else {
        // Without shuffles, trading costs more than reading each element.
        #[unroll]
        for n in 0..comptime![block.score_fragment().per_row(block.tiles.keys)] {
            let per_word = comptime![(4 / view.dtype.bytes()).min(2)];
            if n % 8 == 0 {
                eights.push(Array::<u32>::new(8 / per_word));
            }
            eights.index_mut(n / 8)[n % 8 / per_word] |=
                view.bits(start, keys.place(n, item)) << comptime![(n % per_word) as u32 * 16];
        }
    }
    Elements { eights, dtype: comptime![view.dtype] }
}

/// Each lane reads whole eights of the row at `start`, from the tile's `place`, and trades them for its `own` runs.
#[cube]
fn read_eights(
    own: &mut Sequence<Array<u32>>,
    start: usize,
    place: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] grid: Aux,
    #[comptime] block: Block,
) {
    let (view, fragment, stride) = (args.aux(grid), block.warps.fragment, comptime![args.problem.key_stride]);
    let groups = comptime![fragment.per_row(block.tiles.keys).div_ceil(8)];
    let are_whole = has_whole_eights(place, 8 * fragment.partners * groups as u32, args, grid);
    let mut eights = Sequence::<Eight>::new();
    #[unroll]
    for group in 0..groups {
        eights.push(Eight { row: start, place: place + 8 * stride * own_eight(group as u32, block.warps) });
    }
    let stored = read(view, &eights, are_whole, stride, block.arch);
    if block.arch.has_prefetch {
        prefetch_next(view, start, place, block);
    }
    #[unroll]
    for group in 0..groups {
        let mut words = widened(stored.index(group));
        regroup(&mut words, smem, block);
        own.push(words);
    }
}

/// Asks the last-level cache for a row's part of the tile after the one at `place`.
#[cube]
fn prefetch_next(view: &View, start: usize, place: u32, #[comptime] block: Block) {
    let (keys, per_word) = comptime![(block.tiles.keys, 4 / view.dtype.bytes())];
    let next = place + keys + part(block.warps) * (keys / block.warps.fragment.partners);
    chip::prefetch::<u32>(&view.words, (start + view.layout.d.offset(next)) / per_word, 1u32);
}

/// Eight elements of at least 16 bits each, since a lane's run must be whole words.
#[cube]
fn widened(stored: &Array<u32>) -> Array<u32> {
    let count = stored.len().comptime();
    let mut words = Array::<u32>::new(comptime![count.max(4)]);
    #[unroll]
    for i in 0..words.len() {
        words[i] = if count < 4 {
            let pair = stored[i / 2] >> (i as u32 % 2 * 16);
            (pair & 0xff) | ((pair & 0xff00) << 8)
        } else {
            stored[i]
        };
    }
    words
}

/// 1 if the item's request has outgrown its mask or bias, which this reports.
#[cube]
pub fn is_outgrown(item: &Item, args: &Args) -> u32 {
    outgrows(item, args, Aux::Mask) | outgrows(item, args, Aux::Bias)
}

#[cube]
fn outgrows(item: &Item, args: &Args, #[comptime] tensor: Aux) -> u32 {
    let mut outgrown = false;
    if comptime![args.problem.has(tensor)] {
        let layout = &args.aux(tensor).layout;
        let few_rows = layout.c.last > 0 && item.q_len - 1 > layout.c.last;
        let last_key = item.key_offset + (item.kv_len - 1) * comptime![args.problem.key_stride];
        let few_columns = layout.d.last > 0 && last_key > layout.d.last;
        outgrown = (few_rows || few_columns || args.scalars.covers_nothing == 1) && item.kv_len > 0;
        if outgrown && UNIT_POS_X == 0 {
            report(&args.slices.status, Status::BAD_LENGTH);
        }
    }
    outgrown as u32
}
