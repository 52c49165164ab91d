//! Copies whole pages, a piece to a thread.

use super::PieceWords;
use crate::signature::{IndexList, Strides, buffers, flat_thread, report, scalars};
use attn_spec::Status;
use cubecl::prelude::*;

buffers! {
    /// The buffers of a page copy.
    pub struct CopyBuffers for CopySlices {
        /// The cache that is read.
        source: Vector<u32, PieceWords>,
        /// Written: the other, or the same.
        target: Vector<u32, PieceWords>,
        /// Pages of the source.
        from: u32,
        /// Pages of the target.
        to: u32,
        /// The status words.
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of a page copy. A page is `tokens` x `heads` runs of `pieces`.
    pub struct CopyScalars {
        /// Pages to copy.
        copies: u32,
        /// Runs along the token axis.
        tokens: u32,
        /// Runs along the head axis.
        heads: u32,
        /// Pieces in a run.
        pieces: u32,
        /// The strides of `source`, in pieces.
        source: Strides,
        /// The strides of `target`, in pieces.
        target: Strides,
        /// Pages in `source`.
        source_pages: u32,
        /// Pages in `target`.
        target_pages: u32,
        /// The layout of `from`.
        from: IndexList,
        /// The layout of `to`.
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
