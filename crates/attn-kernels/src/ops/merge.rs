//! Merges results that separate calls gave, eight columns to a thread.

use super::flat::flat_thread;
use crate::abi::declare::{Words, buffers, scalars};
use crate::abi::{Chunk, Strides, number::element};
use crate::algorithm::{Blend, Stats, eight_words, is_infinite, store_eight};
use crate::chip::Arch;
use attn_spec::{DType, MAX_MERGED};
use cubecl::prelude::*;

/// The compile-time parameters of a merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MergeBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// The type of each part.
    pub parts: [Option<DType>; MAX_MERGED],
    /// The type of the output.
    pub out_type: DType,
    /// Whether the log-sum-exp is written.
    pub lse: bool,
}

buffers! {
    /// The buffers of one result. A merge takes those of its output, then of each part.
    pub struct PartialBuffers for PartialSlices {
        out: Chunk,
        /// The bits of the log-sum-exp.
        lse: u32,
    }
}

scalars! {
    /// The strides of one result. They follow [`MergeScalars`], in the order of the buffers.
    pub struct PartialScalars {
        /// In eights of elements.
        out: Strides,
        /// In elements.
        lse: Strides,
    }
}

scalars! {
    /// The shape of a merge.
    pub struct MergeScalars {
        requests: u32,
        /// Tokens a request.
        len: u32,
        heads: u32,
        /// Eights of elements in a value.
        eights: u32,
        /// The factor that takes the caller's log-sum-exp to base 2.
        log2_per_lse: f32,
        lse_per_log2: f32,
    }
}

#[derive(CubeType)]
pub struct Partial {
    slices: PartialSlices,
    strides: PartialScalars,
    #[cube(comptime)]
    dtype: DType,
}

impl Partial {
    pub fn declare(builder: &mut KernelBuilder, dtype: DType) -> PartialExpand {
        PartialExpand {
            slices: PartialSlices::declare(builder),
            strides: PartialScalars::declare(builder),
            dtype,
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
    let (row, eight) = (flat_thread() / scalars.eights, (flat_thread() % scalars.eights) as usize);
    let (head, token) = (row % scalars.heads, row / scalars.heads % scalars.len);
    let request = row / scalars.heads / scalars.len;
    if request >= scalars.requests {
        terminate!();
    }

    let mut blend = Blend::new(bp.arch);
    #[unroll]
    for index in 0..parts.len() {
        let part = parts.index(index);
        let (dtype, per_word) = comptime![(part.dtype, 4 / part.dtype.bytes())];
        let lse = f32::reinterpret(part.slices.lse[part.strides.lse.offset(request, token, head)]);
        // Other libraries mark an empty part with plus infinity.
        let is_empty = is_infinite(lse);
        let first = (part.strides.out.offset(request, token, head) + eight) * (2 / per_word);
        let mut values = Array::<f32>::new(8usize);
        #[unroll]
        for i in 0..8usize {
            let word = part.slices.out[first + i / per_word / 4].extract(i / per_word % 4);
            values[i] = select(is_empty, 0.0f32, element(word, (i % per_word) as u32, dtype));
        }
        blend.add(&Stats::of(lse, !is_empty), scalars.log2_per_lse, &values, 0usize);
    }

    let words = eight_words(&blend.means, 0usize, 0usize, bp.out_type, bp.arch);
    store_eight(&mut result.slices.out, result.strides.out.offset(request, token, head) + eight, &words);
    if bp.lse {
        if eight == 0 {
            result.slices.lse[result.strides.lse.offset(request, token, head)] =
                blend.stats.get(0usize).lse(scalars.lse_per_log2, 1.0f32, bp.arch);
        }
    }
}
