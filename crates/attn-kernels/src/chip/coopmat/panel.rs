//! Where lanes and matrices meet: four chunks of shared memory for each row of each warp.

use crate::abi::{Chunk, chunk_of, float_of};
use crate::chip::block::Block;
use crate::layout::{RegisterTile, part};
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

/// The chunks from one row to the next, of which the last is padding.
pub const PITCH: u32 = 5;
/// The same in words, in which CubeCL counts a matrix's stride.
const STRIDE: u32 = 4 * PITCH;
/// The f32 in a row, and the 16-bit elements.
pub const SUMS: u32 = 16;
const ELEMENTS: u32 = 2 * SUMS;

/// The rows, columns and depth of one product.
pub fn shape(block: Block) -> [u32; 3] {
    block.arch.matrices.expect("the chip has matrices").shape
}

/// The most matrices that a subgroup's rows can fill.
pub fn depth_of_stack(block: Block) -> u32 {
    block.arch.tiling.product_warps * block.warps.rows / shape(block)[0]
}

/// Whether this subgroup has rows for the `down`th of those. A driver knows that when it compiles.
#[cube]
pub fn is_stacked(#[comptime] down: u32, #[comptime] block: Block) -> bool {
    if comptime![down * shape(block)[0] < block.warps.rows] {
        true.runtime()
    } else {
        PLANE_DIM > block.warps.fragment.lanes
    }
}

/// Orders the subgroup's accesses. Only Mesa's software driver has subgroups of eight. Those are one vector, and need
/// nothing, but it would take their barrier for the block's.
#[cube]
fn meet(#[comptime] block: Block) {
    if block.warps.fragment.lanes > 8 {
        sync_plane();
    }
}

/// A matrix of zeros.
#[cube]
pub fn matrix<E: Scalar>(
    #[comptime] role: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] block: Block,
) -> Matrix<E> {
    let (m, n, k) = comptime![<(usize, usize, usize)>::from(shape(block).map(|size| size as usize))];
    // SAFETY: CubeCL starts every matrix at zero, and it is plain numbers.
    unsafe { Matrix::<E>::uninitialized(role, m, n, k, layout) }
}

/// Where a `chunk` of the first row of the subgroup's `down`th matrix lies.
#[cube]
fn corner(#[comptime] down: u32, #[comptime] chunk: u32, #[comptime] block: Block) -> u32 {
    let (lanes, rows) = comptime![(block.warps.fragment.lanes, block.warps.rows)];
    let first =
        if block.arch.tiling.product_warps > 1 { UNIT_POS_X / PLANE_DIM * PLANE_DIM } else { UNIT_POS_X };
    first / lanes * (rows * PITCH) + comptime![block.scratch + down * shape(block)[0] * PITCH + chunk]
}

/// The same for the `n`th of a panel's sums, which lie in stacks.
#[cube]
fn sum_corner(#[comptime] n: u32, #[comptime] block: Block) -> usize {
    let stack = comptime![depth_of_stack(block)];
    corner(n % stack, comptime![n / stack * shape(block)[1] / 4], block) as usize
}

/// Where this lane's `n`th run of eight starts, if a run has so many `chunks`.
#[cube]
fn own_run(#[comptime] n: u32, #[comptime] chunks: u32, #[comptime] block: Block) -> usize {
    let (fragment, rows) = comptime![(block.warps.fragment, block.warps.rows)];
    let row = UNIT_POS_X / fragment.lanes * rows + UNIT_POS_X % rows;
    (row * PITCH + part(block.warps) * chunks) as usize
        + (block.scratch + n * fragment.partners * chunks) as usize
}

/// Makes the `down`th operand of a stack from the lanes' `words`, at a `column` of so many in `all`. Calls must come in order.
#[cube]
pub fn take_operand<E: Scalar>(
    operand: &mut Matrix<E>,
    #[comptime] down: u32,
    words: &Array<u32>,
    #[comptime] column: u32,
    #[comptime] all: u32,
    chunks: &mut Shared<[Chunk]>,
    #[comptime] block: Block,
) {
    let partners = block.warps.fragment.partners;
    if column % ELEMENTS + down == 0 {
        meet(block);
        #[unroll]
        for n in 0..comptime![ELEMENTS.min(all - column) / 8 / partners] {
            chunks[own_run(n, 1u32, block)] = chunk_of(words, (column / 2 / partners + 4 * n) as usize);
        }
        meet(block);
    }
    if is_stacked(down, block) {
        let at = corner(down, column % ELEMENTS / 8, block) as usize;
        cmma::load(operand, chunks.slice(at, at + 1), STRIDE);
    }
}

/// Stores so many `columns` from the `first` of `sums`, whose matrices lie in stacks.
#[cube]
pub fn store_sums(
    sums: &Sequence<Matrix<f32>>,
    #[comptime] first: u32,
    #[comptime] columns: u32,
    chunks: &mut Shared<[Chunk]>,
    #[comptime] block: Block,
) {
    let (width, stack) = comptime![(shape(block)[1], depth_of_stack(block))];
    meet(block);
    #[unroll]
    for n in 0..columns / width * stack {
        if is_stacked(n % stack, block) {
            let at = sum_corner(n, block);
            let sum = sums.index((first / width * stack + n) as usize);
            cmma::store(chunks.slice_mut(at, at + 1), sum, STRIDE, MatrixLayout::RowMajor);
        }
    }
    meet(block);
}

/// Undoes that, for a whole panel.
#[cube]
pub fn load_sums(
    sums: &mut Sequence<Matrix<f32>>,
    #[comptime] first: u32,
    chunks: &Shared<[Chunk]>,
    #[comptime] block: Block,
) {
    let (width, stack) = comptime![(shape(block)[1], depth_of_stack(block))];
    meet(block);
    #[unroll]
    for n in 0..SUMS / width * stack {
        if is_stacked(n % stack, block) {
            let at = sum_corner(n, block);
            let sum = sums.index_mut((first / width * stack + n) as usize);
            cmma::load_with_layout(sum, chunks.slice(at, at + 1), STRIDE, MatrixLayout::RowMajor);
        }
    }
}

/// Gives the lanes all of `sums`.
#[cube]
pub fn hand_out(
    to: &mut RegisterTile,
    sums: &Sequence<Matrix<f32>>,
    chunks: &mut Shared<[Chunk]>,
    #[comptime] block: Block,
) {
    let partners = block.warps.fragment.partners;
    let all = comptime![to.per_row as u32 * partners];
    #[unroll]
    for panel in 0..all.div_ceil(SUMS) {
        let columns = comptime![SUMS.min(all - panel * SUMS)];
        store_sums(sums, panel * SUMS, columns, chunks, block);
        #[unroll]
        for n in 0..columns / 4 / partners {
            let four = chunks[own_run(n / 2, 2u32, block) + n as usize % 2];
            #[unroll]
            for i in 0..4usize {
                to.set(0usize, (panel * SUMS / partners + 4 * n) as usize + i, float_of(four, i));
            }
        }
    }
}

/// Multiplies this lane's part of a panel of f32.
#[cube]
pub fn scale(factor: f32, chunks: &mut Shared<[Chunk]>, #[comptime] block: Block) {
    #[unroll]
    for n in 0..comptime![SUMS / 4 / block.warps.fragment.partners] {
        let at = own_run(n / 2, 2u32, block) + n as usize % 2;
        chunks[at] =
            Chunk::reinterpret(Vector::<f32, Const<4>>::reinterpret(chunks[at]) * Vector::new(factor));
    }
}
