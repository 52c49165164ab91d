//! Which element of a tile each lane reads for an MFMA of `size` x `size` x `512 / size`.
//!
//! Both products are computed transposed, so a lane's scores are already the operand that the second needs.

use crate::arch::Fragment;
use cubecl::prelude::*;

/// A lane holds one row, in runs of four columns.
pub fn fragment(size: u32) -> Fragment {
    Fragment { lanes: 64, rows: 1, run: 4, partners: 64 / size, partner_stride: size }
}

/// The 64 banks hold two rows of a panel. This order of the eight pairs of rows spreads every read below,
/// at both sizes, over all of them.
#[cube]
pub fn swizzle(row: u32) -> u32 {
    let (low, middle, high) = (row / 2 % 2, row / 4 % 2, row / 8 % 2);
    low * 4 + (middle ^ high) * 2 + high
}

/// The (row, chunk) of Q or K that a lane reads whole, at a `step` along the head.
#[cube]
pub fn row_read(lane: u32, #[comptime] step: u32, #[comptime] size: u32) -> (u32, u32) {
    (lane % size, lane / size + step * (64 / size))
}

/// The (key, column) of V from which a lane names four elements, in a transposed read of a `block` of columns.
///
/// A lane's eight weights are two runs of four keys, so an operand takes two consecutive reads.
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
    use crate::arch::{Arch, tile::chunk_at};
    use crate::blueprint::Stages;
    use attn_spec::DType;
    use std::collections::HashSet;

    /// The lanes that LDS serves in one cycle of a 16-byte read. Lanes from 32 repeat the pattern.
    const WIDE_GROUPS: [[u32; 16]; 2] = [
        [0, 1, 2, 3, 12, 13, 14, 15, 20, 21, 22, 23, 24, 25, 26, 27],
        [4, 5, 6, 7, 8, 9, 10, 11, 16, 17, 18, 19, 28, 29, 30, 31],
    ];

    fn tile(arch: Arch) -> Stages {
        Stages {
            arch,
            first: 0,
            count: 1,
            rows: 256,
            panels: 9,
            filled: 72,
            stored: crate::Format::new(DType::BF16),
            dtype: DType::BF16,
            expands_late: false,
            lands_packed: false,
        }
    }

    /// Whether reads of `width` bytes at these places touch each of the 64 banks exactly once.
    fn fill_all_banks(bytes: impl Iterator<Item = u32>, width: u32) -> bool {
        bytes
            .flat_map(|byte| (0..width / 4).map(move |word| (byte / 4 + word) % 64))
            .collect::<HashSet<_>>()
            .len()
            == 64
    }

    fn row_reads_are_free(tile: Stages, size: u32) -> bool {
        let places = (0..256)
            .step_by(size as usize)
            .flat_map(|first| (0..576 * size / 512).map(move |step| (first, step)));
        places.into_iter().all(|(first, step)| {
            let byte = |lane| {
                let (row, chunk) = row_read(lane, step, size);
                16 * chunk_at(0, first + row, chunk, tile)
            };
            [0, 32].iter().all(|half| {
                WIDE_GROUPS.iter().all(|group| fill_all_banks(group.iter().map(|lane| byte(half + lane)), 16))
            })
        })
    }

    /// An 8-byte read is served half a wave at a time.
    fn transposed_reads_are_free(tile: Stages, size: u32) -> bool {
        (0..size).flat_map(|read| (0..512 / size).map(move |block| (read, block))).all(|(read, block)| {
            let byte = |lane| {
                let (key, column) = transposed_read(lane, read, block, size);
                16 * chunk_at(0, key, column / 8, tile) + 2 * (column % 8)
            };
            fill_all_banks((0..32).map(byte), 8) && fill_all_banks((32..64).map(byte), 8)
        })
    }

    #[test]
    fn no_read_of_the_main_loop_has_a_bank_conflict() {
        for size in [16, 32] {
            assert!(row_reads_are_free(tile(Arch::Gfx950), size), "Q and K at {size}");
            assert!(transposed_reads_are_free(tile(Arch::Gfx950), size), "V at {size}");
        }
    }

    #[test]
    fn the_swizzle_for_32_banks_would_conflict() {
        assert!(!row_reads_are_free(tile(Arch::Sm80), 32));
        assert!(!transposed_reads_are_free(tile(Arch::Sm80), 32));
    }
}
