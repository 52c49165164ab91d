//! Times launches by replaying them as a graph.

use anyhow::{Context, Result};
use attn_cases::method::{BURST, REST, median};
use cubecl::client::Client;
use cubecl::future::block_on;
use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use std::sync::Arc;

type Launch<'a> = &'a dyn Fn() -> attn_launch::Result<()>;

/// Launches, captured while the buffers that they use are borrowed. It gives the seconds of each of a number of
/// replays, after one that is not timed.
pub struct Timer<'a>(Box<dyn Fn(usize) -> Result<Vec<f64>> + 'a>);

impl Timer<'_> {
    /// The median seconds of a replay, in a burst from a rested GPU.
    pub fn burst(&self) -> Result<f64> {
        let count = (BURST.as_secs_f64() / median(self.0(1)?)) as usize;
        std::thread::sleep(REST);
        self.0(count.clamp(7, 100)).map(median)
    }
}

/// What a GPU's launches are queued on.
pub trait Queue {
    fn wait(&self) -> Result<()>;
    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>>;
}

impl Queue for Client {
    fn wait(&self) -> Result<()> {
        Ok(block_on(self.sync())?)
    }

    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>> {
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

impl Queue for Arc<CudaStream> {
    fn wait(&self) -> Result<()> {
        Ok(self.synchronize()?)
    }

    fn capture<'a>(&'a self, launch: Launch<'a>) -> Result<Timer<'a>> {
        launch()?;
        self.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let launched = launch();
        let graph =
            self.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
        launched?;
        let graph = graph.context("nothing was captured")?;
        Ok(Timer(Box::new(move |count| {
            let mark = || self.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
            graph.launch()?;
            let mut windows = Vec::new();
            for _ in 0..count {
                let start = mark()?;
                graph.launch()?;
                windows.push((start, mark()?));
            }
            windows.iter().map(|(start, end)| Ok(f64::from(start.elapsed_ms(end)?) / 1e3)).collect()
        })))
    }
}
