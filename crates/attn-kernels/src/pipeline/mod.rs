//! The two ways of keeping tiles flowing past the algorithm.

mod cooperative;
mod specialised;

use crate::arch::{self, tile::Smem};
use crate::attention::args::Args;
use crate::blueprint::Blueprint;
use crate::schedule::queue;
use cubecl::prelude::*;

/// The attention kernel: a persistent block that runs work items until none is left.
#[cube]
pub fn attend(args: &mut Args, #[comptime] bp: Blueprint) {
    arch::declare_attention(bp);
    let mut smem = Smem::new(bp);
    queue::post_first(args, &mut smem, bp);
    if bp.arch.producers() > 0 {
        specialised::run(args, &mut smem, bp);
    } else {
        cooperative::run(args, &mut smem, bp);
    }
}
