//! Copies whole pages, a piece to a thread.

use super::flat::flat_thread;
use crate::abi::declare::{buffers, scalars};
use crate::abi::{IndexList, Piece, Strides, report};
use attn_spec::Status;
use cubecl::prelude::*;

buffers! {
    /// The buffers of a page copy. `from` and `to` list pages.
    pub struct CopyBuffers for CopySlices {
        source: Piece,
        /// Written: the other, or the same.
        target: Piece,
        from: u32,
        to: u32,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of a page copy. A page is `tokens` x `heads` runs of `pieces`, which the strides count.
    pub struct CopyScalars {
        copies: u32,
        tokens: u32,
        heads: u32,
        pieces: u32,
        source: Strides,
        target: Strides,
        source_pages: u32,
        target_pages: u32,
        from: IndexList,
        to: IndexList,
    }
}

#[cube]
pub fn copy(slices: &mut CopySlices, scalars: &CopyScalars) {
    let (run, piece) = (flat_thread() / scalars.pieces, (flat_thread() % scalars.pieces) as usize);
    let (head, token) = (run % scalars.heads, run / scalars.heads % scalars.tokens);
    let copy = run / scalars.heads / scalars.tokens;
    if copy >= scalars.copies {
        terminate!();
    }
    let (from, to) = (scalars.from.entry(&slices.from, copy), scalars.to.entry(&slices.to, copy));
    if from < scalars.source_pages && to < scalars.target_pages {
        let stored = slices.source[scalars.source.offset(from, token, head) + piece];
        slices.target[scalars.target.offset(to, token, head) + piece] = stored;
    } else if !(scalars.from.is_negative(&slices.from, copy) || scalars.to.is_negative(&slices.to, copy)) {
        report(&slices.status, Status::BAD_PAGE);
    }
}
