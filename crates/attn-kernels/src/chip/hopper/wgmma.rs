//! The two products on `wgmma`: four warps multiply 64 rows, 32 bytes deep at a time, while they do other work.

use super::fp8::transposed_at;
use super::roles::warpgroup_index;
use crate::chip::native::{native, vector};
use crate::chip::{block::Block, nvidia::shared_address};
use crate::layout::{RegisterTile, Smem, Tile, Warps};
use attn_spec::DType;
use cubecl::prelude::*;

pub const WARPGROUP_ROWS: u32 = 64;
/// The 16-bit elements in a panel.
pub const PANEL_COLUMNS: u32 = 64;

/// The high word of a tile's descriptor: 1024 bytes from one group of eight rows to the next, and the
/// 128-byte swizzle.
const TILE_LAYOUT: u32 = (1024 / 16) | (1 << 30);

fn instruction(columns: u32, dtype: DType) -> String {
    format!("wgmma.mma_async.sync.aligned.m64n{columns}k{}.f32.{dtype}.{dtype}", 32 / dtype.bytes())
}

/// The last operands, which say what is transposed. fp8 cannot be.
fn transposes(flags: &str, dtype: DType) -> &str {
    if dtype.is_fp8() { "" } else { flags }
}

native! {
    /// `acc (+)= A B^T`, with both operands in shared memory.
    Ptx fn multiply_tiles(acc: &mut Array<f32>, a: u32, b: u32; columns: u32, accumulate: bool, dtype: DType) {
        let acc = vector(if accumulate { "acc" } else { "=acc" }, 0..columns as usize / 2);
        format!(
            "{{ .reg .b64 a, b; mov.b64 a, {{$a, {TILE_LAYOUT}}}; mov.b64 b, {{$b, {TILE_LAYOUT}}}; {} {acc}, a, b, {}, 1, 1{}; }}",
            instruction(columns, dtype),
            u32::from(accumulate),
            transposes(", 0, 0", dtype),
        )
    }

    /// Adds `A B` to the columns `first .. end` of `acc`, with A in the four registers from `a[at]`.
    Ptx fn multiply_values(acc: &mut Array<f32>, a: &Array<u32>, b: u32; at: usize, first: u32, end: u32, dtype: DType) {
        let (acc, a) = (vector("acc", first as usize / 2..end as usize / 2), vector("a", at..at + 4));
        let (instruction, transposes) = (instruction(end - first, dtype), transposes(", 1", dtype));
        format!("{{ .reg .b64 b; mov.b64 b, {{$b, {TILE_LAYOUT}}}; {instruction} {acc}, {a}, b, 1, 1, 1{transposes}; }}")
    }

    /// Keeps the compiler from moving uses of `acc` across the start or the end of a product.
    Ptx fn mention(acc: &mut Array<f32>; registers: usize) { format!("/* {} */", vector("acc", 0..registers)) }

    Ptx fn begin() { "wgmma.fence.sync.aligned;" }

    Ptx fn commit() { "wgmma.commit_group.sync.aligned;" }

    Ptx fn wait(; pending: u32) { format!("wgmma.wait_group.sync.aligned {pending};") }
}

/// The low word of a descriptor: the tile's place, and the distance between its panels, in chunks.
#[cube]
fn descriptor(smem: &Smem, start: u32, #[comptime] panel_size: u32) -> u32 {
    shared_address(smem, 0u32) / 16 + start + (panel_size << 16)
}

/// This warpgroup's place in the grid of rows and value columns.
#[cube]
fn warpgroup(#[comptime] warps: Warps) -> (u32, u32) {
    let index = warpgroup_index();
    (index % (warps.down / 4), index / (warps.down / 4) % warps.across)
}

#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &Smem,
    #[comptime] adds: bool,
    #[comptime] block: Block,
) {
    let (queries, keys) = comptime![(q.ty, k.ty)];
    let q = descriptor(smem, q.start + warpgroup(block.warps).0 * queries.ahead(0, WARPGROUP_ROWS), 1u32);
    let k = descriptor(smem, k.start, 1u32);
    begin();
    #[unroll]
    for step in 0..queries.chunks(queries.columns).div_ceil(2) {
        let q_at = q + (queries.ahead(step / 4, 0) + step % 4 * 2);
        let k_at = k + (keys.ahead(step / 4, 0) + step % 4 * 2);
        multiply_tiles(&mut scores.data, q_at, k_at, keys.rows, adds || step > 0, keys.dtype);
    }
    commit();
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, columns) = comptime![(v.ty, block.warps.columns)];
    let start = v.start + warpgroup(block.warps).1 * values.ahead(columns / PANEL_COLUMNS, 0);
    // Columns that are only padding stay zero.
    let columns = comptime![if block.has_values() { columns.min(values.columns) } else { columns }];
    // In fp8 the tile has been transposed: a row of it is a column's keys.
    let is_fp8 = values.dtype.is_fp8();
    let v = descriptor(smem, start, comptime![if is_fp8 { 1 } else { values.panel_size() }]);
    // ptxas wants one instruction's registers to fit an even share of the block's.
    let width = comptime![if is_fp8 {
        values.rows
    } else if block.threads() > 384 {
        128u32
    } else {
        256u32
    }];
    pin(acc);
    begin();
    #[unroll]
    for step in 0..values.chunks(values.rows) / 2 {
        #[unroll]
        for nth in 0..columns.div_ceil(width) {
            let (first, end) = (nth * width, columns.min(nth * width + width));
            let v_at = v + comptime![if is_fp8 {
                transposed_at(values, first, step)
            } else {
                values.ahead(first / PANEL_COLUMNS, 16 * step)
            }];
            multiply_values(&mut acc.data, probs, v_at, 4 * step as usize, first, end, values.dtype);
        }
    }
    commit();
}

/// Makes the compiler finish computing `tile` here.
#[cube]
pub fn pin(tile: &mut RegisterTile) {
    let registers = tile.data.len().comptime();
    mention(&mut tile.data, registers);
}

/// Waits for all products but the `pending` latest, after which `result` may be read.
#[cube]
pub fn await_products(result: &mut RegisterTile, #[comptime] pending: u32) {
    wait(pending);
    pin(result);
}
