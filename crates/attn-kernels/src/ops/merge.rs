//! Merges results that separate calls gave, eight columns to a thread.

use super::flat::flat_thread;
use crate::abi::declare::{Builder, Words, scalars, slice};
use crate::abi::{Rows, RowsType, Strides, number::element_of};
use crate::algorithm::{Blend, Stats, eight_words, is_infinite};
use crate::chip::Arch;
use crate::kv::store;
use attn_spec::MAX_MERGED;
use cubecl::prelude::*;

/// The compile-time parameters of a merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MergeBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The type of each part.
    pub parts: [Option<RowsType>; MAX_MERGED],
    /// The type of the output.
    pub out: RowsType,
    /// Whether the log-sum-exp is written.
    pub lse: bool,
}

scalars! {
    /// The shape of a merge.
    pub struct MergeScalars {
        requests: u32,
        /// Tokens a request.
        len: u32,
        heads: u32,
        /// The elements in a value, and their eights.
size: u32,
eights: u32,
        /// The factor that takes the caller's log-sum-exp to base 2.
        log2_per_lse: f32,
        lse_per_log2: f32,
    }
}

/// One result. A merge takes its output, then each part. Each has its values, and then its log-sum-exp.
#[derive(CubeType)]
pub struct Partial {
    out: Rows,
    /// The bits of the log-sum-exp.
    lse: Box<[u32]>,
    lse_strides: Strides,
}

impl Partial {
    pub fn declare(builder: &mut Builder, ty: RowsType) -> PartialExpand {
        PartialExpand {
            out: Rows::declare(builder, ty),
            lse: slice::<u32>(builder),
            lse_strides: Strides::declare(builder),
        }
    }
}

#[cube]
pub fn merge(
    result: &mut Partial,
    parts: &Sequence<Partial>,
    scalars: &MergeScalars,
    #[comptime] bp: MergeBlueprint,
) {
    let (row, column) = (flat_thread() / scalars.eights, flat_thread() % scalars.eights * 8);
    let (head, token) = (row % scalars.heads, row / scalars.heads % scalars.len);
    let request = row / scalars.heads / scalars.len;
    if request >= scalars.requests {
        terminate!();
    }

    let mut blend = Blend::new(bp.arch);
    #[unroll]
    for index in 0..parts.len() {
        let part = parts.index(index);
        let lse = f32::reinterpret(part.lse[part.lse_strides.offset(request, token, head)]);
        // Other libraries mark an empty part with plus infinity.
        let is_empty = is_infinite(lse);
        let words = part.out.read(part.out.start(request, token, head), column, scalars.size, 8usize);
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for i in 0..8usize {
            values[i] = select(is_empty, 0.0f32, element_of(&words, i, part.out.ty.dtype));
        }
        blend.add(&Stats::of(lse, !is_empty), scalars.log2_per_lse, &values, 0usize);
    }

    let words = eight_words(&blend.means, 0usize, 0usize, bp.out.dtype, bp.arch);
    let start = result.out.start(request, token, head);
    store(&mut result.out, &words, start, (column, scalars.size), 8usize, bp.arch);
    if bp.lse {
        if column == 0 {
            result.lse[result.lse_strides.offset(request, token, head)] =
                blend.stats.get(0usize).lse(scalars.lse_per_log2, 1.0f32, bp.arch);
        }
    }
}
