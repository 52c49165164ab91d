//! The kernels that give each thread one piece of their output.

use crate::abi::FLAT_THREADS;
use cubecl::prelude::*;

/// This block's number. The grid's second axis continues its first.
#[cube]
pub fn flat_block() -> u32 {
    CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X
}

/// This thread's.
#[cube]
pub fn flat_thread() -> u32 {
    flat_block() * FLAT_THREADS + UNIT_POS_X
}
