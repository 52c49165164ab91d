//! V for chips on which no read transposes it. A lane reads the same few neighbouring columns of several keys, and transposes
//! them in its registers. Each of those columns goes into a product of its own, whose results the epilogue interleaves.

use crate::abi::Chunk;
use crate::chip::native::native;
use crate::layout::{Fragment, Warps};
use cubecl::prelude::*;

native! {
    pub Cpp fn read_words(to: &mut Array<u32>, chunks: &Shared<[Chunk]>, chunk: usize, word: u32; at: u32, count: u32) {
        format!(
            "{{ typedef unsigned words __attribute__((ext_vector_type({count}))); \
             words x = *(const words*)((const unsigned*)&(*$chunks)[$chunk] + $word); __builtin_memcpy(&$to[{at}], &x, sizeof x); }}"
        )
    }
}

/// The columns that a lane reads together in a `group` of four blocks. The last group may have only two.
pub fn width(warps: Warps, group: u32) -> u32 {
    (warps.columns / warps.rows - 4 * group).min(4)
}

pub fn acc_order(warps: Warps, n: usize) -> usize {
    let registers = (warps.rows * warps.rows / warps.fragment.lanes) as usize;
    let (group, n) = (n / (4 * registers), n % (4 * registers));
    let width = width(warps, group as u32) as usize;
    (4 * group + n % width) * registers + n / width
}

/// The first of a group's columns that a lane reads. They are a row of each product, so they must be those of the `partner` and
/// the `register` that get that row.
#[cube]
pub fn first_column(
    partner: u32,
    register: u32,
    #[comptime] width: u32,
    #[comptime] fragment: Fragment,
) -> u32 {
    let (n, run) = (register * width, fragment.run as u32);
    (n / run * fragment.partners + partner) * run + n % run
}
