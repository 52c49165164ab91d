//! The shape of the tiles, which a chip's table or tuning chooses.

/// How a block divides its work. Warps form a grid of `rows / warp_rows` by `column_warps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    /// (token, head) pairs in a work item.
    pub rows: u32,
    /// The rows that one warp holds.
    pub warp_rows: u32,
    /// The warps that divide the value columns of the same rows.
    pub column_warps: u32,
    /// Keys in a tile.
    pub keys: u32,
    /// Key tiles in shared memory, and as many value tiles.
    pub stages: u32,
    /// Query tiles in shared memory.
    pub query_stages: u32,
    /// Whether a tile's scores are computed alongside the previous tile's values, which takes more registers.
    pub overlapped: bool,
}

impl Tiles {
    /// What a table's entry has where it says nothing else.
    pub(crate) const LEAST: Self = Self {
        rows: 16,
        warp_rows: 16,
        column_warps: 1,
        keys: 32,
        stages: 1,
        query_stages: 1,
        overlapped: false,
    };
}

impl std::fmt::Display for Tiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rows, warp_rows, column_warps, keys, stages, query_stages, overlapped } = self;
        write!(
            f,
            "{rows} rows x {keys} keys, {} x {column_warps} warps, {stages} + {query_stages} stages{}",
            rows / (*warp_rows).max(1),
            if *overlapped { ", overlapped" } else { "" }
        )
    }
}
