//! Which element of V each lane reads for an MFMA of `size` x `size` x `512 / size`.

use cubecl::prelude::*;

/// The (key, column) of V from which a lane names four elements, in a transposed read of a `block` of columns.
///
/// A lane's eight probabilities are two runs of four keys, so an operand takes two consecutive reads.
#[cube]
pub fn transposed_read(
    lane: u32,
    #[comptime] read: u32,
    #[comptime] block: u32,
    #[comptime] size: u32,
) -> (u32, u32) {
    let key = lane / size * 4 + lane % 16 / 4 + read * (256 / size);
    (key, lane % size / 16 * 16 + lane % 4 * 4 + block * size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chip::amd::{row_read, tests::*};
    use crate::layout::{Swizzle, Tile};

    /// The lanes that LDS serves in one cycle of a 16-byte read. Lanes from 32 repeat the pattern.
    const WIDE_GROUPS: [[u32; 16]; 2] = [
        [0, 1, 2, 3, 12, 13, 14, 15, 20, 21, 22, 23, 24, 25, 26, 27],
        [4, 5, 6, 7, 8, 9, 10, 11, 16, 17, 18, 19, 28, 29, 30, 31],
    ];

    fn row_reads_are_free(tile: Tile, size: u32) -> bool {
        let places = (0..256)
            .step_by(size as usize)
            .flat_map(|first| (0..576 * size / 512).map(move |step| (first, step)));
        places.into_iter().all(|(first, step)| {
            let byte = |lane| {
                let (row, chunk) = row_read(lane, step, size);
                16 * tile.chunk(first + row, chunk)
            };
            [0, 32].iter().all(|half| {
                WIDE_GROUPS
                    .iter()
                    .all(|group| fill_all_banks(group.iter().map(|lane| byte(half + lane)), 16, 64))
            })
        })
    }

    /// An 8-byte read is served half a wave at a time.
    fn transposed_reads_are_free(tile: Tile, size: u32) -> bool {
        (0..size).flat_map(|read| (0..512 / size).map(move |block| (read, block))).all(|(read, block)| {
            let byte = |lane| {
                let (key, column) = transposed_read(lane, read, block, size);
                16 * tile.chunk(key, column / 8) + 2 * (column % 8)
            };
            fill_all_banks((0..32).map(byte), 8, 64) && fill_all_banks((32..64).map(byte), 8, 64)
        })
    }

    #[test]
    fn no_read_of_the_main_loop_has_a_bank_conflict() {
        for size in [16, 32] {
            assert!(row_reads_are_free(tile(Swizzle::Banks64), size), "Q and K at {size}");
            assert!(transposed_reads_are_free(tile(Swizzle::Banks64), size), "V at {size}");
        }
    }

    #[test]
    fn the_swizzle_for_32_banks_would_conflict() {
        assert!(!row_reads_are_free(tile(Swizzle::Banks32), 32));
        assert!(!transposed_reads_are_free(tile(Swizzle::Banks32), 32));
    }
}
