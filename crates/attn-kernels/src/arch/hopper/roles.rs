//! The warpgroups' roles: their registers, and the named barriers at which they meet.

use crate::arch::native::native;
use crate::arch::nvidia::uniform;
use crate::blueprint::Blueprint;
use cubecl::prelude::*;

pub const WARPGROUP: u32 = 128;

// Named barriers. CubeCL's `sync_cube` is number 0.
const PRODUCERS: u32 = 1;
const WORKERS: u32 = 2;
const FIRST_TURN: u32 = 3;

/// Warpgroups come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Consumer,
    Expander,
    Producer,
}

/// The registers of a thread, where an even share of the 65536 is too few for consumers.
fn register_share(role: Role, bp: Blueprint) -> Option<u32> {
    let scores = bp.fragment().registers(bp.tiles.keys);
    let operands =
        bp.fragment().registers(bp.warp_columns()) + scores + usize::from(bp.tiles.overlapped) * scores / 2;
    let shares = match (bp.workers() / WARPGROUP, bp.expanders()) {
        (1, 0) => return None,
        (1, 1) => [232, 136, 136],
        (1, _) => [224, 96, 96],
        (2, 1) => [200, 48, 64],
        // Only a producer that never gathers keys fits in 40.
        (2, _) if !bp.gathers() => [232, 0, 40],
        (2, _) => [224, 0, 56],
        _ if operands < 128 => [152, 0, 56],
        _ => [160, 0, 32],
    };
    Some(shares[role as usize])
}

native! {
    Ptx fn set_registers(; count: u32, grow: bool) {
        format!("setmaxnreg.{}.sync.aligned.u32 {count};", if grow { "inc" } else { "dec" })
    }

    Ptx fn sync(id: u32; threads: u32) { format!("bar.sync $id, {threads};") }

    Ptx fn arrive(id: u32; threads: u32) { format!("bar.arrive $id, {threads};") }
}

#[cube]
pub fn warpgroup_index() -> u32 {
    uniform(UNIT_POS_X / WARPGROUP)
}

#[cube]
pub fn assume_role(#[comptime] role: Role, #[comptime] bp: Blueprint) {
    if let Some(registers) = comptime![register_share(role, bp)] {
        set_registers(registers, role == Role::Consumer);
    }
}

#[cube]
pub fn sync_producers() {
    sync(PRODUCERS, WARPGROUP);
}

#[cube]
pub fn sync_workers(#[comptime] bp: Blueprint) {
    sync(WORKERS, bp.workers());
}

/// Gives the first warpgroup the first turn. Taking turns at the tensor cores makes one warpgroup's softmax
/// coincide with another's products.
#[cube]
pub fn start_turns(#[comptime] bp: Blueprint) {
    if warpgroup_index() == bp.workers() / WARPGROUP - 1 {
        pass_turn(bp);
    }
}

#[cube]
pub fn take_turn(#[comptime] bp: Blueprint) {
    if bp.workers() > WARPGROUP && !bp.shares_weights() {
        sync(warpgroup_index() + FIRST_TURN, 2 * WARPGROUP);
    }
}

#[cube]
pub fn pass_turn(#[comptime] bp: Blueprint) {
    if bp.workers() > WARPGROUP && !bp.shares_weights() {
        arrive((warpgroup_index() + 1) % (bp.workers() / WARPGROUP) + FIRST_TURN, 2 * WARPGROUP);
    }
}
