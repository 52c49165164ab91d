//! What differs between a tile of many rows and one of few.

use super::matrix::Matrix;
use super::prefetch::Prefetcher;
use super::source::{Reading, Source};
use crate::isa::Kernels;
use attn_spec::Config;

/// The most keys in a tile, and under batch invariance those of every tile.
pub const TILE_KEYS: usize = 64;

/// How queries and sums lie in vectors, and the two products on them. Scores always have a row for each key.
pub trait Layout<K: Kernels> {
    /// Whether a word of the queries holds two bf16.
    const QUERY_PAIRS: bool;
    /// The rows that go through both products together. More take turns at each tile.
    const MOST_ROWS: usize = usize::MAX;

    /// Of the keys, and of the values.
    fn readings(&self) -> [Reading; 2];

    /// The keys in a tile. They decide the rounding, so they must not depend on how work is shared.
    fn tile_keys(&self, config: &Config) -> usize;

    /// Zeros, for `rows` of queries of `size` words.
    fn matrix(rows: usize, size: usize) -> Matrix;

    /// The same for sums.
    fn sum_matrix(rows: usize, size: usize) -> Matrix {
        Self::matrix(rows, size)
    }

    /// Puts plain `rows` of queries in such a matrix. Unless a layout says otherwise, vectors run across the rows.
    fn set_queries(&self, kernels: K, queries: &mut Matrix, rows: &Matrix) {
        queries.set_transposed(kernels, rows);
    }

    /// The `sums` as plain rows, if need be in `room`.
    fn read_sums<'a>(&self, kernels: K, sums: &'a Matrix, room: &'a mut Matrix) -> &'a Matrix {
        room.set_transposed(kernels, sums);
        room
    }

    /// Zeros, for the scores of `keys` with `rows` of queries.
    fn score_matrix(&self, keys: usize, rows: usize) -> Matrix;

    /// Sets `scores` to the products of the keys with `rows` of queries.
    fn scores(&self, step: &mut Step<K>, scores: &mut Matrix, keys: &Source, queries: &Matrix);

    /// Sees each tile of values once, before any is accumulated.
    fn take_values(&mut self, _: &mut Step<K>, _: &Source) {}

    /// Multiplies each row of `sums` by its `decay`, and adds its weighted values. It may spoil `weights`.
    fn accumulate(
        &mut self,
        step: &mut Step<K>,
        sums: &mut Matrix,
        decay: &Matrix,
        weights: &mut Matrix,
        values: &Source,
    );
}

/// What both products of a tile need.
pub struct Step<K> {
    pub kernels: K,
    pub rows: usize,
    /// Those of the tile up to the last that the rows see. Only rows that take turns may have fewer than all.
    pub keys: usize,
    pub prefetcher: Prefetcher,
}
