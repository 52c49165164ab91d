//! Hands work items to persistent blocks, through a mailbox in each block's shared memory.
//!
//! A block starts with the item of its own number and then draws tickets, or on the portable target takes every
//! so-manyth item. Which block runs an item never
//! affects the result.

use super::item::{ITEM_CHUNKS, Item};
use crate::arch::{self, tile::Smem};
use crate::attention::args::Args;
use crate::blueprint::Blueprint;
use crate::signature::Chunk;
use cubecl::prelude::*;

/// Consumers may be finishing one item and starting the next while producers stage two more and post a fifth.
const SLOTS: u32 = 6;
/// An item, and its mark.
const SLOT_CHUNKS: u32 = ITEM_CHUNKS + 1;
pub const MAILBOX_CHUNKS: u32 = SLOTS * SLOT_CHUNKS;

#[cube]
fn slot(turn: u32, #[comptime] bp: Blueprint) -> usize {
    (turn % SLOTS * SLOT_CHUNKS + bp.mailbox()) as usize
}

/// Whether this is the one thread that posts items.
#[cube]
pub fn is_postman(#[comptime] bp: Blueprint) -> bool {
    UNIT_POS_X == bp.threads() - bp.loaders()
}

#[cube]
fn post(index: u32, turn: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    // Reading an item that may not exist, and discarding it, saves a round trip to memory.
    let first = (index.min(args.scalars.item_capacity - 1) as usize + 1) * ITEM_CHUNKS as usize;
    let exists = index < args.slices.items[0].extract(0usize);
    #[unroll]
    for i in 0..ITEM_CHUNKS as usize {
        smem.chunks[slot(turn, bp) + i] = select(exists, args.slices.items[first + i], Chunk::new(0u32));
    }
    item(turn, smem, bp).write_mark(0u32, smem.chunks.as_mut_slice());
}

#[cube]
pub fn post_first(args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    if is_postman(bp) {
        post(CUBE_POS_X, 0u32, args, smem, bp);
    }
}

/// Draws the ticket for what follows the item of `turn`, which came by the `last`. Nothing waits for it until it
/// is posted.
#[cube]
pub fn draw(turn: u32, last: u32, args: &mut Args, smem: &Smem, #[comptime] bp: Blueprint) -> u32 {
    let mut ticket = 0u32;
    if !bp.arch.shares_writes_among_blocks() {
        ticket = last;
    }
    if is_postman(bp) && item(turn, smem, bp).later_tiles == 0 {
        ticket = if bp.arch.shares_writes_among_blocks() {
            arch::increment(&mut args.slices.counters, 0usize, false, bp.arch)
        } else {
            last + CUBE_COUNT_X
        };
    }
    ticket
}

/// Posts the item after that of `turn`: its next segment if it has one, or else the ticket's.
#[cube]
pub fn post_next(turn: u32, ticket: u32, args: &Args, smem: &mut Smem, #[comptime] bp: Blueprint) {
    if is_postman(bp) {
        let mut next = item(turn, smem, bp);
        if next.later_tiles > 0 {
            next.split += bp.batch_invariant as u32;
            next.first_tile += next.tiles;
            next.tiles = next.later_tiles.min(bp.segment_tiles());
            next.later_tiles -= next.tiles;
            next.resumes = 1;
            next.write(smem.chunks.as_mut_slice(), slot(turn + 1, bp));
            item(turn + 1, smem, bp).write_mark(0u32, smem.chunks.as_mut_slice());
        } else {
            post(CUBE_COUNT_X + ticket, turn + 1, args, smem, bp);
            if bp.arch.shares_writes_among_blocks() {
                // One ticket is drawn for each item of the plan, so the last can reset the queue.
                if ticket + 1 == args.slices.items[0].extract(0usize) {
                    args.slices.counters[0].store(0u32);
                }
            }
        }
    }
}

/// The item of `turn`. A barrier must lie between posting and reading.
#[cube]
pub fn item(turn: u32, smem: &Smem, #[comptime] bp: Blueprint) -> Item {
    Item::read(smem.chunks.as_slice(), slot(turn, bp))
}

/// The same, for all threads together, so that it may decide which barriers they reach.
#[cube]
pub fn uniform_item(turn: u32, smem: &Smem, #[comptime] bp: Blueprint) -> Item {
    let at = slot(turn, bp);
    Item::unpack(
        arch::read_together(smem, at, bp.arch),
        arch::read_together(smem, at + 1, bp.arch),
        arch::read_together(smem, at + 2, bp.arch),
        arch::read_together(smem, at + 3, bp.arch),
        arch::read_together(smem, at + 4, bp.arch),
        at,
    )
}
