//! The two halves of a block run one phase apart, so that of two warps that share their units, one multiplies while
//! the other takes its softmax.
//!
//! | Phase | Does |
//! | --- | --- |
//! | softmax | starts the copies for the products after the next, and makes probabilities of a tile's scores |
//! | products | the next tile's scores and this tile's values; then waits for those copies |
//!
//! A barrier ends each phase. Three stages suffice: one is being filled, and the halves read the other two.

use super::copies::Copies;
use crate::abi::{Args, Item};
use crate::algorithm::Attention;
use crate::chip;
use crate::layout::{Smem, Tile};
use cubecl::prelude::*;

#[cube]
pub fn walk(
    attention: &mut Attention,
    copies: &mut Copies,
    q: &Tile,
    item: &Item,
    args: &Args,
    smem: &mut Smem,
) {
    let block = comptime![copies.block];
    let (keys, values) = (block.keys, block.values);
    let busy = attention.is_busy(item);
    if keys.ty.is_held {
        copies.fetch(keys, 0u32, item, args, smem);
        copies.fetch(values, 0u32, item, args, smem);
    }
    copies.supply(keys, 0u32, item, args, smem);
    copies.supply(values, 0u32, item, args, smem);
    copies.supply(keys, 1u32, item, args, smem);
    chip::await_copies(false, block);
    sync_cube();

    let is_behind = smem.first_lane >= block.workers() / 2;
    if is_behind {
        sync_cube();
    }
    if busy {
        attention.qk(q, &Tile::staged(0u32, keys), smem);
        alternate(attention, copies, q, item, args, smem, true);
    } else {
        alternate(attention, copies, q, item, args, smem, false);
    }
    chip::take_precedence(false);
    if !is_behind {
        sync_cube();
    }
}

#[cube]
fn alternate(
    attention: &mut Attention,
    copies: &mut Copies,
    q: &Tile,
    item: &Item,
    args: &Args,
    smem: &mut Smem,
    #[comptime] computes: bool,
) {
    let block = comptime![copies.block];
    // The stages of this tile and the next two.
    let (mut own, mut next, mut last) = (0u32.runtime(), 1u32.runtime(), 2u32.runtime());
    for n in 0..item.tiles {
        sync_cube();
        chip::take_precedence(false);
        copies.advance(n + 1, (next, last), item, args, smem);
        if computes {
            attention.update_softmax(item, n, n, args, smem);
            attention.round_probs();
            attention.rescale(n, smem);
        }
        sync_cube();
        if computes {
            chip::take_precedence(true);
            // Past the last tile these scores go unused. A branch would hold up the reads of the values.
            attention.qk(q, &Tile::in_stage(next, block.keys), smem);
            attention.pv(&Tile::in_stage(own, block.values), smem);
        }
        if !block.keys.ty.is_held {
            chip::await_copies(false, block);
        }
        let freed = own;
        own = next;
        next = last;
        last = freed;
    }
}
