//! All warps take a tile together. Each product runs while the next operand is in flight.

use super::copies::Copies;
use crate::abi::{Args, Item};
use crate::algorithm::Attention;
use crate::chip;
use crate::kv::expand_tile;
use crate::layout::{Smem, Tile};
use crate::pipeline::queue;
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
    let (keys, values, together) = (block.keys, block.values, block.lands_together());
    // Registers hold only one tile.
    let stages = comptime![if keys.ty.is_held { 1 } else { block.tiles.stages }];
    for n in 0..stages {
        copies.fetch(keys, n, item, args, smem);
        if block.has_values() {
            if n + comptime![u32::from(!keys.ty.is_held)] < stages {
                copies.fetch(values, n, item, args, smem);
            }
        }
    }
    let busy = attention.is_busy(item);
    for n in range_stepped(0u32, item.tiles, chip::uncounted_step(block.arch)) {
        copies.receive(keys, n, item, args, smem);
        if block.queries.ty.expands_late() && !block.queries.ty.is_held {
            if n == 0 {
                expand_tile(q, smem, block);
                sync_cube();
            }
        }
        if !together {
            if block.has_values() {
                copies.refill(values, n + (stages - 1), item, args, smem);
            }
            if busy {
                attention.qk(q, &Tile::staged(n, keys), smem);
            }
            if block.has_values() {
                copies.receive(values, n, item, args, smem);
                copies.refill(keys, n + stages, item, args, smem);
            } else if block.shares_scores {
                sync_cube();
            }
        }
        if busy {
            if together {
                attention.qk(q, &Tile::staged(n, keys), smem);
            }
            attention.update_softmax(&queue::recall(item, copies.turn, smem, block), n, n, args, smem);
            attention.round_probs();
            attention.rescale(n, smem);
            attention.pv(&Tile::staged(n, values), smem);
        }
        if together || !block.has_values() {
            sync_cube();
            copies.refill(keys, n + stages, item, args, smem);
        }
    }
}
