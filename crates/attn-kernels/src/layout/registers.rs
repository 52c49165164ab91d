//! A lane's part of a tile of f32.

use super::fragment::{Fragment, Warps};
use crate::abi::declare::reborrow;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct RegisterTile {
    pub data: Array<f32>,
    #[cube(comptime)]
    pub fragment: Fragment,
    /// The values of each of the lane's rows.
    #[cube(comptime)]
    pub per_row: usize,
}

reborrow!(RegisterTileExpand);

#[cube]
impl RegisterTile {
    pub fn zeros(#[comptime] fragment: Fragment, #[comptime] per_row: usize) -> RegisterTile {
        RegisterTile { data: Array::<f32>::new(fragment.rows * per_row), fragment, per_row }
    }

    /// The `n`th value of the lane's `row`th row.
    pub fn get(&self, #[comptime] row: usize, #[comptime] n: usize) -> f32 {
        self.data[comptime![self.fragment.register(row, n)]]
    }

    pub fn set(&mut self, #[comptime] row: usize, #[comptime] n: usize, value: f32) {
        self.data[comptime![self.fragment.register(row, n)]] = value;
    }

    pub fn clear(&mut self) {
        #[unroll]
        for i in 0..self.data.len() {
            self.data[i] = 0.0;
        }
    }

    /// Gives each register the value of the one that `source` names.
    pub fn reorder(&mut self, #[comptime] source: fn(Warps, usize) -> usize, #[comptime] warps: Warps) {
        let mut old = Array::<f32>::new(self.data.len().comptime());
        #[unroll]
        for i in 0..old.len() {
            old[i] = self.data[i];
        }
        #[unroll]
        for i in 0..old.len() {
            self.data[i] = old[comptime![source(warps, i)]];
        }
    }

    pub fn scale_rows(&mut self, factors: &Array<f32>) {
        #[unroll]
        for i in 0..self.data.len() {
            self.data[i] *= factors[comptime![self.fragment.row_of(i)]];
        }
    }
}
