//! The one argument list of the attention kernel.

use crate::blueprint::Blueprint;
use crate::schedule::{Item, Window};
use crate::signature::{Chunk, Words, buffers, reborrow, scalars};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

// The words that eight stored elements take.
define_size!(pub QueryWords);
define_size!(pub CacheWords);

buffers! {
    /// The buffers of the attention kernel. Those that a blueprint does not use are never touched.
    pub struct AttendBuffers for AttendSlices {
        /// Queries.
        q: Vector<u32, QueryWords>,
        /// Keys.
        k: Vector<u32, CacheWords>,
        /// Values.
        v: Vector<u32, CacheWords>,
        /// Page ids.
        table: u32,
        /// The boolean mask.
        mask: u32,
        /// The relative bias.
        bias: u32,
        /// The plan's items.
        items: Chunk,
        /// Written: the output.
        out: Chunk,
        /// Written: the log-sum-exp.
        lse: f32,
        /// Scratch: each split's output, in f32.
        partial_out: Chunk,
        /// Scratch: each split's log-sum-exp, in base 2.
        partial_lse: f32,
        /// The plan's counters, which are zero before and after the kernel.
        counters: Atomic<u32>,
        /// The status word.
        status: Atomic<u32>,
    }
}

scalars! {
    /// The strides of a tensor's leading axes, in steps of its last.
    pub struct Strides {
        /// Between requests, or pages.
        outer: u32,
        /// Between tokens.
        token: u32,
        /// Between heads.
        head: u32,
    }
}

scalars! {
    /// The scalars of the attention kernel.
    pub struct AttendScalars {
        /// In eights of elements.
        q: Strides,
        /// In eights of elements.
        k: Strides,
        /// In eights of elements.
        v: Strides,
        /// In eights of elements.
        out: Strides,
        /// In elements.
        lse: Strides,
        /// In elements.
        bias: Strides,
        /// In bytes.
        mask: Strides,
        /// Bytes from one key of the mask to the next.
        mask_key_stride: u32,
        /// The queries that the mask covers.
        mask_queries: u32,
        /// The keys that the mask covers.
        mask_keys: u32,
        /// The distances that the bias covers.
        bias_extent: u32,
        /// Pages in the cache.
        pages: u32,
        /// The items that the workspace holds.
        item_capacity: u32,
        /// What a position sees.
        window: Window,
        /// The scale, in the unit of the scores that [`Scoring`](crate::Scoring) gives.
        scores_per_product: f32,
        /// The reciprocal of that unit.
        scores_per_one: f32,
        /// The unit of the scores, times `log2(e)`.
        log2_per_score: f32,
        /// The factor that takes a base-2 log-sum-exp to the caller's base.
        lse_per_log2: f32,
        /// The factor on the output.
        v_scale: f32,
    }
}

#[derive(CubeType)]
pub struct Args {
    /// The addresses of the tensor maps, if the blueprint has bulk copies.
    pub k_map: u64,
    pub v_map: u64,
    pub slices: AttendSlices,
    pub scalars: AttendScalars,
}

reborrow!(ArgsExpand);

impl Args {
    pub fn declare(builder: &mut KernelBuilder, bp: Blueprint) -> ArgsExpand {
        builder.scope.register_size::<QueryWords>(2 * bp.query_type.bytes());
        builder.scope.register_size::<CacheWords>(2 * bp.cache_type.bytes());
        let mut map = || match bp.bulk_keys {
            Some(_) => {
                let map = TensorMap::<u16, Tiled>::expand(&(), builder);
                tensor_map_address::expand::<u16, Tiled>(&builder.scope, &map)
            }
            None => 0.into(),
        };
        let (k_map, v_map) = (map(), map());
        ArgsExpand {
            k_map,
            v_map,
            slices: AttendSlices::declare(builder),
            scalars: AttendScalars::declare(builder),
        }
    }
}

#[cube]
impl Strides {
    pub(crate) fn offset(&self, outer: u32, token: u32, head: u32) -> usize {
        outer as usize * self.outer as usize
            + token as usize * self.token as usize
            + head as usize * self.head as usize
    }

    /// The offset of one of an item's rows in a tensor that is laid out like the queries.
    pub(crate) fn row(&self, item: &Item, row: u32, #[comptime] group: u32) -> usize {
        let (query, head) = item.query_and_head(row, group);
        self.offset(item.request, item.first_token + query, head)
    }
}
