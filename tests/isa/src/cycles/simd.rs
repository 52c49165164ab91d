//! Running the waves of one SIMD. The other three are taken to do the same at the same time.

use super::costs::ISSUE;
use super::roles::Role;
use super::stall::Stall;
use super::wave::{Issue, Units, Wave};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// The trips before counting starts, and those counted. Waves of different blocks drift, so it takes many.
const WARM_UP: f64 = 8.0;
const COUNTED: f64 = 96.0;

/// Averages over the steady state.
pub struct Run {
    /// In which every wave makes one trip.
    pub cycles: f64,
    /// The cycles of those in which the matrix unit is idle, by cause.
    pub idle: BTreeMap<Stall, f64>,
    /// Of one wave: the mean, and the peak of the waves' mean.
    pub bytes_in_flight: (f64, f64),
    /// Each wave's instructions, from the start.
    pub issues: Vec<Vec<Issue>>,
}

fn release_barriers(waves: &mut [Wave]) {
    for n in 0..waves.len() {
        let mut peers = waves.iter().filter(|peer| peer.block == waves[n].block);
        if peers.all(|peer| peer.barriers >= waves[n].barriers) {
            waves[n].is_held = false;
        }
    }
}

/// Runs waves, each with its role and block, with global memory answering after `latency`.
pub fn run(roles: &[(&Role, usize)], latency: u64) -> Run {
    let mut waves: Vec<_> = roles.iter().map(|(role, block)| Wave::new(role, *block)).collect();
    let count = waves.len() as f64;
    let trips = |waves: &[Wave]| waves.iter().map(Wave::trips).sum::<f64>() / count;
    let (mut units, mut now, mut order) = (Units::default(), 0, Vec::from_iter(0..waves.len()));
    let (mut steps, mut idle, mut bytes, mut peak) = (0.0, BTreeMap::new(), 0.0, 0.0f64);
    while trips(&waves) < WARM_UP + COUNTED {
        // Among equals, the oldest wave goes first.
        order.sort_by_key(|n| (Reverse(waves[*n].priority), *n));
        order.iter().for_each(|n| waves[*n].step(&mut units, now, latency));
        release_barriers(&mut waves);
        if trips(&waves) >= WARM_UP {
            let in_flight = f64::from(waves.iter().map(Wave::bytes_in_flight).sum::<u32>()) / count;
            (steps, bytes, peak) = (steps + 1.0, bytes + in_flight, peak.max(in_flight));
            if units.matrix <= now {
                let causes =
                    waves.iter().map(|wave| wave.state).chain((units.vector > now).then_some(Stall::Vector));
                *idle.entry(causes.min().unwrap_or(Stall::Barrier)).or_default() += ISSUE as f64 / COUNTED;
            }
        }
        now += ISSUE;
    }
    Run {
        cycles: steps * ISSUE as f64 / COUNTED,
        idle,
        bytes_in_flight: (bytes / steps, peak),
        issues: waves.into_iter().map(|wave| wave.issues).collect(),
    }
}
