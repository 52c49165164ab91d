//! sm_90a: asynchronous products and copies, and the barriers between producer and consumer warpgroups.

mod launch;
mod ring;
mod roles;
mod wgmma;

pub use super::nvidia::{peek, prefetch, uniform};
pub use launch::{admit_next_kernel, await_previous_kernel, flush_writes};
pub use ring::{Relay, Ring, barrier_chunks, fence_copies, finish_copies, prefetch_map, publish_barriers};
pub use roles::{
    Role, WARPGROUP, assume_role, pass_turn, start_turns, sync_producers, sync_workers, take_turn,
    warpgroup_index,
};
pub use wgmma::{WARPGROUP_ROWS, await_products, pin_scores, scores, values};
