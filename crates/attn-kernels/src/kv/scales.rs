//! The scales that keys and values have of their own. They come with their keys, into a ring of slots.

use super::address::{Pages, gathered_key, slot_of};
use super::cursor::Cursor;
use crate::abi::{Args, Aux, Item, NOWHERE};
use crate::chip::{self, Block, scale_slots};
use crate::layout::{Smem, ThreadMap, part};
use cubecl::prelude::*;

const SIDES: [Aux; 2] = [Aux::KeyTokenScales, Aux::ValueTokenScales];

/// Where the scales of the `step`th tile start: those of its keys, or on `side` 1 those of separate values.
#[cube]
fn slot_start(step: u32, #[comptime] side: u32, #[comptime] block: Block) -> u32 {
    (step % comptime![scale_slots(block.tiles)] * 2 + side) * block.tiles.keys + block.token_scales.unwrap()
}

/// Copies those of the key in a `row` of the `step`th tile, which lies at (page, slot, head). A key that must not be read gets
/// zeros.
#[cube]
pub fn copy_scales(
    step: u32,
    row: u32,
    place: (u32, u32, u32),
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    #[unroll]
    for side in 0..2u32 {
        let aux = comptime![SIDES[side as usize]];
        if comptime![args.problem.has(aux)] {
            let (scales, to) = (args.aux(aux), slot_start(step, side, block) + row);
            let (at, live) = (scales.row(place.0, place.1, place.2), place.0 != NOWHERE);
            if block.arch.copies_anywhere {
                chip::copy_to_word(smem, to, &scales.words, at, live);
            } else {
                smem.words[to as usize] = select(live, scales.words[at], 0u32);
            }
        }
    }
}

/// Of the loaders that have looked up the same keys, one stores their scales.
#[cube]
fn stores_scales(pages: &Pages, #[comptime] block: Block) -> bool {
    let (lookups, ty) = comptime![(pages.lookups, block.keys.ty)];
    let loader = UNIT_POS_X % ty.loaders;
    loader % ty.row_loaders < lookups.sharers && loader < comptime![ThreadMap::copying(ty).first_loaders()]
}

/// [`copy_scales`], for the keys whose pages this loader has looked up in order to gather them.
#[cube]
pub fn gather_scales(
    item: &Item,
    from: &Cursor,
    pages: &Pages,
    step: u32,
    args: &Args,
    smem: &mut Smem,
    #[comptime] block: Block,
) {
    let (lookups, first) = (comptime![pages.lookups], gathered_key(from, args, block));
    let (stores, ids) = (stores_scales(pages, block), pages.checked(item, first, lookups.count, args, smem));
    if stores {
        #[unroll]
        for i in 0..lookups.count {
            let key = first + i * lookups.stride;
            if key - from.first_key() < block.tiles.keys {
                let place = (ids[i as usize], slot_of(item, pages.key(first, i), args), item.kv_head);
                copy_scales(step, key - from.first_key(), place, args, smem, block);
            }
        }
    }
}

/// Those of keys whose pieces are held. They wait in registers too, since storing them would wait for every load in flight.
#[derive(CubeType)]
pub struct HeldScales {
    /// For each of the loader's lookups: two scales, whether they are live, and their row if it is this loader's to store.
    words: Array<u32>,
    #[cube(comptime)]
    count: u32,
}

#[cube]
impl HeldScales {
    pub fn new(pages: &Pages) -> HeldScales {
        let count = comptime![pages.lookups.count];
        HeldScales { words: Array::new(4 * count as usize), count }
    }

    pub fn fetch(
        &mut self,
        item: &Item,
        from: &Cursor,
        pages: &Pages,
        args: &Args,
        smem: &mut Smem,
        #[comptime] block: Block,
    ) {
        let (lookups, first) = (comptime![pages.lookups], gathered_key(from, args, block));
        let (stores, ids) =
            (stores_scales(pages, block), pages.checked(item, first, lookups.count, args, smem));
        #[unroll]
        for i in 0..lookups.count {
            let (key, page, at) = (first + i * lookups.stride, ids[i as usize], 4 * i as usize);
            #[unroll]
            for side in 0..2usize {
                if comptime![args.problem.has(SIDES[side])] {
                    let scales = args.aux(comptime![SIDES[side]]);
                    self.words[at + side] = scales.words
                        [scales.row(page, slot_of(item, pages.key(first, i), args), item.kv_head)];
                }
            }
            self.words[at + 2] = (page != NOWHERE) as u32;
            self.words[at + 3] = select(stores, key - from.first_key(), NOWHERE);
        }
    }

    /// Stores them as those of the `step`th tile.
    pub fn land(&self, step: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
        #[unroll]
        for i in 0..comptime![self.count as usize] {
            let row = self.words[4 * i + 3];
            #[unroll]
            for side in 0..2usize {
                if comptime![args.problem.has(SIDES[side])] {
                    let scale = select(self.words[4 * i + 2] == 1, self.words[4 * i + side], 0u32);
                    if row < block.tiles.keys {
                        smem.words[(slot_start(step, comptime![side as u32], block) + row) as usize] = scale;
                    }
                }
            }
        }
    }
}

/// The scale of a lane's `n`th key of the `step`th tile, or of that key's value.
#[cube]
pub fn scale_of(
    step: u32,
    #[comptime] n: usize,
    #[comptime] is_value: bool,
    smem: &Smem,
    #[comptime] block: Block,
) -> f32 {
    let fragment = block.score_fragment();
    let first = slot_start(step, comptime![u32::from(is_value && block.has_values())], block)
        + part(block.warps) * fragment.run as u32;
    f32::reinterpret(smem.words[first as usize + fragment.column(n) as usize])
}
