//! Times launches by replaying them as a graph.

use anyhow::{Context, Result};
use cubecl::client::{Client, Graph};
use cubecl::future::block_on;
use std::time::Duration;

const BURST: Duration = Duration::from_millis(60);
const REST: Duration = Duration::from_millis(100);

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The seconds that each of `count` replays takes, after one that is not timed.
fn replay(client: &Client, graph: &Graph, count: usize) -> Result<Vec<f64>> {
    // SAFETY: `time` borrows the closure that owns the captured buffers, and uses this thread's stream alone.
    let replay = || unsafe { graph.replay() };
    replay()?;
    let mut windows = Vec::new();
    for _ in 0..count {
        let window = client.profile_start()?;
        replay()?;
        windows.push(client.profile_end(window)?);
    }
    let ticks =
        windows.into_iter().map(|window| block_on(window.resolve()).context("the GPU gave no timestamps"));
    ticks.map(|ticks| Ok(ticks?.duration().as_secs_f64())).collect()
}

/// The seconds that `launch`'s work takes: the median over `rounds` bursts, each from a rested GPU.
pub fn time(client: &Client, rounds: usize, launch: &impl Fn() -> attn_launch::Result<()>) -> Result<f64> {
    client.graph_prepare()?;
    launch()?;
    block_on(client.sync())?;
    client.start_capture()?;
    let launched = launch();
    let graph = client.stop_capture()?;
    launched?;

    let count = (BURST.as_secs_f64() / replay(client, &graph, 1)?[0]) as usize;
    let burst = |_| {
        std::thread::sleep(REST);
        replay(client, &graph, count.clamp(7, 100)).map(median)
    };
    Ok(median((0..rounds).map(burst).collect::<Result<_>>()?))
}
