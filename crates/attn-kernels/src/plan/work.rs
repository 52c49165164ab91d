//! How much work a batch is, in key tiles: as floats, because they can pass 2^32.

use super::request::{Request, Tokens};
use crate::abi::{PLAN_THREADS, PlanScalars, PlanSlices};
use cubecl::prelude::*;

/// A request is short if its row tiles are each less than this part of a block's share. Those can fill any gap.
const SHORT: f32 = 0.25;
/// The threads' sums are added up in so many groups of so many.
const GROUP: u32 = PLAN_THREADS.isqrt();

#[derive(CubeType)]
pub struct Work {
    pub all: f32,
    /// That of the requests that are not short.
    pub long: f32,
    /// Whether the offsets of any request's tokens fall.
    pub fall: bool,
}

#[cube]
impl Work {
    pub fn new(slices: &PlanSlices, scalars: &PlanScalars) -> Work {
        let mut own = 0.0f32;
        let mut longest = 0.0f32;
        let mut falls = false;
        for index in range_stepped(UNIT_POS_X, scalars.requests, PLAN_THREADS) {
            let request = Request::read(index, false, slices, scalars);
            falls |= Tokens::read(index, slices, scalars).fall;
            let tiles = request.longest(scalars) as f32;
            own += (request.row_tiles(scalars) * scalars.kv_heads) as f32 * tiles;
            longest = longest.max(tiles);
        }
        let all = total(own);
        // A thread's requests are short only if all are, which errs towards fewer splits.
        let is_long = longest >= SHORT * all / scalars.blocks as f32;
        let mut fall = false;
        if scalars.ragged != 0 {
            fall = total(select(falls, 2.0f32, 0.0f32)) > 1.0;
        }
        Work { all, long: total(select(is_long, own, 0.0f32)), fall }
    }
}

/// The sum over the block's threads, or at least 1.
#[cube]
fn total(own: f32) -> f32 {
    let mut sums = Shared::<[f32]>::new_aligned_slice((PLAN_THREADS + GROUP) as usize, 16usize);
    sums[UNIT_POS_X as usize] = own;
    sync_cube();
    if UNIT_POS_X < GROUP {
        let group = add_group(&sums, UNIT_POS_X * GROUP);
        sums[(PLAN_THREADS + UNIT_POS_X) as usize] = group;
    }
    sync_cube();
    add_group(&sums, PLAN_THREADS).max(1.0)
}

#[cube]
fn add_group(sums: &Shared<[f32]>, first: u32) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..GROUP {
        sum += sums[(first + i) as usize];
    }
    sum
}
