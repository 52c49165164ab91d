//! What every program that times a workload must agree on, so that their figures compare.

use std::time::Duration;

/// How long a burst of launches lasts.
pub const BURST: Duration = Duration::from_millis(60);
/// The pause before a burst.
pub const REST: Duration = Duration::from_millis(100);
/// The fewest launches that are timed together.
pub const LEAST_LAUNCHES: usize = 4;
/// The relative error of bf16 attention is about 2e-3.
pub const TOLERANCE: f64 = 5e-3;

/// The middle sample, or the greater of the middle two.
pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
