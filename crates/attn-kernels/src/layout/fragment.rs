//! Which rows and columns of a product a lane holds. Shared code sees accumulators only through this map.

use cubecl::prelude::*;

/// The layout of a warp's scores or `acc`.
///
/// `partners` lanes share a row, taking turns at runs of `run` columns. A lane's registers hold one run of
/// each of its `rows`, then the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragment {
    pub lanes: u32,
    pub rows: usize,
    pub run: usize,
    pub partners: u32,
    /// The distance in lanes from one partner to the next.
    pub partner_stride: u32,
}

impl Fragment {
    /// One row that a single lane holds whole.
    pub const SOLO: Self = Self { lanes: 1, rows: 1, run: 1, partners: 1, partner_stride: 1 };

    /// The distance in the tile from one of a lane's rows to the next.
    pub fn row_stride(self) -> u32 {
        self.lanes / self.partners
    }

    /// The values that a lane has of each of its rows, in a product of `columns`.
    pub fn per_row(self, columns: u32) -> usize {
        (columns / self.partners) as usize
    }

    /// The same, for all its rows.
    pub fn registers(self, columns: u32) -> usize {
        self.rows * self.per_row(columns)
    }

    /// The register of the `n`th value that a lane has of its `row`th row.
    pub fn register(self, row: usize, n: usize) -> usize {
        (n / self.run * self.rows + row) * self.run + n % self.run
    }

    /// Which of a lane's rows a register belongs to.
    pub fn row_of(self, register: usize) -> usize {
        register / self.run % self.rows
    }

    /// The column of a lane's `n`th value, counted from its first.
    pub fn column(self, n: usize) -> u32 {
        (n / self.run * self.run * self.partners as usize + n % self.run) as u32
    }
}

/// The warps that compute, as a grid over a tile's rows and the value columns.
#[derive(Clone, Copy, Debug)]
pub struct Warps {
    pub fragment: Fragment,
    pub down: u32,
    pub across: u32,
    /// The rows and the value columns of one warp, padding included.
    pub rows: u32,
    pub columns: u32,
}

impl Warps {
    pub fn threads(self) -> u32 {
        self.down * self.across * self.fragment.lanes
    }
}

#[cube]
pub fn lane(#[comptime] warps: Warps) -> u32 {
    UNIT_POS_X % warps.fragment.lanes
}

/// This lane's rank among the partners of its rows.
#[cube]
pub fn part(#[comptime] warps: Warps) -> u32 {
    UNIT_POS_X / warps.fragment.partner_stride % warps.fragment.partners
}

/// The first of the tile's rows that this warp holds.
#[cube]
pub fn warp_row(#[comptime] warps: Warps) -> u32 {
    UNIT_POS_X / warps.fragment.lanes % warps.down * warps.rows
}

/// The first of the value columns that this warp holds.
#[cube]
pub fn warp_column(#[comptime] warps: Warps) -> u32 {
    UNIT_POS_X / (warps.fragment.lanes * warps.down) % warps.across * warps.columns
}

/// The tile's row that is this lane's `row`th.
#[cube]
pub fn lane_row(#[comptime] row: usize, #[comptime] warps: Warps) -> u32 {
    let stride = warps.fragment.partner_stride;
    let first = lane(warps) % stride + lane(warps) / (stride * warps.fragment.partners) * stride;
    warp_row(warps) + first + row as u32 * warps.fragment.row_stride()
}
