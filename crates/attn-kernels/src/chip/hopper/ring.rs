//! An operand's stages as a ring that producers fill and consumers drain. Each stage has an
//! `mbarrier` for each hand-over.

use super::roles::WARPGROUP;
use super::wgmma::PANEL_COLUMNS;
use crate::abi::Tiles;
use crate::chip::nvidia::{shared_address, sync_warp};
use crate::chip::{block::Block, native::native};
use crate::layout::{Operand, Smem, Stages, Tile, TileType};
use cubecl::prelude::*;

/// Two chunks hold one stage's barriers, and the last the [`Relay`]'s.
pub fn barrier_chunks(tiles: Tiles) -> u32 {
    2 * (tiles.query_stages + 2 * tiles.stages) + 1
}

/// The boxes along a row. One of fp8 ends up filling two panels.
fn boxes(ty: TileType) -> u32 {
    ty.panels.div_ceil(ty.piece_chunks())
}

native! {
    Ptx fn init(barrier: u32, arrivals: u32) { "mbarrier.init.shared::cta.b64 [$barrier], $arrivals;" }

    /// Makes new barriers visible to TMA.
    pub Ptx fn publish_barriers() { "fence.mbarrier_init.release.cluster;" }

    Ptx fn arrive(barrier: u32) { "mbarrier.arrive.shared::cta.b64 _, [$barrier];" }

    Ptx fn arrive_expecting(barrier: u32, bytes: u32) {
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;"
    }

    /// Holds the barrier open until this thread's `cp.async` copies have landed.
    Ptx fn hold_for_copies(barrier: u32) { "cp.async.mbarrier.arrive.shared::cta.b64 [$barrier];" }

    Ptx fn wait(barrier: u32, parity: u32) {
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity; @!done bra AGAIN; }"
    }

    /// A thread must outlive its `cp.async` copies.
    pub Ptx fn finish_copies() { "cp.async.wait_all;" }

    /// Lets the tensor cores read what threads, rather than TMA, wrote.
    pub Ptx fn fence_copies() { "fence.proxy.async.shared::cta;" }

    pub Ptx fn prefetch_map(map: u64) { "prefetch.tensormap [$map];" }

    Ptx fn copy_box(to: u32, map: u64, column: u32, slot: u32, head: u32, page: u32, barrier: u32, read_once: u32) {
        "{ .reg .pred once; .reg .b64 first, normal, policy; setp.ne.u32 once, $read_once, 0; \
         createpolicy.fractional.L2::evict_first.b64 first; createpolicy.fractional.L2::evict_normal.b64 normal; \
         selp.b64 policy, first, normal, once; \
         cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint \
         [$to], [$map, {$column, $slot, $head, $page}], [$barrier], policy; }"
    }
}

/// Tiles are numbered by `step`, which both sides count from the start of the kernel.
#[derive(CubeType)]
pub struct Ring {
    base: u32,
    #[cube(comptime)]
    barriers: u32,
    #[cube(comptime)]
    pub stages: Stages,
}

#[cube]
impl Ring {
    /// The rings of the queries, keys and values. Values that are in the keys share their ring.
    pub fn all(smem: &Smem, #[comptime] block: Block) -> (Ring, Ring, Ring) {
        let base = shared_address(smem, 0u32);
        let keys = block.scratch + 2 * block.tiles.query_stages;
        let values = keys + 2 * block.has_values() as u32 * block.tiles.stages;
        (
            Ring { base, barriers: block.scratch, stages: block.queries },
            Ring { base, barriers: keys, stages: block.keys },
            Ring { base, barriers: values, stages: block.values },
        )
    }

    /// For one thread, before any other use. `readers` threads release each stage; one lane of a warp arrives.
    pub fn init(&self, #[comptime] readers: u32) {
        #[unroll]
        for stage in 0..comptime![self.stages.count] {
            init(self.filled(stage), WARPGROUP / 32);
            init(self.drained(stage), readers / 32);
            if comptime![self.stages.ty.expands_late()] {
                init(self.expanded(stage), WARPGROUP);
            }
        }
    }

    fn filled(&self, step: u32) -> u32 {
        self.base + (step % comptime![self.stages.count] * 2 + comptime![self.barriers]) * 16
    }

    fn drained(&self, step: u32) -> u32 {
        self.filled(step) + 8
    }

    fn expanded(&self, step: u32) -> u32 {
        self.filled(step) + 16
    }

    fn lap(&self, step: u32) -> u32 {
        step / comptime![self.stages.count] % 2
    }

    /// Producers: waits until the stage of `step` is free, and gives it.
    pub fn reserve(&self, step: u32) -> Tile {
        wait(self.drained(step), self.lap(step) ^ 1);
        self.tile(step)
    }

    /// Producers: makes the hand-over of a stage wait for the copies that this thread has started.
    pub fn include_copies(&self, step: u32) {
        hold_for_copies(self.filled(step));
    }

    /// Producers: hands over a stage that they filled thread by thread.
    pub fn publish(&self, step: u32) {
        self.include_copies(step);
        sync_warp();
        if UNIT_POS_X % 32 == 0 {
            arrive(self.filled(step));
        }
    }

    /// Producers: fills the `parts` of a reserved stage with TMA, from the maps of (the keys, the second cache). This
    /// thread copies its `own` (first row, box along it), if there is such a box; whatever lies outside the tensor arrives
    /// as zeros. What is `read_once` leaves the L2 cache first.
    pub fn fill(
        &self,
        step: u32,
        parts: &Sequence<Tile>,
        maps: (u64, u64),
        own: (u32, u32),
        place: (u32, u32, u32),
        read_once: u32,
    ) {
        let mut panels = 0u32;
        #[unroll]
        for n in 0..parts.len() {
            let part = parts.index(n);
            panels += comptime![boxes(part.ty)];
        }
        // Whatever a lane has said of its item must come before the arrival.
        sync_warp();
        if UNIT_POS_X % 32 == 0 {
            arrive_expecting(
                self.filled(step),
                panels * comptime![self.stages.ty.panel_size() * 16 / (WARPGROUP / 32)],
            );
        }
        let (page, slot, head) = place;
        let mut nth = own.1;
        #[unroll]
        for n in 0..parts.len() {
            let part = parts.index(n);
            let ty = comptime![part.ty];
            if nth < comptime![boxes(ty)] {
                let to = self.base + (part.start + nth * ty.ahead(ty.piece_chunks(), 0) + own.0 * 8) * 16;
                let map = if ty.operand == Operand::Keys { maps.0 } else { maps.1 };
                copy_box(to, map, nth * PANEL_COLUMNS, slot, head, page, self.filled(step), read_once);
            }
            nth -= comptime![boxes(ty)];
        }
    }

    /// Expanders: waits until the pieces of `step` have landed, and gives their stage.
    pub fn acquire_pieces(&self, step: u32) -> Tile {
        wait(self.filled(step), self.lap(step));
        self.tile(step)
    }

    /// Expanders: hands a stage on. Every lane arrives, or racecheck sees no order between its writes and the next copies.
    pub fn publish_expanded(&self, step: u32) {
        fence_copies();
        arrive(self.expanded(step));
    }

    /// Consumers: waits until the stage of `step` is ready.
    pub fn acquire(&self, step: u32) {
        wait(
            if comptime![self.stages.ty.expands_late()] { self.expanded(step) } else { self.filled(step) },
            self.lap(step),
        );
    }

    pub fn tile(&self, step: u32) -> Tile {
        Tile::staged(step, comptime![self.stages])
    }

    /// Consumers: gives the stage of `step` back.
    pub fn release(&self, step: u32) {
        if UNIT_POS_X % 32 == 0 {
            arrive(self.drained(step));
        }
    }
}

/// The barriers round the place where one consumer warpgroup leaves its probabilities for another.
#[derive(CubeType)]
pub struct Relay {
    sent: u32,
    received: u32,
}

#[cube]
impl Relay {
    pub fn new(smem: &Smem, #[comptime] block: Block) -> Relay {
        let sent = shared_address(smem, comptime![block.scratch + barrier_chunks(block.tiles) - 1]);
        Relay { sent, received: sent + 8 }
    }

    pub fn init(&self) {
        init(self.sent, WARPGROUP);
        init(self.received, WARPGROUP);
    }

    pub fn begin_sending(&self, step: u32) {
        wait(self.received, (step + 1) % 2);
    }

    pub fn end_sending(&self) {
        arrive(self.sent);
    }

    pub fn begin_receiving(&self, step: u32) {
        wait(self.sent, step % 2);
    }

    pub fn end_receiving(&self) {
        arrive(self.received);
    }
}
