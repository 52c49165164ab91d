//! Which rows and columns of a product a lane holds. Shared code sees accumulators only through this map.

use crate::blueprint::Blueprint;
use cubecl::prelude::*;

/// The layout of a warp's scores or sums.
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

    /// The registers that a lane needs for a product of `columns`.
    pub fn registers(self, columns: u32) -> usize {
        self.rows * (columns / self.partners) as usize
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

#[cube]
pub fn lane(#[comptime] bp: Blueprint) -> u32 {
    UNIT_POS_X % bp.fragment().lanes
}

/// This lane's rank among the partners of its rows.
#[cube]
pub fn part(#[comptime] bp: Blueprint) -> u32 {
    UNIT_POS_X / bp.fragment().partner_stride % bp.fragment().partners
}

/// The first of the tile's rows that this warp holds.
#[cube]
pub fn warp_row(#[comptime] bp: Blueprint) -> u32 {
    UNIT_POS_X / bp.fragment().lanes % bp.row_warps() * bp.tiles.warp_rows
}

/// The first of the value columns that this warp holds.
#[cube]
pub fn warp_column(#[comptime] bp: Blueprint) -> u32 {
    UNIT_POS_X / (bp.fragment().lanes * bp.row_warps()) % bp.tiles.column_warps * bp.warp_columns()
}

/// The tile's row that is this lane's `row`th.
#[cube]
pub fn lane_row(#[comptime] row: usize, #[comptime] bp: Blueprint) -> u32 {
    let fragment = bp.fragment();
    let stride = fragment.partner_stride;
    let first = lane(bp) % stride + lane(bp) / (stride * fragment.partners) * stride;
    warp_row(bp) + first + row as u32 * fragment.row_stride()
}
