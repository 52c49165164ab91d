//! A lane's part of a tile of f32.

use super::fragment::Fragment;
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

    pub fn scale_rows(&mut self, factors: &Array<f32>) {
        #[unroll]
        for i in 0..self.data.len() {
            self.data[i] *= factors[comptime![self.fragment.row_of(i)]];
        }
    }
}
