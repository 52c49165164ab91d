//! The operands of the second product in fp8, which takes a column's keys side by side.
//!
//! It also takes four neighbouring keys from each lane, whose scores come in twos. So in both operands each 16 keys are
//! in the order 0 1 8 9, 2 3 10 11, and so on, which is what an `ldmatrix` that transposes gives for free.

use crate::chip::arch::Fp8Products;
use crate::chip::native::{native, vector};
use crate::chip::nvidia::shared_address;
use crate::layout::{Landing, RegisterTile, Smem, Tile, TileType};
use cubecl::prelude::*;

pub const PRODUCTS: Fp8Products = Fp8Products {
    // A panel is then one or two squares, each of which is transposed in place.
    suit: |tiles| [64, 128].contains(&tiles.keys) && tiles.column_warps == 1,
    values: Landing::Transposed,
    have_bank: true,
    probs: probs::expand,
};

/// The trades that a warp has in flight together.
const BATCH: u32 = 4;

native! {
    PurePtx fn round_four(a: f32, b: f32, c: f32, d: f32) -> u32 {
        "{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, $b, $a; cvt.rn.satfinite.e4m3x2.f32 h, $d, $c; mov.b32 $out, {l, h}; }"
    }

    PurePtx fn pick_bytes(low: u32, high: u32, selector: u32) -> u32 { "prmt.b32 $out, $low, $high, $selector;" }

    Ptx fn load_transposed(to: &mut Array<u32>, address: u32; at: usize) {
        format!("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {}, [$address];", vector("=to", at..at + 4))
    }

    Ptx fn store_matrices(address: u32, from: &Array<u32>) {
        format!("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$address], {};", vector("from", 0..4))
    }
}

#[cube]
fn probs(scores: &RegisterTile, #[comptime] n: usize) -> u32 {
    let (row, first) = (n % 2, n / 2 * 4);
    round_four(
        scores.get(row, first),
        scores.get(row, first + 1),
        scores.get(row, first + 2),
        scores.get(row, first + 3),
    )
}

/// Where the 32 keys of a `step` start in a transposed tile, for the columns of one square from `first`.
pub fn transposed_at(ty: TileType, first: u32, step: u32) -> u32 {
    ty.ahead(first / 128, first % ty.rows) + first % 128 / ty.rows * (ty.rows / 16) + 2 * step
}

/// A square has so many blocks of 16 x 16 bytes a `side`. In each trade a warp takes a block and its mirror image, whose
/// coordinates differ in the bits of `trade`; or in the first, two of the diagonal. This is the first coordinate of the one
/// whose rows this lane names.
#[cube]
fn coordinate(#[comptime] trade: u32, #[comptime] side: u32) -> u32 {
    let (warp, is_second, bit) =
        (UNIT_POS_X / 32 % (side / 2), UNIT_POS_X / 16 % 2, comptime![1u32 << trade.max(1).ilog2()]);
    (warp / bit * 2 * bit + warp % bit) ^ (is_second * comptime![trade.max(1)])
}

/// For a warpgroup.
#[cube]
pub fn transpose(tile: &Tile, smem: &Smem) {
    let side = comptime![tile.ty.rows / 16];
    let square = UNIT_POS_X / 32 % 4 / (side / 2) * side;
    // A lane gets two columns. Half the lanes store theirs in the other order, so that no banks conflict.
    let selector = select(UNIT_POS_X % 32 < 16, 0x6420u32, 0x7531u32);
    let (key, column) = (UNIT_POS_X % 16, UNIT_POS_X % 8 * 2 + ((UNIT_POS_X / 4) ^ (UNIT_POS_X / 8)) % 2);
    #[unroll]
    for batch in 0..comptime![tile.ty.panels * side / BATCH] {
        let ahead = comptime![16 * tile.ty.ahead(batch * BATCH / side, 0)];
        let mut loaded = Array::<u32>::new(4 * BATCH as usize);
        #[unroll]
        for n in 0..BATCH {
            let trade = (batch * BATCH + n) % side;
            let from =
                tile.chunk(16 * coordinate(trade, side) + key, square + (coordinate(trade, side) ^ trade));
            load_transposed(&mut loaded, shared_address(smem, from) + ahead, 4 * n as usize);
        }
        #[unroll]
        for n in 0..BATCH {
            let trade = (batch * BATCH + n) % side;
            let mut words = Array::<u32>::new(4usize);
            #[unroll]
            for i in 0..4usize {
                let first = 4 * n as usize + i / 2 * 2;
                words[i] = pick_bytes(loaded[first], loaded[first + 1], selector ^ (i as u32 % 2 * 0x1111));
            }
            let to =
                tile.chunk(16 * (coordinate(trade, side) ^ trade) + column, square + coordinate(trade, side));
            store_matrices(shared_address(smem, to) + ahead, &words);
        }
    }
}
