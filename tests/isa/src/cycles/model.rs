//! The figures of a kernel on a CU.

use super::costs::{CACHED_LATENCY, SATURATED_LATENCY};
use super::roles::{self, Role};
use super::simd;
use super::stall::Stall;
use super::wave::Issue;
use crate::code::Listing;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

const SIMDS: u32 = 4;

/// What a block must do for one tile.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
    /// The stored keys and values.
    pub bytes: u32,
    /// The multiplications of both products.
    pub products: u32,
}

/// What the machine code does not say about how it is launched.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The blocks on a CU.
    pub blocks: u32,
    /// The waves of each.
    pub waves: u32,
    /// This tells how often the loop is unrolled. Without it, a trip is a tile.
    pub tile: Option<Work>,
    /// The barriers by which the second half of a block's waves runs behind, if the code is not to decide.
    pub lag: Option<usize>,
}

/// A kernel's main loop in its steady state.
#[derive(Clone, Debug)]
pub struct Model {
    /// The waves of one SIMD, and when each issued its instructions.
    pub waves: Vec<(Role, Vec<Issue>)>,
    /// The tiles in a trip round the loop.
    pub tiles: u32,
    /// The cycles in which each block of the CU gets through one tile.
    pub cycles: f64,
    /// The share of time in which the CU's matrix units work.
    pub mfma_use: f64,
    /// The cycles of a tile in which a working SIMD's matrix unit is idle, by cause, the largest first.
    pub stalls: Vec<(Stall, f64)>,
    /// The mean of the CU's outstanding global loads, when memory is saturated.
    pub bytes_in_flight: f64,
    /// Their peak.
    pub peak_in_flight: f64,
}

impl Model {
    /// Finds the main loop and runs it.
    pub fn new(listing: &Listing, launch: Launch) -> Result<Self> {
        let Launch { blocks, waves, tile, lag } = launch;
        ensure!((1..=32).contains(&blocks.saturating_mul(waves)), "a CU holds from 1 to 32 waves");
        let mut halves = roles::find(listing)?;
        if let Some(lag) = lag {
            (halves[0].lag, halves[1].lag) = (0, lag);
        }
        // A CU deals waves to its SIMDs in turn. These are those of the first.
        let resident: Vec<_> = (0..blocks * waves)
            .step_by(SIMDS as usize)
            .map(|n| (&halves[usize::from(2 * (n % waves) >= waves)], (n / waves) as usize))
            .collect();
        let [cached, saturated] =
            [CACHED_LATENCY, SATURATED_LATENCY].map(|latency| simd::run(&resident, latency));

        // Either count may be too high: waves can repeat each other's products, and lanes can sit out a load.
        let (loaded, products) = (waves * halves[0].bytes_loaded(), waves * halves[0].products());
        let tiles = tile.map_or(1, |tile| (loaded / tile.bytes).min(products / tile.products)).max(1);
        let active = tile.map_or(1.0, |tile| (f64::from(tiles * tile.bytes) / f64::from(loaded)).min(1.0));
        let mut stalls: Vec<_> =
            cached.idle.iter().map(|(cause, idle)| (*cause, idle / f64::from(tiles))).collect();
        stalls.sort_by(|a, b| b.1.total_cmp(&a.1));
        let all_waves = f64::from(blocks * waves);
        let filled = all_waves / (f64::from(SIMDS) * resident.len() as f64);
        Ok(Self {
            tiles,
            cycles: cached.cycles / f64::from(tiles),
            mfma_use: filled * (1.0 - cached.idle.values().sum::<f64>() / cached.cycles),
            stalls,
            bytes_in_flight: active * all_waves * saturated.bytes_in_flight.0,
            peak_in_flight: active * all_waves * saturated.bytes_in_flight.1,
            waves: resident.iter().map(|wave| wave.0.clone()).zip(cached.issues).collect(),
        })
    }
}
