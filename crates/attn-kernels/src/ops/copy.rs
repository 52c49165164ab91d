//! Copies whole pages, a piece to a thread.

use super::flat::flat_thread;
use crate::abi::declare::{buffers, scalars};
use crate::abi::{IndexList, Rows, RowsType, report};
use crate::chip::Arch;
use crate::kv::store;
use attn_spec::Status;
use cubecl::prelude::*;

/// The compile-time parameters of a page copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CopyBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The source and the target, which follow the other arguments.
    pub rows: [RowsType; 2],
    /// The elements that a thread moves.
    pub piece: u32,
}

buffers! {
    /// The buffers of a page copy. `from` and `to` list pages.
    pub struct CopyBuffers for CopySlices {
        from: u32,
        to: u32,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of a page copy. A page is `tokens` x `heads` rows of `size` elements, in so many `pieces`.
    pub struct CopyScalars {
        copies: u32,
        tokens: u32,
        heads: u32,
        pieces: u32,
        size: u32,
        source_pages: u32,
        target_pages: u32,
        from: IndexList,
        to: IndexList,
    }
}

#[cube]
pub fn copy(
    source: &Rows,
    target: &mut Rows,
    slices: &CopySlices,
    scalars: &CopyScalars,
    #[comptime] bp: CopyBlueprint,
) {
    let (run, column) = (flat_thread() / scalars.pieces, flat_thread() % scalars.pieces * bp.piece);
    let (head, token) = (run % scalars.heads, run / scalars.heads % scalars.tokens);
    let copy = run / scalars.heads / scalars.tokens;
    if copy >= scalars.copies {
        terminate!();
    }
    let (from, to) = (scalars.from.entry(&slices.from, copy), scalars.to.entry(&slices.to, copy));
    if from < scalars.source_pages && to < scalars.target_pages {
        let words = source.read(source.start(from, token, head), column, scalars.size, bp.piece as usize);
        let start = target.start(to, token, head);
        store(target, &words, start, (column, scalars.size), bp.piece as usize, bp.arch);
    } else if !(scalars.from.is_negative(&slices.from, copy) || scalars.to.is_negative(&slices.to, copy)) {
        report(&slices.status, Status::BAD_PAGE);
    }
}
