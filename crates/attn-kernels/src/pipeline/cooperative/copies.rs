//! The copies of one item's keys and values.

use crate::abi::{Args, Item, NOWHERE};
use crate::chip::{self, Block};
use crate::kv::{
    Cursor, HeldScales, Pages, are_readable, expand_tile, gather, gather_plain, gather_scales, land_tile,
    looked_up_key,
};
use crate::layout::{Operand, Smem, Stages, Tile};
use crate::pipeline::queue;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Copies {
    pub turn: u32,
    /// The pages of the latest keys, which their values share, and of the next.
    latest: Pages,
    next: Pages,
    scales: HeldScales,
    /// The highest of the latest pages, if [`Self::advance`] has found their tile readable throughout.
    plain_page: u32,
    #[cube(comptime)]
    pub block: Block,
}

#[cube]
impl Copies {
    pub fn start(item: &Item, turn: u32, args: &Args, smem: &Smem, #[comptime] block: Block) -> Copies {
        let next = look_up(item, 0u32, args, smem, block);
        let scales = HeldScales::new(&next);
        Copies { turn, latest: Pages::new(args, block), next, scales, plain_page: NOWHERE, block }
    }

    /// Starts the copy of the `n`th tile. A group is closed even past the last, so that waits can count groups.
    pub fn fetch(&mut self, #[comptime] stages: Stages, n: u32, item: &Item, args: &Args, smem: &mut Smem) {
        let block = comptime![self.block];
        let item = queue::recall(item, self.turn, smem, block);
        // The compiler counts held loads, and can leave them in flight only if none is skipped. So the last tile repeats.
        let n = if stages.ty.is_held { n.min(item.tiles - 1) } else { n };
        let exists = if stages.ty.is_held { true.runtime() } else { n < item.tiles };
        if exists {
            let tile = Cursor::at(&item, n, args, block);
            if !block.arch.looks_ahead {
                self.latest.set(&look_up(&item, n, args, smem, block));
            } else if stages.ty.operand == Operand::Keys {
                self.latest.set(&self.next);
                let next = if stages.ty.is_held { (n + 1).min(item.tiles - 1) } else { n + 1 };
                self.next.set(&look_up(&item, next, args, smem, block));
            }
            gather(&item, &tile, &self.latest, &Tile::staged(n, stages), args, smem, block);
            if comptime![brings_scales(stages, block) && stages.ty.is_held] {
                self.scales.fetch(&item, &tile, &self.latest, args, smem, block);
            } else if comptime![brings_scales(stages, block)] {
                gather_scales(&item, &tile, &self.latest, n, args, smem, block);
            }
        }
        chip::commit_copies(block.arch);
    }

    /// The same, into a stage that has become free. Held pieces have not waited for that.
    pub fn refill(&mut self, #[comptime] stages: Stages, n: u32, item: &Item, args: &Args, smem: &mut Smem) {
        if !stages.ty.is_held {
            self.fetch(stages, n, item, args, smem);
        }
    }

    /// Starts to fill the stage of the `n`th tile. Held pieces, which must have been fetched, make way for the next tile's.
    pub fn supply(&mut self, #[comptime] stages: Stages, n: u32, item: &Item, args: &Args, smem: &mut Smem) {
        if stages.ty.is_held {
            land_tile(&Tile::staged(n, stages), smem, self.block);
            if comptime![brings_scales(stages, self.block)] {
                self.scales.land(n, args, smem, self.block);
            }
        }
        self.fetch(stages, n + stages.ty.is_held as u32, item, args, smem);
    }

    /// Supplies the `n`th values and the keys after them, whose `stages` are known. Where both are plain, that takes one
    /// lookup and one branch.
    pub fn advance(&mut self, n: u32, stages: (u32, u32), item: &Item, args: &Args, smem: &mut Smem) {
        let block = comptime![self.block];
        let (values, keys) = (Cursor::at(item, n, args, block), Cursor::at(item, n + 1, args, block));
        let pages = look_up(item, n + 1, args, smem, block);
        let mut needs_checks = true;
        let may_be_plain =
            comptime![!block.keys.ty.is_held && block.token_scales.is_none() && !block.scatters];
        if comptime![may_be_plain && (pages.lookups.are_scalar || args.problem.paging.is_none())] {
            // Hidden from the compiler, these stay selections of numbers, which are quicker than logic on masks.
            let page = select(
                are_readable(item, keys.first_key(), block.tiles.keys, args),
                pages.highest(),
                NOWHERE,
            );
            let page = chip::opaque(select(n + 1 < item.tiles, chip::opaque(page), NOWHERE));
            let mut done = 0u32;
            if page.max(self.plain_page) < args.scalars.pages {
                gather_plain(
                    item,
                    &values,
                    &self.latest,
                    &Tile::in_stage(stages.0, block.values),
                    args,
                    smem,
                    block,
                );
                gather_plain(item, &keys, &pages, &Tile::in_stage(stages.1, block.keys), args, smem, block);
                done = 1;
            }
            self.plain_page = page;
            needs_checks = chip::seldom(chip::opaque(done) == 0, block.arch);
        }
        // As an `else`, or with `n` in sight, this would cost the other path jumps and counters.
        if needs_checks {
            let n = chip::opaque(n);
            self.supply(block.values, n, item, args, smem);
            self.supply(block.keys, n + 1, item, args, smem);
        }
        self.latest.set(&pages);
    }

    /// Waits until every thread can read the `n`th tile, and any that lands with it.
    pub fn receive(&mut self, #[comptime] stages: Stages, n: u32, item: &Item, args: &Args, smem: &mut Smem) {
        if stages.ty.is_held {
            self.supply(stages, n, item, args, smem);
            if comptime![self.block.lands_together()] {
                self.supply(comptime![self.block.values], n, item, args, smem);
            }
        } else {
            chip::await_copies(n + stages.count <= item.tiles, self.block);
        }
        if stages.ty.expands_late() {
            sync_cube();
            expand_tile(&Tile::staged(n, stages), smem, self.block);
        }
        sync_cube();
    }
}

fn brings_scales(stages: Stages, block: Block) -> bool {
    block.token_scales.is_some() && stages.ty.operand == Operand::Keys
}

#[cube]
fn look_up(item: &Item, n: u32, args: &Args, smem: &Smem, #[comptime] block: Block) -> Pages {
    Pages::look_up(item, looked_up_key(&Cursor::at(item, n, args, block), args, smem, block), args, block)
}
