//! How much work a batch is, in key tiles: as floats, because they can pass 2^32.

use super::lengths::Tokens;
use super::reduce::{Reduce, over_block};
use super::request::Request;
use crate::abi::{PLAN_THREADS, PlanScalars, PlanSlices};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Work {
    /// If each unit were as long as its request's longest.
    pub all: f32,
    /// The time of all units' tiles; and that which memory takes for those that stream.
    pub time: f32,
    pub streaming: f32,
    pub longest: f32,
    /// Whether the offsets of any request's tokens fall.
    pub fall: bool,
}

#[cube]
impl Work {
    pub fn new(slices: &PlanSlices, scalars: &PlanScalars) -> Work {
        let mut all = 0.0f32;
        let mut time = 0.0f32;
        let mut streaming = 0.0f32;
        let mut longest = 1.0f32;
        for index in range_stepped(UNIT_POS_X, scalars.batch.requests, PLAN_THREADS) {
            let request = Request::read(index, false, slices, scalars);
            let (units, tiles) = (request.units(scalars) as f32, request.longest(scalars) as f32);
            let mean = 0.5 * (tiles + request.shortest(scalars) as f32);
            all += units * tiles;
            time += units * mean;
            streaming += select(request.streams(scalars), units * mean * scalars.costs.streamed_tile, 0.0f32);
            longest = longest.max(tiles);
        }
        Work {
            all: over_block(all, Reduce::Sum).max(1.0),
            time: over_block(time, Reduce::Sum),
            streaming: over_block(streaming, Reduce::Sum),
            longest: over_block(longest, Reduce::Max),
            fall: offsets_fall(slices, scalars),
        }
    }
}

/// Whether the offsets of any request's tokens fall, for all threads together.
#[cube]
pub fn offsets_fall(slices: &PlanSlices, scalars: &PlanScalars) -> bool {
    let mut fall = false;
    if scalars.batch.ragged != 0 {
        for index in range_stepped(UNIT_POS_X, scalars.batch.requests, PLAN_THREADS) {
            fall |= Tokens::read(index, &slices.batch, &scalars.batch).fall;
        }
        fall = over_block(select(fall, 1.0f32, 0.0f32), Reduce::Max) > 0.0;
    }
    fall
}
