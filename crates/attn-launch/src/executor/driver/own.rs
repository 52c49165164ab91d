//! A stream for a program that has none, and graphs to time on it. Public for the command only.

use super::library::Library;
use super::stream::Stream;
use super::{Driver, cuda, hip};
use attn_spec::Result;
use std::ffi::c_void;
use std::sync::Arc;

// CUDA and HIP give these the same values.
const NON_BLOCKING: u32 = 1;
const CAPTURE_THREAD_LOCAL: u32 = 1;

functions! {
    struct Calls {
        fn create_stream(stream: &mut usize, flags: u32) = cuStreamCreate | hipStreamCreateWithFlags;
        fn begin_capture(stream: usize, mode: u32) = cuStreamBeginCapture_v2 | hipStreamBeginCapture;
        fn end_capture(stream: usize, graph: &mut usize) = cuStreamEndCapture | hipStreamEndCapture;
        fn destroy_graph(graph: usize) = cuGraphDestroy | hipGraphDestroy;
        fn instantiate(
            executable: &mut usize, graph: usize, flags: u64
        ) = cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags;
        fn replay(executable: usize, stream: usize) = cuGraphLaunch | hipGraphLaunch;
        fn destroy_executable(executable: usize) = cuGraphExecDestroy | hipGraphExecDestroy;
        fn create_event(event: &mut usize, flags: u32) = cuEventCreate | hipEventCreateWithFlags;
        fn record(event: usize, stream: usize) = cuEventRecord | hipEventRecord;
        fn elapsed(
            milliseconds: &mut f32, start: usize, end: usize
        ) = cuEventElapsedTime_v2 | cuEventElapsedTime | hipEventElapsedTime;
        fn destroy_event(event: usize) = cuEventDestroy_v2 | hipEventDestroy;
    }
}

/// A stream that lasts as long as the process. Opening one makes its GPU the thread's current one.
pub struct OwnStream {
    calls: Box<Calls>,
    stream: Arc<Stream>,
}

/// A graph or an event, and the call that destroys it.
struct Handle<'a>(usize, &'a OwnStream, unsafe fn(&Calls, usize) -> Result<()>);

impl Drop for Handle<'_> {
    fn drop(&mut self) {
        let Self(handle, OwnStream { calls, stream }, destroy) = *self;
        // SAFETY: the handle is ours, and the driver keeps what the stream still needs of it.
        drop(stream.with(|_| unsafe { destroy(calls, handle) }));
    }
}

/// Captured launches.
pub struct Graph<'a> {
    executable: Handle<'a>,
    _captured: Handle<'a>,
}

impl OwnStream {
    /// Whether there is a CUDA driver.
    pub fn has_cuda() -> bool {
        cuda::LIBRARY.open().is_ok()
    }

    /// Whether there is a HIP runtime.
    pub fn has_hip() -> bool {
        hip::LIBRARY.open().is_ok()
    }

    /// A stream on the NVIDIA GPU numbered `index`, and a driver on it.
    pub fn cuda(index: usize) -> Result<(Driver, Self)> {
        cuda::select(index).and_then(|()| Self::open(&cuda::LIBRARY, Driver::from_cuda))
    }

    /// The same on an AMD GPU.
    pub fn hip(index: usize) -> Result<(Driver, Self)> {
        hip::select(index).and_then(|()| Self::open(&hip::LIBRARY, Driver::from_hip))
    }

    fn open(
        library: &'static Library,
        driver: unsafe fn(*mut c_void) -> Result<Driver>,
    ) -> Result<(Driver, Self)> {
        let (calls, mut handle) = (Box::new(Calls::new(library.open()?)), 0);
        // SAFETY: neither the stream nor its context is ever destroyed.
        let driver =
            unsafe { calls.create_stream(&mut handle, NON_BLOCKING).and_then(|()| driver(handle as _)) }?;
        let stream = driver.stream.clone();
        Ok((driver, Self { calls, stream }))
    }

    /// Waits for all that is queued.
    pub fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    /// Captures what `launch` queues.
    pub fn capture(&self, launch: impl FnOnce() -> Result<()>) -> Result<Graph<'_>> {
        let (calls, mut graph, mut executable) = (&self.calls, 0, 0);
        // SAFETY: the stream is alive, and the graph comes from the call before.
        self.stream.with(|stream| unsafe {
            calls.begin_capture(stream, CAPTURE_THREAD_LOCAL)?;
            let (launched, ended) = (launch(), calls.end_capture(stream, &mut graph));
            let captured = ended.map(|()| Handle(graph, self, Calls::destroy_graph));
            let _captured = launched.and(captured)?;
            calls.instantiate(&mut executable, graph, 0)?;
            Ok(Graph { executable: Handle(executable, self, Calls::destroy_executable), _captured })
        })
    }
}

impl Graph<'_> {
    /// The seconds of each of `count` replays, after one that is not timed.
    ///
    /// # Safety
    ///
    /// The captured launches' buffers and driver must still be alive.
    pub unsafe fn time(&self, count: usize) -> Result<Vec<f64>> {
        let Handle(executable, own @ OwnStream { calls, .. }, _) = self.executable;
        // SAFETY: the caller vouches for what the graph uses, and the events are read once the stream has passed them.
        own.stream.with(|stream| unsafe {
            let mark = || {
                let mut event = 0;
                calls.create_event(&mut event, 0)?;
                let event = Handle(event, own, Calls::destroy_event);
                calls.record(event.0, stream).map(|()| event)
            };
            let window = |_| Ok((mark()?, calls.replay(executable, stream).and_then(|()| mark())?));
            calls.replay(executable, stream)?;
            let windows = (0..count).map(window).collect::<Result<Vec<_>>>()?;
            own.wait()?;
            let seconds = |(start, end): &(Handle, Handle)| {
                let mut milliseconds = 0.0;
                calls.elapsed(&mut milliseconds, start.0, end.0).map(|()| f64::from(milliseconds) / 1e3)
            };
            windows.iter().map(seconds).collect()
        })
    }
}
