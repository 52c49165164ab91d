//! A stream as a user would make one, with the vendor's own calls.

use attn_launch::{Driver, Target};
use cubecl_hip_sys as hip;
use cudarc::driver::{CudaContext, CudaStream, sys as cuda};
use std::ptr::null_mut;
use std::sync::Arc;

pub fn is_amd(target: Target) -> bool {
    matches!(target, Target::Gfx950 | Target::Gfx942 | Target::Rdna)
}

pub enum Stream {
    Cuda(Arc<CudaStream>),
    Hip(hip::hipStream_t),
}

impl Stream {
    pub fn new(target: Target) -> Self {
        if !is_amd(target) {
            return Self::Cuda(CudaContext::new(0).unwrap().new_stream().unwrap());
        }
        let mut stream = null_mut();
        // SAFETY: the handle outlives the call.
        assert_eq!(unsafe { hip::hipStreamCreateWithFlags(&mut stream, 1) }, 0);
        Self::Hip(stream)
    }

    pub fn driver(&self) -> Driver {
        let driver = match self {
            Self::Cuda(stream) => Driver::from_cudarc(stream.clone()),
            // SAFETY: the stream is never destroyed.
            Self::Hip(stream) => unsafe { Driver::from_hip(stream.cast()) },
        };
        driver.unwrap()
    }

    /// Captures `calls` as a user would, and gives what replays them.
    pub fn capture(&self, calls: impl FnOnce()) -> Box<dyn Fn()> {
        match *self {
            Self::Cuda(ref stream) => {
                stream.begin_capture(cuda::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
                calls();
                let flags = cuda::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
                let graph = stream.end_capture(flags).unwrap().unwrap();
                Box::new(move || graph.launch().unwrap())
            }
            // SAFETY: each handle comes from the call before, and none is ever destroyed.
            Self::Hip(stream) => unsafe {
                let (mut graph, mut executable) = (null_mut(), null_mut());
                assert_eq!(hip::hipStreamBeginCapture(stream, 1), 0);
                calls();
                assert_eq!(hip::hipStreamEndCapture(stream, &mut graph), 0);
                assert_eq!(hip::hipGraphInstantiate(&mut executable, graph, null_mut(), null_mut(), 0), 0);
                Box::new(move || assert_eq!(hip::hipGraphLaunch(executable, stream), 0))
            },
        }
    }
}
