//! How much work a batch is, in key tiles: as floats, because they can pass 2^32.

use super::reduce::{Reduce, over_block};
use super::request::{Request, Tokens};
use crate::abi::{PLAN_THREADS, PlanScalars, PlanSlices};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Work {
    /// If each unit were as long as its request's longest.
    pub all: f32,
    /// The time of all units as they are, unsplit.
    pub time: f32,
    pub longest: f32,
    /// Whether the offsets of any request's tokens fall.
    pub fall: bool,
}

#[cube]
impl Work {
    pub fn new(slices: &PlanSlices, scalars: &PlanScalars) -> Work {
        let mut all = 0.0f32;
        let mut time = 0.0f32;
        let mut longest = 1.0f32;
        let mut falls = false;
        for index in range_stepped(UNIT_POS_X, scalars.requests, PLAN_THREADS) {
            let request = Request::read(index, false, slices, scalars);
            falls |= Tokens::read(index, slices, scalars).fall;
            let (units, tiles) = (request.units(scalars) as f32, request.longest(scalars) as f32);
            let tile_time = select(request.streams(scalars), scalars.costs.streamed_tile, 1.0f32);
            all += units * tiles;
            time +=
                units * (0.5 * (tiles + request.shortest(scalars) as f32) * tile_time + scalars.costs.item);
            longest = longest.max(tiles);
        }
        let mut fall = false;
        if scalars.ragged != 0 {
            fall = over_block(select(falls, 1.0f32, 0.0f32), Reduce::Max) > 0.0;
        }
        Work {
            all: over_block(all, Reduce::Sum).max(1.0),
            time: over_block(time, Reduce::Sum),
            longest: over_block(longest, Reduce::Max),
            fall,
        }
    }
}
