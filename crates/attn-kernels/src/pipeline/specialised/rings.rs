//! The three rings, and the consumers' steps on them.

use crate::abi::{Args, Item};
use crate::chip::{self, Block, Relay, Ring, WARPGROUP};
use crate::kv::Cursor;
use crate::layout::Smem;
use crate::pipeline::queue;
use cubecl::prelude::*;

/// Queries are numbered by `turn`, and key tiles by `step`: both count from the start of the kernel.
#[derive(CubeType)]
pub struct Rings {
    pub q: Ring,
    pub k: Ring,
    pub v: Ring,
    #[cube(comptime)]
    pub block: Block,
}

#[cube]
impl Rings {
    /// For all threads together.
    pub fn new(args: &Args, smem: &Smem, #[comptime] block: Block) -> Rings {
        let (q, k, v) = Ring::all(smem, block);
        if UNIT_POS_X == 0 {
            q.init(block.threads() - WARPGROUP);
            k.init(block.workers());
            if block.has_values() {
                v.init(block.workers());
            }
            if block.shares_probs {
                Relay::new(smem, block).init();
            }
            chip::publish_barriers();
            if block.tma_keys.is_some() {
                chip::prefetch_map(args.k_map);
                chip::prefetch_map(args.second_map);
            }
        }
        sync_cube();
        Rings { q, k, v, block }
    }

    /// The item of `turn`, once the tensor cores may read its queries.
    pub fn await_item(&self, turn: u32, smem: &Smem) -> Item {
        self.q.acquire(turn);
        chip::fence_copies();
        queue::item(turn, smem, self.block)
    }

    /// Waits until they may read the keys of `step`, which is an item's `n`th tile.
    pub fn await_keys(&self, step: u32, item: &Item, n: u32) {
        self.k.acquire(step);
        self.fence_if_gathered(&self.k, item, n);
    }

    pub fn await_values(&self, step: u32, item: &Item, n: u32) {
        self.v.acquire(step);
        self.fence_if_gathered(&self.v, item, n);
    }

    /// Expanders fence what they write themselves.
    fn fence_if_gathered(&self, ring: &Ring, item: &Item, n: u32) {
        let block = comptime![self.block];
        if comptime![block.gathers && !ring.stages.ty.expands_late()] {
            // Finding a surveyed or listed tile would cost more than the fence.
            let can_tell = block.tma_keys.is_some() && !block.has_coverage();
            let may_be_gathered =
                if can_tell { Cursor::in_range(item, n, block).needs_mask() } else { true.runtime() };
            if may_be_gathered {
                chip::fence_copies();
            }
        }
    }

    /// Frees keys whose scores are in, unless they hold values too, and with an item's last its queries.
    pub fn release_scored(&self, turn: u32, step: u32, is_last: bool) {
        if comptime![self.block.has_values()] {
            self.k.release(step);
        }
        if is_last {
            self.q.release(turn);
        }
    }
}
