//! The two products on `wgmma`: four warps multiply 64 rows, 16 deep at a time, while they do other work.

use super::roles::warpgroup_index;
use crate::arch::native::{native, vector};
use crate::arch::nvidia::shared_address;
use crate::arch::tile::Smem;
use crate::blueprint::{Blueprint, PANEL};
use attn_spec::DType;
use cubecl::prelude::*;

pub const WARPGROUP_ROWS: u32 = 64;

/// The high word of a tile's descriptor: 1024 bytes from one group of eight rows to the next, and the
/// 128-byte swizzle.
const TILE_LAYOUT: u32 = (1024 / 16) | (1 << 30);

fn instruction(columns: u32, dtype: DType) -> String {
    format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}")
}

/// The most columns of one instruction. ptxas wants its registers to fit an even share of the block's.
fn widest(bp: Blueprint) -> u32 {
    if bp.threads() > 384 { 128 } else { 256 }
}

native! {
    /// `sums (+)= A B^T`, with both operands in shared memory.
    Ptx fn multiply_tiles(sums: &mut Array<f32>, a: u32, b: u32; columns: u32, accumulate: bool, dtype: DType) {
        let sums = vector(if accumulate { "sums" } else { "=sums" }, 0..columns as usize / 2);
        format!(
            "{{ .reg .b64 a, b; mov.b64 a, {{$a, {TILE_LAYOUT}}}; mov.b64 b, {{$b, {TILE_LAYOUT}}}; {} {sums}, a, b, {}, 1, 1, 0, 0; }}",
            instruction(columns, dtype),
            u32::from(accumulate),
        )
    }

    /// Adds `A B` to the columns `first .. end` of the sums, with A in the four registers from `a[at]`.
    Ptx fn multiply_values(sums: &mut Array<f32>, a: &Array<u32>, b: u32; at: usize, first: u32, end: u32, dtype: DType) {
        let (sums, a) = (vector("sums", first as usize / 2..end as usize / 2), vector("a", at..at + 4));
        format!("{{ .reg .b64 b; mov.b64 b, {{$b, {TILE_LAYOUT}}}; {} {sums}, {a}, b, 1, 1, 1, 1; }}", instruction(end - first, dtype))
    }

    /// Keeps the compiler from moving uses of `sums` across the start or the end of a product.
    Ptx fn pin(sums: &mut Array<f32>; registers: usize) { format!("/* {} */", vector("sums", 0..registers)) }

    Ptx fn begin() { "wgmma.fence.sync.aligned;" }

    Ptx fn commit() { "wgmma.commit_group.sync.aligned;" }

    Ptx fn wait(; pending: u32) { format!("wgmma.wait_group.sync.aligned {pending};") }
}

/// The low word of a descriptor: the tile's place, and the distance between its panels, in chunks.
#[cube]
fn descriptor(smem: &Smem, tile: u32, #[comptime] panel_size: u32) -> u32 {
    shared_address(smem, 0u32) / 16 + tile + (panel_size << 16)
}

/// This warpgroup's place in the grid of rows and value columns.
#[cube]
fn warpgroup(#[comptime] bp: Blueprint) -> (u32, u32) {
    let index = warpgroup_index();
    let row_groups = bp.row_warps() / 4;
    (index % row_groups, index / row_groups % bp.tiles.column_warps)
}

#[cube]
pub fn scores(scores: &mut Array<f32>, smem: &Smem, q: u32, k: u32, #[comptime] bp: Blueprint) {
    let q = descriptor(smem, q + warpgroup(bp).0 * (WARPGROUP_ROWS * 8), 1u32);
    let k = descriptor(smem, k, 1u32);
    begin();
    #[unroll]
    for step in 0..bp.head_size.div_ceil(16) {
        let q_at = q + (step / 4 * bp.queries().panel_size() + step % 4 * 2);
        let k_at = k + (step / 4 * bp.keys().panel_size() + step % 4 * 2);
        multiply_tiles(scores, q_at, k_at, bp.tiles.keys, step > 0, bp.keys().dtype);
    }
    commit();
}

#[cube]
pub fn values(sums: &mut Array<f32>, weights: &Array<u32>, smem: &Smem, v: u32, #[comptime] bp: Blueprint) {
    let panel_size = bp.values().panel_size();
    let v = descriptor(smem, v + warpgroup(bp).1 * (bp.warp_columns() / PANEL * panel_size), panel_size);
    let width = comptime![widest(bp)];
    let registers = sums.len().comptime();
    pin(sums, registers);
    begin();
    #[unroll]
    for step in 0..bp.tiles.keys / 16 {
        #[unroll]
        for block in 0..bp.warp_columns().div_ceil(width) {
            let (first, end) = (block * width, bp.warp_columns().min(block * width + width));
            let v_at = v + (first / PANEL * panel_size + step * 16 * 8);
            multiply_values(sums, weights, v_at, 4 * step as usize, first, end, bp.values().dtype);
        }
    }
    commit();
}

/// Makes the compiler finish computing `scores` here.
#[cube]
pub fn pin_scores(scores: &mut Array<f32>) {
    let registers = scores.len().comptime();
    pin(scores, registers);
}

/// Waits for all products but the `pending` latest, after which `result` may be read.
#[cube]
pub fn await_products(result: &mut Array<f32>, #[comptime] pending: u32) {
    let registers = result.len().comptime();
    wait(pending);
    pin(result, registers);
}
