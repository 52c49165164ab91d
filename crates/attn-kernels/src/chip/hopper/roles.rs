//! The warpgroups' roles: their registers, and the named barriers at which they meet.

use super::tiles::register_shares;
use crate::chip::{block::Block, native::native, nvidia::uniform};
use cubecl::prelude::*;

pub const WARPGROUP: u32 = 128;

// Named barriers. CubeCL's `sync_cube` is number 0.
const PRODUCERS: u32 = 1;
const CONSUMERS: u32 = 2;
const FIRST_TURN: u32 = 3;

/// Warpgroups come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Consumer,
    Expander,
    Producer,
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
pub fn assume_role(#[comptime] role: Role, #[comptime] block: Block) {
    if let Some(shares) = comptime![register_shares(block)] {
        set_registers(comptime![shares[role as usize]], role == Role::Consumer);
    }
}

#[cube]
pub fn sync_producers() {
    sync(PRODUCERS, WARPGROUP);
}

#[cube]
pub fn sync_consumers(#[comptime] block: Block) {
    sync(CONSUMERS, block.workers());
}

/// Gives the first warpgroup the first turn. Taking turns at the tensor cores makes one warpgroup's softmax
/// coincide with another's products.
#[cube]
pub fn start_turns(#[comptime] block: Block) {
    if warpgroup_index() == block.workers() / WARPGROUP - 1 {
        pass_turn(block);
    }
}

#[cube]
pub fn take_turn(#[comptime] block: Block) {
    if block.workers() > WARPGROUP && !block.shares_probs {
        sync(warpgroup_index() + FIRST_TURN, 2 * WARPGROUP);
    }
}

#[cube]
pub fn pass_turn(#[comptime] block: Block) {
    if block.workers() > WARPGROUP && !block.shares_probs {
        arrive((warpgroup_index() + 1) % (block.workers() / WARPGROUP) + FIRST_TURN, 2 * WARPGROUP);
    }
}
