//! What a write is compiled for, and its arguments. A number that names a tensor is its place in a list of those.

use crate::abi::declare::{Builder, Words, buffers, reborrow, scalars, sequence};
use crate::abi::{BatchScalars, BatchSlices, Format, IndexList, Rows, RowsType, View};
use crate::chip::Arch;
use attn_spec::{DType, Pairing};
use cubecl::prelude::*;

/// The most tensors of rows in a write.
pub const MOST_ROWS: usize = 12;
/// The fewest lanes that any chip has in a warp.
const WARP: u32 = 32;

/// The compile-time parameters of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WriteBlueprint {
    /// The instruction set.
    pub arch: Arch,
    /// What has threads of its own: any queries, and the two parts of the new tokens, together or apart.
    pub parts: [Option<PartType>; 3],
    /// The tensors that the parts read and write.
    pub rows: [Option<RowsType>; MOST_ROWS],
    /// The neighbouring elements of an input that are read together: 8 or 1.
    pub run: u32,
    /// RoPE.
    pub rope: Option<RopeType>,
    /// The tokens in a page, if slots are listed. Otherwise a batch gives them.
    pub listed_page_size: Option<u32>,
    /// The heads of the cache.
    pub kv_heads: u32,
    /// Whether the scales that it computes are powers of two.
    pub power_of_two_scales: bool,
}

/// The compile-time parameters of RoPE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RopeType {
    /// Its table.
    pub table: usize,
    /// The elements that it turns.
    pub size: u32,
    /// Which together.
    pub pairing: Pairing,
    /// Whether positions are listed.
    pub has_positions: bool,
}

/// Rows that are all treated alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartType {
    /// What a row is made of.
    pub segments: [Option<SegmentType>; 2],
    /// A token's rows, and how many of them a thread has the same piece of.
    pub heads: u32,
    /// See `heads`.
    pub together: u32,
    /// Whether rows go to their tokens' slots.
    pub is_cached: bool,
    /// Whether the first segment has a norm.
    pub has_norm: bool,
    /// That norm's weight.
    pub weight: Option<usize>,
    /// Which [`View`] is its scale, if that is on the device.
    pub scale: Option<usize>,
    /// Where the rows' own scales go.
    pub token_scales: Option<usize>,
    /// The neighbouring lanes that share one of those, if not all of a row's.
    pub group_lanes: Option<u32>,
}

/// Some columns of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentType {
    /// Where they come from.
    pub source: usize,
    /// Where they go.
    pub target: usize,
    /// The same again as halves, for NVFP4's scales, which share no piece with its data.
    pub group_scales: Option<usize>,
    /// How they are stored. Here a piece is what a thread writes, and has at least eight values.
    pub format: Format,
    /// How many there are.
    pub size: u32,
    /// The place of the first in the target's rows.
    pub first_column: u32,
    /// The first that RoPE turns.
    pub turned_from: Option<u32>,
}

impl SegmentType {
    pub(super) fn pieces(self) -> u32 {
        self.size.div_ceil(self.format.piece_values)
    }
}

/// One of the pieces that a thread has of a row: the one so many `ahead` of its lane, in a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub segment: SegmentType,
    pub ahead: u32,
    pub is_normed: bool,
}

impl PartType {
    pub(super) fn first(self) -> SegmentType {
        self.segments[0].expect("a part has a segment")
    }

    /// The tokens whose threads are interleaved. In a shuffled page, consecutive slots' pieces are adjacent.
    pub(super) fn interleave(self) -> u32 {
        if self.first().format.shuffled.is_some() { 4 } else { 1 }
    }

    /// The threads of a row. If they must agree on anything, they lie in one warp.
    pub(super) fn lanes(self) -> u32 {
        match self.has_norm || self.token_scales.is_some() {
            true => self.first().pieces().next_power_of_two().min(WARP / self.interleave()),
            false => self.first().pieces(),
        }
    }

    /// The lanes that share a scale.
    pub(super) fn sharers(self) -> u32 {
        self.group_lanes.unwrap_or(self.lanes())
    }

    pub(super) fn steps(self) -> Vec<Step> {
        let of = |(n, segment): (usize, SegmentType)| {
            let rounds = (0..segment.pieces()).step_by(self.lanes() as usize);
            rounds.map(move |ahead| Step { segment, ahead, is_normed: self.has_norm && n == 0 })
        };
        self.segments.into_iter().flatten().enumerate().flat_map(of).collect()
    }

    /// The values that a thread holds of each of its rows.
    pub fn held_values(self) -> u32 {
        self.steps().iter().map(|step| step.segment.format.piece_values).sum()
    }

    /// The threads that so many tokens take.
    pub fn threads(self, tokens: usize) -> usize {
        tokens.next_multiple_of(self.interleave() as usize)
            * (self.heads / self.together) as usize
            * self.lanes() as usize
    }
}

buffers! {
    /// The first buffers of a write. Any batch follows, then the tensors of rows, then the scales.
    pub struct WriteBuffers for WriteSlices {
        /// The slots, or a batch's page ids.
        slots: u32,
        positions: u32,
        status: Atomic<u32>,
    }
}

scalars! {
    /// The first scalars of a write. Those of each part come next.
    pub struct WriteScalars {
        tokens: u32,
        /// Slots in the cache if they are listed, and otherwise its pages.
        capacity: u32,
        /// Whether a batch has page ids.
        is_paged: u32,
        slots: IndexList,
        positions: IndexList,
        /// The rows of RoPE's table.
        angles: u32,
    }
}

scalars! {
    /// The scalars of one part of a write.
    pub struct PartScalars {
        /// The blocks that it has.
        first_block: u32,
        blocks: u32,
        /// The reciprocal of its scale, if the host knows it.
        factor: f32,
        epsilon: f32,
    }
}

#[derive(CubeType)]
pub struct WriteArgs {
    pub slices: WriteSlices,
    pub scalars: WriteScalars,
    pub parts: Sequence<PartScalars>,
    /// One of each, or none.
    pub lists: Sequence<BatchSlices>,
    pub batch: Sequence<BatchScalars>,
    pub rows: Sequence<Rows>,
    pub scales: Sequence<View>,
    #[cube(comptime)]
    pub bp: WriteBlueprint,
}

reborrow!(WriteArgsExpand);

impl WriteArgs {
    pub fn declare(builder: &mut Builder, bp: WriteBlueprint) -> WriteArgsExpand {
        let (parts, derived) = (bp.parts.into_iter().flatten(), 0..u32::from(bp.listed_page_size.is_none()));
        WriteArgsExpand {
            slices: WriteSlices::declare(builder),
            scalars: WriteScalars::declare(builder),
            parts: sequence(builder, parts.clone(), |builder, _| PartScalars::declare(builder)),
            lists: sequence(builder, derived.clone(), |builder, _| BatchSlices::declare(builder)),
            batch: sequence(builder, derived, |builder, _| BatchScalars::declare(builder)),
            rows: sequence(builder, bp.rows.into_iter().flatten(), Rows::declare),
            scales: View::declare(builder, parts.filter_map(|part| part.scale.map(|_| DType::F32))),
            bp,
        }
    }
}
