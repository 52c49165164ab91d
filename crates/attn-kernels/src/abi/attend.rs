//! The one argument list of the attention kernel.

use super::coverage::CoverageLayout;
use super::declare::{Builder, Words, buffers, reborrow, rest, scalars, sequence};
use super::format::Format;
use super::index::Strides;
use super::item::Item;
use super::problem::{Aux, Problem, Scoring};
use super::rows::Rows;
use super::vector::{Chunk, Piece, PieceWords, QueryWords, SecondWords, Two};
use super::view::View;
use super::window::{Window, horizon};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::tensor_map_address;

/// The threads in a block of each kernel but those that plan and attend.
pub const FLAT_THREADS: u32 = 256;
/// The partial results of which a thread that merges has eight columns in flight together.
pub const MERGE_BATCH: u32 = 8;

buffers! {
    /// The buffers of the attention kernel, which its output follows. Those that a problem does not use are never touched.
    pub struct AttendBuffers for AttendSlices {
        q: Vector<u32, QueryWords>,
        /// The queries' last elements.
        q_rope: Vector<u32, QueryWords>,
        k: Piece,
        /// The values, or the RoPE keys.
        second: Vector<u32, SecondWords>,
        /// The keys again, for scales that lie among them.
        k_words: u32,
        /// Page ids.
        table: u32,
        items: Chunk,
        /// Written: the bits of the log-sum-exp.
        lse: u32,
        /// Scratch: each split's output.
        partial_out: Two,
        /// Scratch: each split's maximum and sum.
        partial_stats: Two,
        /// Scratch: each block's state between segments, and then what a survey found.
        carry: Chunk,
        /// The plan's counters, which are zero before and after the kernel.
        counters: Atomic<u32>,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The scalars of the attention kernel. The strides of inputs count pieces.
    pub struct AttendScalars {
        q: Strides,
        q_rope: Strides,
        k: Strides,
        second: Strides,
        /// In a loose problem, the elements that each of those four bindings has before its tensor.
        first_q: u32,
        first_q_rope: u32,
        first_k: u32,
        first_second: u32,
        /// In elements.
        lse: Strides,
        /// The tokens of each request if queries are uniform, otherwise 0.
        uniform_len: u32,
        pages: u32,
        /// The items that the workspace holds.
        item_capacity: u32,
        /// 1 if a second launch merges the splits.
        merges_apart: u32,
        /// The keys that a query sees by its place.
        window: Window,
        /// Under a tree mask, those that it sees by its position.
        tree_window: Window,
        /// The factor that makes a product a score.
        scale: f32,
        /// The same, times `log2(e)`.
        base_2_scale: f32,
        cap: f32,
        per_cap: f32,
        /// The factor that takes a natural logarithm to the caller's base.
        lse_per_nat: f32,
        v_scale: f32,
        /// 1 if a mask or bias is empty, so that any request with keys outgrows it.
        covers_nothing: u32,
        /// The bit of a mask's or bias's [`Aux`] is set if its rows are aligned for reading eight elements at a time.
        aligned_grids: u32,
        coverage: CoverageLayout,
    }
}

scalars! {
    /// The chunks at which the scratch starts in a workspace that is bound whole. These come before the output's.
    pub struct Regions {
        partial_out: u32,
        partial_stats: u32,
        carry: u32,
    }
}

/// The results of splits in such a workspace.
#[derive(CubeType)]
pub struct Partials {
    pub means: Box<[Chunk]>,
    pub stats: Box<[Chunk]>,
}

#[derive(CubeType)]
pub struct Args {
    /// The addresses of the tensor maps, if the problem has any.
    pub k_map: u64,
    pub second_map: u64,
    pub slices: AttendSlices,
    pub scalars: AttendScalars,
    /// One or none.
    pub partials: Sequence<Partials>,
    pub out: Rows,
    aux: Sequence<View>,
    pub extras: Sequence<View>,
    #[cube(comptime)]
    pub problem: Problem,
}

reborrow!(ArgsExpand);

impl Args {
    pub fn declare(builder: &mut Builder, problem: Problem) -> ArgsExpand {
        let words = |format: Format| if problem.is_loose() { 1 } else { format.piece_bytes() / 4 };
        builder.scope.register_size::<QueryWords>(words(problem.query_format()));
        builder.scope.register_size::<PieceWords>(words(problem.cache));
        builder.scope.register_size::<SecondWords>(words(problem.second));
        let mut map = || match problem.tma_keys {
            Some(_) => {
                let map = TensorMap::<u16, Tiled>::expand(&(), builder);
                tensor_map_address::expand::<u16, Tiled>(&builder.scope, &map)
            }
            None => 0.into(),
        };
        let (k_map, second_map) = (map(), map());
        let (mut slices, scalars) = (AttendSlices::declare(builder), AttendScalars::declare(builder));
        let regions = problem.binds_workspace_whole.then(|| Regions::declare(builder));
        if let Some(regions) = &regions {
            slices.carry = rest(builder, &slices.items, regions.carry);
        }
        let partials = sequence(builder, regions, |builder, regions| PartialsExpand {
            means: rest(builder, &slices.items, regions.partial_out),
            stats: rest(builder, &slices.items, regions.partial_stats),
        });
        ArgsExpand {
            k_map,
            second_map,
            slices,
            scalars,
            partials,
            out: Rows::declare(builder, problem.out()),
            aux: View::declare(builder, problem.aux.into_iter().flatten()),
            extras: View::declare(builder, problem.extras.into_iter().flatten()),
            problem,
        }
    }
}

#[cube]
impl Args {
    /// A tensor that the problem has.
    pub fn aux(&self, #[comptime] aux: Aux) -> &View {
        self.aux.index(comptime![self.problem.aux[..aux as usize].iter().flatten().count()])
    }

    /// The positive factor that takes scores to base 2.
    pub fn to_base_2(&self) -> f32 {
        let is_raw = comptime![self.problem.scoring == Scoring::Raw];
        if is_raw { self.scalars.base_2_scale } else { std::f32::consts::LOG2_E.runtime() }
    }

    /// `factor`, times a scale that is on the device if the problem has it.
    pub fn scaled(&self, factor: f32, request: u32, kv_head: u32, #[comptime] scale: Aux) -> f32 {
        let is_given = comptime![self.problem.has(scale)];
        if is_given { factor * self.aux(scale).get(kv_head, request, 0u32, 0u32) } else { factor }
    }

    /// What a query sees by its place, with constants for what the problem lacks. Chunks count only if `in_chunks`.
    pub fn window(&self, #[comptime] in_chunks: bool) -> Window {
        let (given, problem) = (&self.scalars.window, comptime![self.problem]);
        Window {
            left: given.left,
            right: given.right,
            chunk: comptime![problem.chunk.filter(|_| in_chunks).unwrap_or(0)].runtime(),
            drafts: 0i32,
            stride: problem.key_stride.runtime(),
        }
    }

    /// The first of the item's keys that `position` sees.
    pub fn first_key(&self, item: &Item, position: i32) -> u32 {
        self.window(true).first_key(position, item.key_offset)
    }

    /// One past the last that a query of `request` at that place may see.
    pub fn end_key(&self, item: &Item, request: u32, place: i32) -> u32 {
        let horizon = if comptime![self.problem.has(Aux::Spans)] {
            horizon(
                &self.aux(Aux::Spans).words,
                &self.aux(Aux::Spans).layout,
                request,
                place,
                item.key_offset,
            )
        } else {
            i32::MAX.runtime()
        };
        self.window(comptime![!self.problem.tree_window]).end_key(
            place,
            item.key_offset,
            horizon,
            item.kv_len,
        )
    }

    /// Where the coverage of the item's rows starts in `carry`. A row tile's slot goes by its last row, and by its request.
    pub fn coverage_start(&self, item: &Item, #[comptime] tile_rows: u32) -> u32 {
        let layout = &self.scalars.coverage;
        let token = item.request * self.scalars.uniform_len + item.first_token;
        let slot = (token * comptime![self.problem.group] + item.first_row + item.rows - 1) / tile_rows
            + item.request;
        layout.first + (item.kv_head / layout.sharing_heads * layout.slots + slot) * layout.stretches
    }
}
