//! The two products: 16 x 16 x 16 for warps of 16 rows, and 32 x 32 x 8 for warps of 32.

use crate::chip::amd::convert::halves;
use crate::chip::amd::values::{first_column, read_words, width};
use crate::chip::amd::{self, Mfma, mfma};
use crate::chip::block::Block;
use crate::layout::{Fragment, RegisterTile, Smem, Tile, lane, warp_column};
use cubecl::prelude::*;

/// The words of an operand in a lane.
const WORDS: u32 = 2;

#[cube]
pub fn qk(
    scores: &mut RegisterTile,
    q: &Tile,
    k: &Tile,
    smem: &Smem,
    #[comptime] adds: bool,
    #[comptime] block: Block,
) {
    amd::qk(scores, q, k, smem, adds, WORDS, block);
}

/// The first (key, column) of V at which a lane reads `width` columns.
#[cube]
fn value_read(lane: u32, #[comptime] width: u32, #[comptime] fragment: Fragment) -> (u32, u32) {
    let (size, partners) = (fragment.partner_stride, fragment.partners);
    let (partner, register) = (lane / 4 % partners, lane % size / (4 * partners) * 4 + lane % 4);
    (lane / size * 4, first_column(partner, register, width, fragment))
}

#[cube]
pub fn pv(acc: &mut RegisterTile, probs: &Array<u32>, v: &Tile, smem: &Smem, #[comptime] block: Block) {
    let (values, warps, size) = comptime![(v.ty, block.warps, block.warps.rows)];
    let op = comptime![Mfma { size, words: WORDS, dtype: values.dtype }];
    let mut rows = Array::<u32>::new(8usize);
    let mut column = Array::<u32>::new(WORDS as usize);
    #[unroll]
    for group in 0..warps.columns.div_ceil(4 * size) {
        let width = comptime![width(warps, group)];
        let (key, at) = value_read(lane(warps), width, warps.fragment);
        #[unroll]
        for step in 0..values.rows * size / 256 {
            #[unroll]
            for i in 0..4u32 {
                let chunk = v.chunk(key + i, (warp_column(warps) + 4 * group * size + at) / 8) as usize;
                let ahead = values.ahead(0, step * 256 / size) as usize;
                read_words(&mut rows, &smem.chunks, chunk + ahead, at % 8 / 2, 2 * i, width / 2);
            }
            #[unroll]
            for nth in 0..width {
                let word = nth as usize / 2;
                column[0] = halves(rows[word], rows[word + 2], nth % 2);
                column[1] = halves(rows[word + 4], rows[word + 6], nth % 2);
                mfma(&mut acc.data, &column, probs, 4 * group + nth, 0u32, WORDS * step, op);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::Tiles;
    use crate::chip::amd::{fragment, row_read, tests::*};
    use crate::layout::Swizzle;

    /// The lanes that LDS serves in one cycle of a 16-byte read are four from each of these pairs of places.
    const WIDE_GROUPS: [[u32; 2]; 8] =
        [[0, 20], [4, 16], [8, 28], [12, 24], [32, 52], [36, 48], [40, 60], [44, 56]];

    fn key_reads_are_free(tile: &Tile, size: u32) -> bool {
        (0..576 * size / 512).all(|step| {
            let byte = |lane| {
                let (row, chunk) = row_read(lane, step, size);
                16 * tile.chunk(row, chunk)
            };
            let lanes = |group: [u32; 2]| group.into_iter().flat_map(|first| first..first + 4);
            WIDE_GROUPS.iter().all(|group| fill_all_banks(lanes(*group).map(byte), 16, 32))
        })
    }

    /// Narrower reads are served in the order of the lanes, 128 bytes a cycle.
    fn value_reads_are_free(tile: &Tile, size: u32, width: u32) -> bool {
        let (fragment, together) = (fragment(Tiles { warp_rows: size, ..Tiles::LEAST }), 64 / width);
        let columns = (0..512).step_by(2 * size as usize);
        columns.flat_map(|first| (0..4).map(move |i| (first, i))).all(|(first, i)| {
            let byte = |lane| {
                let (key, column) = value_read(lane, width, fragment);
                16 * tile.chunk(key + i, (first + column) / 8) + 2 * (column % 8)
            };
            let mut cycles = (0..64).step_by(together as usize);
            cycles.all(|lane| fill_all_banks((lane..lane + together).map(byte), 2 * width, 32))
        })
    }

    #[test]
    fn no_read_of_the_main_loop_has_a_bank_conflict() {
        let tile = tile(crate::chip::gfx942::ARCHS[0].swizzle);
        for size in [16, 32] {
            assert!(key_reads_are_free(&tile, size), "K at {size}");
            assert!([2, 4].iter().all(|width| value_reads_are_free(&tile, size, *width)), "V at {size}");
        }
    }

    #[test]
    fn the_swizzle_for_64_banks_would_conflict() {
        assert!(!key_reads_are_free(&tile(Swizzle::Banks64), 32));
        assert!(!value_reads_are_free(&tile(Swizzle::Banks64), 16, 2));
    }
}
