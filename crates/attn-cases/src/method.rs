//! How every program times a workload, so that their figures compare.

use serde::Serialize;
use std::time::{Duration, Instant};

/// The fewest launches that are timed together.
pub const LEAST_LAUNCHES: usize = 4;
/// The relative error of bf16 attention is about 2e-3.
pub const TOLERANCE: f64 = 5e-3;
/// With products in fp8 it is about 3e-2.
pub const FP8_TOLERANCE: f64 = 5e-2;

/// How a burst of samples is taken.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pace {
    /// The seconds of samples that do not count. There is always one, which tells how long a sample takes.
    pub warm_up_s: f64,
    /// The seconds of the pause that follows.
    pub rest_s: f64,
    /// The seconds that the samples that count should take together.
    pub burst_s: f64,
    /// The fewest of those.
    pub least_samples: usize,
    /// The most.
    pub most_samples: usize,
}

impl Pace {
    /// A GPU's clock follows its power, so a burst is short and starts from rest.
    pub const GPU: Self =
        Self { warm_up_s: 0.0, rest_s: 0.1, burst_s: 0.06, least_samples: 7, most_samples: 100 };
    /// After a pause, threads take about 20 ms to reach their speed.
    pub const CPU: Self =
        Self { warm_up_s: 0.05, rest_s: 0.0, burst_s: 0.0, least_samples: 3, most_samples: 3 };

    /// The median of a burst. `sample` gives the seconds of each of so many samples.
    pub fn burst<E>(&self, mut sample: impl FnMut(usize) -> Result<Vec<f64>, E>) -> Result<f64, E> {
        let start = Instant::now();
        let mut seconds = median(sample(1)?);
        while start.elapsed().as_secs_f64() < self.warm_up_s {
            seconds = median(sample(1)?);
        }
        std::thread::sleep(Duration::from_secs_f64(self.rest_s));
        sample(((self.burst_s / seconds) as usize).clamp(self.least_samples, self.most_samples)).map(median)
    }
}

/// The median of each of `sides`, which take turns for `rounds`, so that a drift in speed favours none.
pub fn alternate<S, E>(
    rounds: usize,
    sides: &[S],
    mut burst: impl FnMut(&S) -> Result<f64, E>,
) -> Result<Vec<f64>, E> {
    let mut times = vec![Vec::new(); sides.len()];
    for _ in 0..rounds {
        for (side, times) in sides.iter().zip(&mut times) {
            times.push(burst(side)?);
        }
    }
    Ok(times.into_iter().map(median).collect())
}

/// The median of one side that has no rival.
pub fn repeat<E>(rounds: usize, mut burst: impl FnMut() -> Result<f64, E>) -> Result<f64, E> {
    Ok(alternate(rounds, &[()], |()| burst())?[0])
}

/// The middle sample, or the greater of the middle two.
pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_fills_its_time_within_its_counts() {
        for (seconds, expected) in [(0.0, 100), (0.0029, 20), (1.0, 7)] {
            let mut counts = Vec::new();
            let time = Pace { rest_s: 0.0, ..Pace::GPU }.burst(|count| {
                counts.push(count);
                Ok::<_, ()>(Vec::from_iter((0..count).map(|i| seconds + i as f64)))
            });
            assert_eq!((counts, time), (vec![1, expected], Ok(seconds + (expected / 2) as f64)));
        }
    }

    #[test]
    fn sides_take_turns() {
        let mut turn = 0.0;
        let times = alternate(3, &[100.0, 200.0], |side| {
            turn += 1.0;
            Ok::<_, ()>(side + turn)
        });
        assert_eq!(times, Ok(vec![103.0, 204.0]));
    }
}
