//! The two products. A subgroup's matrices lie in stacks, one for each step along the columns, which share each operand
//! that they load from a tile.

use super::metal;
use super::panel::{self, SUMS, depth_of_stack, is_stacked, matrix, shape};
use crate::abi::Chunk;
use crate::chip::block::Block;
use crate::layout::{KeyElement, RegisterTile, Smem, Swizzle, Tile, ValueElement, warp_column};
use attn_spec::DType;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::ir::features::MmaConfig;
use cubecl::{intrinsic, prelude::*};

/// The chunks from one row of a tile to the next.
pub const TILE_PITCH: u32 = Swizzle::Padded.pitch();

fn element(dtype: DType) -> ElemType {
    if dtype == DType::BF16 { half::bf16::elem_type_native() } else { half::f16::elem_type_native() }
}

/// CubeCL's name for a product of 16-bit matrices into f32.
pub fn product([m, n, k]: [u32; 3], dtype: DType) -> MmaConfig {
    MmaConfig { a_type: element(dtype), b_type: element(dtype), cd_type: f32::elem_type_native(), m, n, k }
}

/// The steps of the first product.
fn key_steps(block: Block) -> u32 {
    block.keys.ty.columns.div_ceil(shape(block)[2])
}

#[cube]
fn add_zeros(sums: &mut Sequence<Matrix<f32>>, #[comptime] columns: u32, #[comptime] block: Block) {
    #[unroll]
    for _ in 0..comptime![columns / shape(block)[1] * depth_of_stack(block)] {
        sums.push(matrix::<f32>(MatrixIdent::Accumulator, MatrixLayout::Undefined, block));
    }
}

#[cube]
#[allow(unused_variables)]
fn name_elements(#[comptime] block: Block) {
    intrinsic!(|scope| {
        scope.register_type::<KeyElement>(element(block.keys.ty.dtype));
        scope.register_type::<ValueElement>(element(block.values.ty.dtype));
        if block.arch.matrices.is_some_and(|matrices| matrices.is_metal) {
            metal::declare_overloads(scope);
        }
    })
}

/// Declares those that outlast a tile.
#[cube]
pub fn hold_matrices(smem: &mut Smem, #[comptime] block: Block) {
    name_elements(block);
    #[unroll]
    for _ in 0..comptime![key_steps(block) * depth_of_stack(block)] {
        smem.query_matrices.push(matrix::<KeyElement>(MatrixIdent::A, MatrixLayout::RowMajor, block));
    }
    add_zeros(&mut smem.sums, block.warps.columns, block);
}

/// Makes matrices of the queries that the lanes hold, and clears the sums.
#[cube]
pub fn start_item(smem: &mut Smem, #[comptime] block: Block) {
    let (depth, stack) = comptime![(shape(block)[2], depth_of_stack(block))];
    #[unroll]
    for n in 0..comptime![key_steps(block) * stack] {
        let (own, all) = (smem.query_matrices.index_mut(n as usize), comptime![key_steps(block) * depth]);
        panel::take_operand::<KeyElement>(
            own,
            n % stack,
            &smem.queries,
            n / stack * depth,
            all,
            &mut smem.chunks,
            block,
        );
    }
    #[unroll]
    for n in 0..smem.sums.len() {
        cmma::fill(smem.sums.index_mut(n), 0.0f32);
    }
}

/// Loads an operand from a tile.
#[cube]
fn load<E: Scalar>(operand: &mut Matrix<E>, chunks: &Shared<[Chunk]>, at: u32) {
    cmma::load(operand, chunks.slice(at as usize, at as usize + 1), 4 * TILE_PITCH);
}

/// Adds to the `to`th stack of `sums` the product of the `from`th of `rows` and an `operand`.
#[cube]
fn multiply<E: Scalar>(
    sums: &Sequence<Matrix<f32>>,
    #[comptime] to: u32,
    rows: &Sequence<Matrix<E>>,
    #[comptime] from: u32,
    operand: &Matrix<E>,
    #[comptime] block: Block,
) {
    let stack = comptime![depth_of_stack(block)];
    #[unroll]
    for down in 0..stack {
        if is_stacked(down, block) {
            let sum = sums.index((to * stack + down) as usize);
            cmma::execute(rows.index((from * stack + down) as usize), operand, sum, sum);
        }
    }
}

#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    _q: &Tile,
    k: &Tile,
    smem: &mut Smem,
    #[comptime] _adds: bool,
    #[comptime] block: Block,
) {
    let (width, depth) = comptime![(shape(block)[1], shape(block)[2])];
    let mut sums = Sequence::<Matrix<f32>>::new();
    add_zeros(&mut sums, block.tiles.keys, block);
    #[unroll]
    for step in 0..comptime![key_steps(block)] {
        #[unroll]
        for across in 0..block.tiles.keys / width {
            let mut keys = matrix::<KeyElement>(MatrixIdent::B, MatrixLayout::ColMajor, block);
            load::<KeyElement>(&mut keys, &smem.chunks, k.chunk(across * width, step * depth / 8));
            multiply::<KeyElement>(&sums, across, &smem.query_matrices, step, &keys, block);
        }
    }
    panel::hand_out(scores, &sums, &mut smem.chunks, block);
}

#[cube]
pub fn pv(_acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &mut Smem, #[comptime] block: Block) {
    let (width, depth) = comptime![(shape(block)[1], shape(block)[2])];
    #[unroll]
    for step in 0..block.tiles.keys / depth {
        let mut rows = Sequence::<Matrix<ValueElement>>::new();
        #[unroll]
        for down in 0..comptime![depth_of_stack(block)] {
            let mut own = matrix::<ValueElement>(MatrixIdent::A, MatrixLayout::RowMajor, block);
            panel::take_operand::<ValueElement>(
                &mut own,
                down,
                probs,
                step * depth,
                block.tiles.keys,
                &mut smem.chunks,
                block,
            );
            rows.push(own);
        }
        #[unroll]
        for across in 0..block.warps.columns / width {
            let mut values = matrix::<ValueElement>(MatrixIdent::B, MatrixLayout::RowMajor, block);
            let at =
                v.chunk(0u32, (warp_column(block.warps) + across * width) / 8) + step * depth * TILE_PITCH;
            load::<ValueElement>(&mut values, &smem.chunks, at);
            multiply::<ValueElement>(&smem.sums, across, &rows, 0u32, &values, block);
        }
    }
}

/// Multiplies the sums of each lane's row.
#[cube]
pub fn scale_sums(factor: f32, smem: &mut Smem, #[comptime] block: Block) {
    #[unroll]
    for n in 0..block.warps.columns / SUMS {
        panel::store_sums(&smem.sums, n * SUMS, SUMS, &mut smem.chunks, block);
        panel::scale(factor, &mut smem.chunks, block);
        panel::load_sums(&mut smem.sums, n * SUMS, &smem.chunks, block);
    }
}

#[cube]
pub fn take_sums(acc: &mut RegisterTile, smem: &mut Smem, #[comptime] block: Block) {
    panel::hand_out(acc, &smem.sums, &mut smem.chunks, block);
}
