//! Tiles in shared memory. They lie as panels of eight chunks a row, and places and sizes count chunks.

use crate::abi::Format;
use attn_spec::DType;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operand {
    Queries,
    /// The queries' last columns, where they come from a tensor of their own.
    QueryRope,
    Keys,
    /// The keys' last columns, likewise.
    KeyRope,
    Values,
}

/// An order of each row's chunks that keeps the products' reads free of conflicts among so many banks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Swizzle {
    Banks32,
    /// For neighbouring lanes that take rows from two eights in turns.
    Banks32InTurns,
    /// For neighbouring lanes that take runs of two, four or eight rows.
    Banks32InRuns,
    Banks64,
    /// For loads that take a stride: the chunks are in order, and one more follows each row.
    Padded,
}

impl Swizzle {
    /// It repeats after so many rows.
    pub fn period(self) -> u32 {
        if self == Self::Banks32InRuns { 32 } else { 16 }
    }

    /// The distance from one row of a panel to the next.
    pub const fn pitch(self) -> u32 {
        if matches!(self, Self::Padded) { 9 } else { 8 }
    }
}

/// How stored pieces become a tile's elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Landing {
    /// They already are.
    Ready,
    /// They are expanded in registers, on their way.
    Expanded,
    /// They are copied as they are, and expanded in place.
    Raw,
    /// The same, but as TMA leaves fp8 rows: 128 bytes in the first of the two panels that they fill.
    Packed,
    /// They are fp8 values, which are transposed in place, as products in fp8 need.
    Transposed,
    /// They are f32, or become that on their way, and each two panels are turned in place into one of bf16 and one of what that left out.
    Split,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TileType {
    pub operand: Operand,
    pub dtype: DType,
    pub rows: u32,
    /// The elements of a row that hold data; the rest of its panels are zero.
    pub columns: u32,
    /// If rows are loose: how many of those columns they lack.
    pub padding: Option<u32>,
    pub panels: u32,
    /// 2 if the panels of another tile lie between its own, and otherwise 1.
    pub spread: u32,
    pub swizzle: Swizzle,
    /// The operand in global memory.
    pub stored: Format,
    pub landing: Landing,
    /// The threads that fill it, and how many neighbours copy one row.
    pub loaders: u32,
    pub row_loaders: u32,
    /// Whether lanes hold it in registers: queries for good, and keys and values on their way.
    pub is_held: bool,
}

impl TileType {
    /// The chunks that so many elements fill.
    pub fn chunks(self, elements: u32) -> u32 {
        elements * self.dtype.bytes() as u32 / 16
    }

    /// The same, with as many panels as hold `columns`.
    pub fn with_columns(self, columns: u32) -> Self {
        let together = if self.landing == Landing::Split { 2 } else { 1 };
        Self { columns, panels: self.chunks(columns).div_ceil(8).next_multiple_of(together), ..self }
    }

    /// Its first `columns`, which must be whole panels if there are more, and the rest as a tile of `other`.
    pub fn split(self, columns: u32, other: Operand) -> (Self, Self) {
        let padding = self.padding.map(|padding| if columns < self.columns { 0 } else { padding });
        let first = Self { padding, ..self.with_columns(columns) };
        (
            first,
            Self {
                operand: other,
                columns: self.columns - columns,
                panels: self.panels - first.panels,
                ..self
            },
        )
    }

    /// The distance to the same place so many panels and rows on. The rows must be whole periods of the swizzle.
    pub fn ahead(self, panels: u32, rows: u32) -> u32 {
        self.swizzle.pitch() * (panels * self.spread * self.rows + rows)
    }

    pub fn panel_size(self) -> u32 {
        self.ahead(1, 0)
    }

    pub fn size(self) -> u32 {
        self.ahead(self.panels, 0)
    }

    /// The chunks that a stored piece fills.
    pub fn piece_chunks(self) -> u32 {
        self.chunks(self.stored.piece_values)
    }

    /// Whether pieces are expanded on their way.
    pub fn expands_early(self) -> bool {
        self.landing == Landing::Expanded
            || (self.landing == Landing::Split && self.stored.dtype != self.dtype)
    }

    /// Whether the tile must be worked on after its pieces have landed.
    pub fn expands_late(self) -> bool {
        !matches!(self.landing, Landing::Ready | Landing::Expanded)
    }

    /// Whether that makes them wider.
    pub fn widens_late(self) -> bool {
        matches!(self.landing, Landing::Raw | Landing::Packed)
    }

    /// The products that one with this operand takes.
    pub fn terms(self) -> u32 {
        if self.landing == Landing::Split { 3 } else { 1 }
    }
}

/// The tiles that an operand takes turns in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stages {
    pub ty: TileType,
    pub count: u32,
    pub(super) first: u32,
}

#[derive(CubeType)]
pub struct Tile {
    pub start: u32,
    #[cube(comptime)]
    pub ty: TileType,
}

#[cube]
impl Tile {
    /// The stage that the `step`th tile of an operand occupies.
    pub fn staged(step: u32, #[comptime] stages: Stages) -> Tile {
        Tile::in_stage(step % stages.count, stages)
    }

    pub fn in_stage(stage: u32, #[comptime] stages: Stages) -> Tile {
        Tile { start: stage * stages.ty.size() + stages.first, ty: stages.ty }
    }

    /// See [`TileType::split`].
    pub fn split(&self, #[comptime] columns: u32, #[comptime] other: Operand) -> (Tile, Tile) {
        let (first, rest) = comptime![self.ty.split(columns, other)];
        (Tile { start: self.start, ty: first }, Tile { start: self.start + first.size(), ty: rest })
    }

    /// The panels that each of `types` has in turn.
    pub fn divide(&self, #[comptime] types: Vec<TileType>) -> Sequence<Tile> {
        let mut parts = Sequence::<Tile>::new();
        #[unroll]
        for n in 0..comptime![types.len()] {
            let before = comptime![types[..n].iter().map(|ty| ty.size()).sum::<u32>()];
            parts.push(Tile { start: self.start + before, ty: comptime![types[n]] });
        }
        parts
    }

    /// What products read: of a split tile, the high or the low part.
    pub fn part(&self, #[comptime] is_low: bool) -> Tile {
        let ty = comptime![self.ty];
        let halves = comptime![TileType { dtype: DType::BF16, panels: ty.panels / 2, spread: 2, ..ty }];
        Tile {
            start: self.start + is_low as u32 * ty.panel_size(),
            ty: comptime![if ty.terms() > 1 { halves } else { ty }],
        }
    }

    /// The rest after the `first`, which are whole periods of the swizzle.
    pub fn after_rows(&self, first: u32) -> Tile {
        Tile { start: self.start + comptime![self.ty.ahead(0, 1)] * first, ty: comptime![self.ty] }
    }

    /// Where a row's `chunk`th chunk lies.
    pub fn chunk(&self, row: u32, chunk: u32) -> u32 {
        chunk_at(self.start, row, chunk, self.ty)
    }

    /// The word from which a lane holds its `n`th chunk of a row that so many `partners` share.
    pub fn held_chunk(&self, #[comptime] n: u32, #[comptime] partners: u32) -> usize {
        let (ty, in_panel) = comptime![(self.ty, 8 / partners)];
        let panel = self.start / ty.ahead(0, ty.rows) + n / in_panel * ty.spread;
        (panel * in_panel + n % in_panel) as usize * 4
    }
}

/// A row's chunk `c` lies at place `c ^ swizzle` of its panel.
#[cube]
pub(super) fn swizzle(row: u32, #[comptime] kind: Swizzle) -> u32 {
    if kind == Swizzle::Banks32 {
        row % 8
    } else if kind == Swizzle::Banks32InTurns {
        (row % 8) ^ (row / 8 % 2 * 4)
    } else if kind == Swizzle::Banks32InRuns {
        (row % 8) ^ (row / 8 % 4)
    } else if kind == Swizzle::Padded {
        0u32.runtime()
    } else {
        // The banks hold two rows of a panel, so it is the eight pairs of rows that are ordered.
        let (low, middle, high) = (row / 2 % 2, row / 4 % 2, row / 8 % 2);
        low * 4 + (middle ^ high) * 2 + high
    }
}

#[cube]
pub(super) fn chunk_at(start: u32, row: u32, chunk: u32, #[comptime] ty: TileType) -> u32 {
    start + ((chunk % 8) ^ swizzle(row, ty.swizzle)) + row * ty.swizzle.pitch() + chunk / 8 * ty.panel_size()
}
