//! The scales that keys and values have of their own. They come with their keys, into a ring of slots.

use super::address::{Pages, gathered_key, slot_of};
use super::cursor::Cursor;
use crate::abi::{Args, Aux, Item, NOWHERE};
use crate::chip::{self, Block, scale_slots};
use crate::layout::{Smem, ThreadMap, part};
use cubecl::prelude::*;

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
        let aux = comptime![[Aux::KeyTokenScales, Aux::ValueTokenScales][side as usize]];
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

/// The same, for the keys whose pages this loader has looked up in order to gather them.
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
    let (lookups, ty) = comptime![(pages.lookups, block.keys.ty)];
    let first = gathered_key(from, args, block);
    let pages = pages.checked(item, first, lookups.count, args, smem);
    let loader = UNIT_POS_X % ty.loaders;
    if loader % ty.row_loaders < lookups.sharers && loader < comptime![ThreadMap::copying(ty).first_loaders()]
    {
        #[unroll]
        for i in 0..lookups.count {
            let key = first + i * lookups.stride;
            if key - from.first_key() < block.tiles.keys {
                let place = (pages[i as usize], slot_of(item, key, args), item.kv_head);
                copy_scales(step, key - from.first_key(), place, args, smem, block);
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
    let fragment = block.warps.fragment;
    let first = slot_start(step, comptime![u32::from(is_value && block.has_values())], block)
        + part(block.warps) * fragment.run as u32;
    f32::reinterpret(smem.words[first as usize + fragment.column(n) as usize])
}
