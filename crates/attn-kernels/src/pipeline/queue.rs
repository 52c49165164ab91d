//! Hands work items to persistent blocks, through a mailbox in each block's shared memory.
//!
//! A block starts with the item of its own number and then draws tickets, or where blocks cannot share a counter takes
//! every so-manyth item. Which block runs an item never affects the result.

use crate::abi::{Args, Chunk, ITEM_CHUNKS, Item, MAILBOX_SLOTS, SLOT_CHUNKS};
use crate::chip::{self, Block};
use crate::kv::{open_list, skip_hidden};
use crate::layout::Smem;
use cubecl::prelude::*;

#[cube]
fn slot(turn: u32, #[comptime] block: Block) -> usize {
    (turn % MAILBOX_SLOTS * block.slot_chunks() + block.mailbox) as usize
}

#[cube]
fn coverage(at: usize, smem: &Smem, #[comptime] block: Block) -> Chunk {
    if block.has_coverage() { smem.chunks[at + SLOT_CHUNKS as usize] } else { Chunk::new(0u32) }
}

/// Whether this is the one thread that posts items.
#[cube]
fn is_postman(#[comptime] block: Block) -> bool {
    UNIT_POS_X == block.threads() - block.keys.ty.loaders
}

#[cube]
fn post(index: u32, turn: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    // Reading an item that may not exist, and discarding it, saves a round trip to memory.
    let first = Item::place(index.min(args.scalars.item_capacity - 1));
    let exists = index < args.slices.items[0].extract(0usize);
    #[unroll]
    for i in 0..ITEM_CHUNKS as usize {
        smem.chunks[slot(turn, block) + i] = select(exists, args.slices.items[first + i], Chunk::new(0u32));
    }
    clear_mark(turn, smem, block);
}

fn has_lists(block: Block) -> bool {
    block.has_coverage() && block.stretch.is_none()
}

/// [`open_list`] writes the mark itself. With this store as well, AMD's compiler keeps the zeros in scratch.
#[cube]
fn clear_mark(turn: u32, smem: &mut Smem, #[comptime] block: Block) {
    if comptime![!has_lists(block)] {
        item(turn, smem, block).write_mark(0u32, smem.chunks.as_mut_slice());
    }
}

#[cube]
fn narrow(turn: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    if block.stretch.is_some() {
        let item = item(turn, smem, block);
        if !item.is_end() {
            skip_hidden(&item, args, smem, block);
        }
    } else if comptime![has_lists(block)] {
        // The end needs a list too, since its pages may be looked up.
        open_list(&item(turn, smem, block), args, smem, block);
    }
}

#[cube]
pub fn post_first(args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    if is_postman(block) {
        post(CUBE_POS_X, 0u32, args, smem, block);
        if comptime![!opens_late(block)] {
            narrow(0u32, args, smem, block);
        }
    }
}

/// Whether the first item's list may still be on its way from the kernel before.
fn opens_late(block: Block) -> bool {
    block.arch.has_pdl && has_lists(block)
}

/// Completes [`post_first`] once that kernel has ended.
#[cube]
pub fn open_first(args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    if comptime![opens_late(block)] {
        if is_postman(block) {
            narrow(0u32, args, smem, block);
        }
    }
}

/// Draws the ticket for what follows the item of `turn`, which came by the `last`. Nothing waits for it until it
/// is posted.
#[cube]
pub fn draw(turn: u32, last: u32, args: &mut Args, smem: &Smem, #[comptime] block: Block) -> u32 {
    let mut ticket = 0u32;
    if !block.arch.shares_writes_among_blocks {
        ticket = last;
    }
    if is_postman(block) && item(turn, smem, block).later_tiles == 0 {
        ticket = if block.arch.shares_writes_among_blocks {
            chip::increment(&mut args.slices.counters, 0usize, false, block.arch)
        } else {
            last + CUBE_COUNT_X
        };
    }
    ticket
}

/// Posts the item after that of `turn`: its next segment if it has one, or else the ticket's.
#[cube]
pub fn post_next(turn: u32, ticket: u32, args: &Args, smem: &mut Smem, #[comptime] block: Block) {
    if is_postman(block) {
        let mut next = item(turn, smem, block);
        if next.later_tiles > 0 {
            next.split += comptime![args.problem.batch_invariant as u32];
            next.first_tile += if let Some(size) = block.stretch { size.runtime() } else { next.tiles };
            next.tiles = next.later_tiles.min(comptime![args.problem.segment_keys() / block.tiles.keys]);
            next.later_tiles -= next.tiles;
            next.resumes = 1;
            next.write(smem.chunks.as_mut_slice(), slot(turn + 1, block));
            clear_mark(turn + 1, smem, block);
        } else {
            post(CUBE_COUNT_X + ticket, turn + 1, args, smem, block);
            if block.arch.shares_writes_among_blocks {
                // One ticket is drawn for each item of the plan, so the last can reset the queue.
                if ticket + 1 == args.slices.items[0].extract(0usize) {
                    args.slices.counters[0].store(0u32);
                }
            }
        }
        narrow(turn + 1, args, smem, block);
    }
}

/// The item of `turn`. A barrier must lie between posting and reading. Reading it again is cheaper than the
/// registers that would keep it.
#[cube]
pub fn item(turn: u32, smem: &Smem, #[comptime] block: Block) -> Item {
    Item::read(smem.chunks.as_slice(), slot(turn, block), coverage(slot(turn, block), smem, block))
}

/// A [`uniform_item`] again: from the mailbox, unless it lives in scalar registers.
#[cube]
pub fn recall(uniform: &Item, turn: u32, smem: &Smem, #[comptime] block: Block) -> Item {
    if block.arch.has_scalar_registers { uniform.clone() } else { item(turn, smem, block) }
}

/// The item of `turn`, for all threads together, so that it may decide which barriers they reach.
#[cube]
pub fn uniform_item(turn: u32, smem: &Smem, #[comptime] block: Block) -> Item {
    let at = slot(turn, block);
    Item::unpack(
        chip::read_together(smem, at, block.arch),
        chip::read_together(smem, at + 1, block.arch),
        chip::read_together(smem, at + 2, block.arch),
        chip::read_together(smem, at + 3, block.arch),
        chip::read_together(smem, at + 4, block.arch),
        chip::in_scalars(coverage(at, smem, block), block.arch),
        at,
    )
}
