//! Times launches by replaying them as a graph.

use anyhow::{Context, Result, ensure};
use attn_cases::method::Pace;
use attn_launch::OwnStream;
use cubecl::client::Client;
use cubecl::future::block_on;

type Launch<'a> = &'a dyn Fn() -> attn_launch::Result<()>;

/// Launches, captured while the buffers that they use are borrowed. It gives the seconds of each of a number of
/// replays, after one that is not timed.
pub struct Timer<'a>(Box<dyn Fn(usize) -> Result<Vec<f64>> + 'a>);

impl Timer<'_> {
    /// The median seconds of a replay, in a burst from a rested GPU.
    pub fn burst(&self) -> Result<f64> {
        Pace::GPU.burst(&self.0)
    }
}

/// What a GPU's launches are queued on.
pub trait Queue {
    fn wait(&self) -> Result<()>;
    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>>;
}

/// On NVIDIA a client reads its events with a function that older drivers lack, and would panic.
fn require_timestamps(client: &Client) -> Result<()> {
    if client.properties().identity.fingerprint.starts_with("ptx_") {
        let mut version = 0;
        // SAFETY: the client has opened the driver, and the number outlives the call.
        unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) }.result()?;
        ensure!(version >= 12080, "timing with --client needs a driver for CUDA 12.8 or later");
    }
    Ok(())
}

impl Queue for Client {
    fn wait(&self) -> Result<()> {
        Ok(block_on(self.sync())?)
    }

    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>> {
        require_timestamps(self)?;
        self.graph_prepare()?;
        launch()?;
        self.wait()?;
        self.start_capture()?;
        let launched = launch();
        let graph = self.stop_capture()?;
        launched?;
        Ok(Timer(Box::new(move |count| {
            // SAFETY: the closure that owns the captured buffers is still borrowed, and this thread's stream is theirs.
            let replay = || unsafe { graph.replay() };
            replay()?;
            let mut windows = Vec::new();
            for _ in 0..count {
                let window = self.profile_start()?;
                replay()?;
                windows.push(self.profile_end(window)?);
            }
            let ticks = windows
                .into_iter()
                .map(|window| block_on(window.resolve()).context("the GPU gave no timestamps"));
            ticks.map(|ticks| Ok(ticks?.duration().as_secs_f64())).collect()
        })))
    }
}

impl Queue for OwnStream {
    fn wait(&self) -> Result<()> {
        Ok(Self::wait(self)?)
    }

    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>> {
        launch()?;
        let graph = Self::capture(self, launch)?;
        // SAFETY: the closure that borrows the captured buffers and their driver is itself still borrowed.
        Ok(Timer(Box::new(move |count| Ok(unsafe { graph.time(count) }?))))
    }
}
