//! What instructions cost, in cycles. `docs/cycles.md` gives the source of each figure.

use crate::code::{Class, Instruction};

/// A wave issues at most one instruction in this time, and so does each port of its SIMD.
pub const ISSUE: u64 = 4;
/// From a taken branch to the instruction at its target.
pub const TAKEN_BRANCH: u64 = 16;
/// From the end of an MFMA until anything but the next of its chain can read its result.
pub const MATRIX_DRAIN: u64 = 16;
/// From when LDS starts on an access until a wait sees it done.
pub const LDS_LATENCY: u64 = 60;
/// The accesses that can queue for LDS.
pub const LDS_QUEUE: usize = 8;
pub const SCALAR_LATENCY: u64 = 20;
/// Of a load that a cache serves.
pub const CACHED_LATENCY: u64 = 320;
/// Of a load when memory is saturated: 32 KiB on each of 256 CUs take this long at 8 TB/s and 2.4 GHz.
pub const SATURATED_LATENCY: u64 = 2500;
/// The most loads and stores that a wave can count.
pub const MAX_VMCNT: usize = 63;

/// How long an instruction keeps each unit from others.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Its own wave.
    pub wave: u64,
    pub vector: u64,
    pub matrix: u64,
    pub lds: u64,
}

impl Cost {
    pub fn of(instruction: &Instruction) -> Self {
        let nops = instruction.immediate_of("s_nop").unwrap_or(0) as u64;
        let plain = Self { wave: ISSUE * (1 + nops), ..Self::default() };
        match instruction.class {
            Class::Matrix => Self { vector: 8, matrix: ISSUE * instruction.passes(), ..plain },
            Class::Transcendental => Self { vector: 8, ..plain },
            Class::Vector if instruction.name.starts_with("v_permlane") => Self { vector: 8, ..plain },
            Class::Vector | Class::Packed => Self { vector: ISSUE, ..plain },
            // LDS moves 256 bytes a cycle, for four SIMDs of 64 lanes.
            Class::Lds(bytes) => Self { lds: u64::from(bytes).next_multiple_of(ISSUE), ..plain },
            _ => plain,
        }
    }
}
