//! The one argument list of the attention kernel.

use crate::blueprint::{Blueprint, Scoring, Side};
use crate::cache::PieceWords;
use crate::schedule::Window;
use crate::signature::{Chunk, Strides, Words, buffers, reborrow, scalars};
use crate::view::View;
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

// The words in a piece of a query.
define_size!(pub QueryWords);

buffers! {
    /// The buffers of the attention kernel. Those that a blueprint does not use are never touched.
    pub struct AttendBuffers for AttendSlices {
        /// Queries.
        q: Vector<u32, QueryWords>,
        /// The queries' last elements.
        q_rope: Vector<u32, QueryWords>,
        /// Keys.
        k: Vector<u32, PieceWords>,
        /// Values.
        v: Vector<u32, PieceWords>,
        /// The keys again, for NVFP4's scales.
        k_words: u32,
        /// Page ids.
        table: u32,
        /// The plan's items.
        items: Chunk,
        /// Written: the output.
        out: Chunk,
        /// Written: the bits of the log-sum-exp.
        lse: u32,
        /// Scratch: each split's output, in f32.
        partial_out: Chunk,
        /// Scratch: each split's peak and total.
        partial_mass: Vector<f32, Const<2>>,
        /// Scratch: each block's state between segments.
        carry: Chunk,
        /// The plan's counters, which are zero before and after the kernel.
        counters: Atomic<u32>,
        /// The status words.
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of the attention kernel.
    pub struct AttendScalars {
        /// In pieces.
        q: Strides,
        /// In pieces.
        q_rope: Strides,
        /// In pieces.
        k: Strides,
        /// In pieces.
        v: Strides,
        /// In eights of elements.
        out: Strides,
        /// In elements.
        lse: Strides,
        /// The tokens of each request if queries are uniform, otherwise 0.
        uniform_len: u32,
        /// Pages in the cache.
        pages: u32,
        /// The items that the workspace holds.
        item_capacity: u32,
        /// The keys that a query sees by its place.
        window: Window,
        /// Under a tree mask, those that it sees by its position.
        tree_window: Window,
        /// The factor that makes a product a score.
        scale: f32,
        /// The same, times `log2(e)`.
        base_2_scale: f32,
        /// The soft cap.
        cap: f32,
        /// Its reciprocal.
        per_cap: f32,
        /// The factor that takes a natural logarithm to the caller's base.
        lse_per_nat: f32,
        /// The factor on the output.
        v_scale: f32,
        /// 1 if a mask or bias is empty, so that any request with keys outgrows it.
        covers_nothing: u32,
    }
}

#[derive(CubeType)]
pub struct Args {
    /// The addresses of the tensor maps, if the blueprint has bulk copies.
    pub k_map: u64,
    pub v_map: u64,
    pub slices: AttendSlices,
    pub scalars: AttendScalars,
    sides: Sequence<View>,
    pub extras: Sequence<View>,
}

reborrow!(ArgsExpand);

impl Args {
    pub fn declare(builder: &mut KernelBuilder, bp: Blueprint) -> ArgsExpand {
        builder.scope.register_size::<QueryWords>(bp.queries().stored.piece_bytes() / 4);
        builder.scope.register_size::<PieceWords>(bp.cache.piece_bytes() / 4);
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
            sides: View::declare(builder, bp.sides.into_iter().flatten()),
            extras: View::declare(builder, bp.extras.into_iter().flatten()),
        }
    }
}

#[cube]
impl Args {
    /// A side that the blueprint has.
    pub fn side(&self, #[comptime] side: Side, #[comptime] bp: Blueprint) -> &View {
        self.sides.index(bp.view_of(side))
    }

    /// The positive factor that takes scores to base 2.
    pub fn to_base_2(&self, #[comptime] bp: Blueprint) -> f32 {
        if bp.scoring == Scoring::Raw {
            self.scalars.base_2_scale
        } else {
            std::f32::consts::LOG2_E.runtime()
        }
    }

    /// `factor`, times a scale that is on the device if the blueprint has it.
    pub fn scaled(
        &self,
        factor: f32,
        kv_head: u32,
        #[comptime] side: Side,
        #[comptime] bp: Blueprint,
    ) -> f32 {
        if bp.has(side) { factor * self.side(side, bp).get(kv_head, 0u32, 0u32, 0u32) } else { factor }
    }
}
