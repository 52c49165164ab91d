//! Between a lane's runs of a row, as products have them, and eight neighbouring columns, as memory wants them.

use crate::chip::{self, Block};
use crate::layout::{Smem, Warps, part};
use cubecl::prelude::*;

/// Trades eight values among partners, as in a transposition. Doing it again undoes it.
#[cube]
pub fn regroup(words: &mut Array<u32>, smem: &mut Smem, #[comptime] block: Block) {
    let (warps, fragment) = (block.warps, block.warps.fragment);
    let runs = 8 / fragment.run as u32;
    let run_words = words.len().comptime() / runs as usize;
    #[unroll]
    for level in 0..runs.ilog2() {
        let upper = (part(warps) >> level) & 1 == 1;
        let distance = run_words << level;
        #[unroll]
        for i in 0..words.len() {
            if i & distance == 0 {
                let given = select(upper, words[i], words[i + distance]);
                let taken = chip::exchange(given, fragment.partner_stride << level, smem, block.arch);
                words[i] = select(upper, taken, words[i]);
                words[i + distance] = select(upper, words[i + distance], taken);
            }
        }
    }
}

/// Which eight of its warp's columns a lane's `group`th eight values are traded for.
#[cube]
pub fn own_eight(group: u32, #[comptime] warps: Warps) -> u32 {
    let (runs, partners) = (8 / warps.fragment.run as u32, warps.fragment.partners);
    part(warps) % runs * (partners / runs) + part(warps) / runs + group * partners
}
