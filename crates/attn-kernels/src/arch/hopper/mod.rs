//! sm_90a: asynchronous products and copies, and the barriers between producer and consumer warpgroups.

mod ring;
mod roles;
mod wgmma;

pub use ring::{Ring, barrier_chunks, fence_copies, finish_copies, publish_barriers};
pub use roles::{
    WARPGROUP, become_consumer, become_producer, pass_turn, start_turns, sync_producers, sync_workers,
    take_turn, uniform,
};
pub use wgmma::{await_products, pin_scores, scores, values};
