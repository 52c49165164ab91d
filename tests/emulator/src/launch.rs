//! Launching kernels, at once or from a graph. A graph holds launches and nothing else.

use crate::SUCCESS;
use crate::program::{Code, Function};
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

const ILLEGAL_STATE: i32 = 401;

pub struct Launch {
    function: &'static Function,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    /// A copy of each.
    arguments: Vec<Vec<usize>>,
}

type Graph = Vec<Launch>;

/// The streams that are capturing, and what they have so far. The lock also keeps kernels one at a time.
fn captures() -> MutexGuard<'static, Vec<(usize, Graph)>> {
    static CAPTURES: Mutex<Vec<(usize, Graph)>> = Mutex::new(Vec::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn is_capturing(stream: usize) -> bool {
    captures().iter().any(|capture| capture.0 == stream)
}

impl Launch {
    /// The caller holds the lock, which guards the kernel's globals, and the addresses are still valid.
    unsafe fn run(&self) {
        let arguments = Vec::from_iter(self.arguments.iter().map(|words| words.as_ptr().cast_mut().cast()));
        // SAFETY: these are the arguments that the kernel was launched with.
        unsafe {
            match &self.function.code {
                Code::Host(entry) => entry(&self.grid, self.threads, self.shared_bytes, arguments.as_ptr()),
                Code::Machine(kernel) => {
                    let mut kernel = kernel.lock().unwrap_or_else(PoisonError::into_inner);
                    let mut addresses = Vec::from_iter(self.arguments.iter().map(|words| words[0]));
                    if kernel.is_by_value {
                        addresses[arguments.len() - 1] = arguments[arguments.len() - 1] as usize;
                    }
                    kernel.run(self.grid, self.threads, self.shared_bytes, &addresses);
                }
            }
        }
    }
}

/// `arguments` must point at each of the kernel's, whose addresses stay valid.
pub unsafe fn launch(
    function: &'static Function,
    [grid, block]: [[u32; 3]; 2],
    shared_bytes: u32,
    stream: usize,
    arguments: *const *const u8,
) -> i32 {
    let copy = |(n, bytes): (usize, &usize)| {
        let mut words = vec![0usize; bytes.div_ceil(size_of::<usize>())];
        // SAFETY: the argument has so many bytes.
        unsafe { words.as_mut_ptr().cast::<u8>().copy_from(arguments.add(n).read(), *bytes) };
        words
    };
    let arguments = function.argument_bytes.iter().enumerate().map(copy).collect();
    let launch = Launch { function, grid, threads: block.iter().product(), shared_bytes, arguments };
    match captures().iter_mut().find(|capture| capture.0 == stream) {
        Some((_, graph)) => graph.push(launch),
        // SAFETY: the lock is held until the match ends, and the caller vouches for the addresses.
        None => unsafe { launch.run() },
    }
    SUCCESS
}

export! {
    [hipModuleLaunchKernel, cuLaunchKernel](
        function: &'static Function, grid_x: u32, grid_y: u32, grid_z: u32, x: u32, y: u32, z: u32,
        shared_bytes: u32, stream: usize, arguments: *const *const u8
    ) {
        // SAFETY: the caller vouches for the arguments.
        unsafe { launch(function, [[grid_x, grid_y, grid_z], [x, y, z]], shared_bytes, stream, arguments) }
    }
    [hipStreamBeginCapture, cuStreamBeginCapture_v2](stream: usize) {
        captures().push((stream, Graph::new()));
        SUCCESS
    }
    [hipStreamEndCapture, cuStreamEndCapture](stream: usize, out: &mut *mut Graph) {
        let ended = captures().extract_if(.., |capture| capture.0 == stream).next();
        ended.map(|(_, graph)| *out = Box::into_raw(Box::new(graph))).map_or(ILLEGAL_STATE, |()| SUCCESS)
    }
    [hipStreamIsCapturing, cuStreamIsCapturing](stream: usize, out: &mut u32) {
        *out = is_capturing(stream).into();
        SUCCESS
    }
    // Callers look only for nodes that allocate, and there are none.
    [hipGraphGetNodes, cuGraphGetNodes](_graph: *mut Graph, _nodes: *mut c_void, count: &mut usize) {
        *count = 0;
        SUCCESS
    }
    // The executable graph takes over the captured one.
    [
        hipGraphInstantiate, hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags
    ](out: &mut *mut Graph, graph: *mut Graph) {
        *out = graph;
        SUCCESS
    }
    [hipGraphLaunch, cuGraphLaunch](graph: &Graph) {
        let _running = captures();
        // SAFETY: the lock is held, and the caller keeps a graph's buffers alive.
        graph.iter().for_each(|launch| unsafe { launch.run() });
        SUCCESS
    }
    [hipGraphExecDestroy, cuGraphExecDestroy](_graph: Box<Graph>) { SUCCESS }
}
