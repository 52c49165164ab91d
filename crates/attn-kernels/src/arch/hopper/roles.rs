//! The warpgroups' roles: their registers, and the named barriers at which they meet.

use crate::arch::native::native;
use crate::blueprint::Blueprint;
use cubecl::prelude::*;

pub const WARPGROUP: u32 = 128;

// Named barriers. CubeCL's `sync_cube` is number 0.
const PRODUCERS: u32 = 1;
const WORKERS: u32 = 2;
const FIRST_TURN: u32 = 3;

/// The registers of a (producer, consumer) thread, where an even share of the 65536 is too few for consumers.
fn register_shares(bp: Blueprint) -> Option<(u32, u32)> {
    match bp.workers() / WARPGROUP {
        1 => None,
        // Only a producer that never gathers keys fits in 40.
        2 if !bp.gathers() => Some((40, 232)),
        2 => Some((56, 224)),
        _ => Some((32, 160)),
    }
}

native! {
    Ptx fn set_registers(; count: u32, grow: bool) {
        format!("setmaxnreg.{}.sync.aligned.u32 {count};", if grow { "inc" } else { "dec" })
    }

    Ptx fn sync(id: u32; threads: u32) { format!("bar.sync $id, {threads};") }

    Ptx fn arrive(id: u32; threads: u32) { format!("bar.arrive $id, {threads};") }

    Ptx fn fence_device() { "fence.acq_rel.gpu;" }

    /// Tells the compiler that all lanes have the same `x`, so that it can live in a uniform register.
    pub PurePtx fn uniform(x: u32) -> u32 { "shfl.sync.idx.b32 $out, $x, 0, 31, -1;" }
}

#[cube]
pub fn become_producer(#[comptime] bp: Blueprint) {
    if let Some((registers, _)) = comptime![register_shares(bp)] {
        set_registers(registers, false);
    }
}

#[cube]
pub fn become_consumer(#[comptime] bp: Blueprint) {
    if let Some((_, registers)) = comptime![register_shares(bp)] {
        set_registers(registers, true);
    }
}

#[cube]
pub fn sync_producers() {
    sync(PRODUCERS, WARPGROUP);
}

#[cube]
pub fn sync_workers(#[comptime] bp: Blueprint) {
    fence_device();
    sync(WORKERS, bp.workers());
}

/// Gives the first warpgroup the first turn. Taking turns at the tensor cores makes one warpgroup's softmax
/// coincide with another's products.
#[cube]
pub fn start_turns(#[comptime] bp: Blueprint) {
    if UNIT_POS_X >= bp.workers() - WARPGROUP {
        pass_turn(bp);
    }
}

#[cube]
pub fn take_turn(#[comptime] bp: Blueprint) {
    if comptime![bp.workers() > WARPGROUP && !crate::x(4)] {
        sync(uniform(UNIT_POS_X / WARPGROUP) + FIRST_TURN, 2 * WARPGROUP);
    }
}

#[cube]
pub fn pass_turn(#[comptime] bp: Blueprint) {
    if comptime![bp.workers() > WARPGROUP && !crate::x(4)] {
        arrive(
            (uniform(UNIT_POS_X / WARPGROUP) + 1) % (bp.workers() / WARPGROUP) + FIRST_TURN,
            2 * WARPGROUP,
        );
    }
}
