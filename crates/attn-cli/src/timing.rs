//! Times launches by replaying them as a graph.

use anyhow::{Context, Result};
use attn_cases::method::{BURST, REST, median};
use cubecl::client::{Client, Graph};
use cubecl::future::block_on;

/// Launches, captured while the buffers that they use are borrowed.
pub struct Timer<'a> {
    client: &'a Client,
    graph: Graph,
}

impl<'a> Timer<'a> {
    pub fn new(client: &'a Client, launch: &'a dyn Fn() -> attn_launch::Result<()>) -> Result<Self> {
        client.graph_prepare()?;
        launch()?;
        block_on(client.sync())?;
        client.start_capture()?;
        let launched = launch();
        let graph = client.stop_capture()?;
        launched?;
        Ok(Self { client, graph })
    }

    /// The median seconds of `count` replays, after one that is not timed.
    pub fn replay(&self, count: usize) -> Result<f64> {
        // SAFETY: the closure that owns the captured buffers is still borrowed, and this thread's stream is theirs.
        let replay = || unsafe { self.graph.replay() };
        replay()?;
        let mut windows = Vec::new();
        for _ in 0..count {
            let window = self.client.profile_start()?;
            replay()?;
            windows.push(self.client.profile_end(window)?);
        }
        let ticks = windows
            .into_iter()
            .map(|window| block_on(window.resolve()).context("the GPU gave no timestamps"));
        ticks.map(|ticks| Ok(ticks?.duration().as_secs_f64())).collect::<Result<_>>().map(median)
    }

    /// The median seconds of a replay, in a burst from a rested GPU.
    pub fn burst(&self) -> Result<f64> {
        let count = (BURST.as_secs_f64() / self.replay(1)?) as usize;
        std::thread::sleep(REST);
        self.replay(count.clamp(7, 100))
    }
}
