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
    /// Addresses. That of an argument passed by value points at `_value`, a copy.
    arguments: Vec<usize>,
    _value: Vec<usize>,
}

type Graph = Vec<Launch>;

/// The streams that are capturing, and what they have so far. The lock also keeps kernels one at a time.
fn captures() -> MutexGuard<'static, Vec<(usize, Graph)>> {
    static CAPTURES: Mutex<Vec<(usize, Graph)>> = Mutex::new(Vec::new());
    CAPTURES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Launch {
    /// The caller holds the lock, which guards the kernel's globals, and the addresses are still valid.
    unsafe fn run(&self) {
        let arguments = Vec::from_iter(
            self.arguments.iter().map(|address| std::ptr::from_ref(address).cast_mut().cast()),
        );
        // SAFETY: these are the arguments that the kernel was launched with.
        unsafe {
            match &self.function.code {
                Code::Host(entry) => entry(&self.grid, self.threads, self.shared_bytes, arguments.as_ptr()),
                Code::Machine(kernel) => {
                    let mut kernel = kernel.lock().unwrap_or_else(PoisonError::into_inner);
                    kernel.run(self.grid, self.threads, self.shared_bytes, &self.arguments);
                }
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipModuleLaunchKernel(
    function: &'static Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    arguments: *const *const usize,
) -> i32 {
    // SAFETY: the caller passes a pointer to each of the kernel's arguments.
    let (mut arguments, value) = unsafe {
        let pointers = std::slice::from_raw_parts(arguments, function.arguments);
        let value =
            std::slice::from_raw_parts(pointers[function.arguments - 1], function.value_bytes.div_ceil(8));
        (Vec::from_iter(pointers.iter().map(|argument| argument.read())), value.to_vec())
    };
    if !value.is_empty() {
        arguments[function.arguments - 1] = value.as_ptr() as usize;
    }
    let launch = Launch {
        function,
        grid: [grid_x, grid_y, grid_z],
        threads: block_x * block_y * block_z,
        shared_bytes,
        arguments,
        _value: value,
    };
    match captures().iter_mut().find(|capture| capture.0 == stream) {
        Some((_, graph)) => graph.push(launch),
        // SAFETY: the lock is held until the match ends, and the caller vouches for the addresses.
        None => unsafe { launch.run() },
    }
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamBeginCapture(stream: usize) -> i32 {
    captures().push((stream, Graph::new()));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn hipStreamEndCapture(stream: usize, out: &mut *mut Graph) -> i32 {
    let ended = captures().extract_if(.., |capture| capture.0 == stream).next();
    ended.map(|(_, graph)| *out = Box::into_raw(Box::new(graph))).map_or(ILLEGAL_STATE, |()| SUCCESS)
}

/// Callers look only for nodes that allocate, and there are none.
#[unsafe(no_mangle)]
pub extern "C" fn hipGraphGetNodes(_graph: *mut Graph, _nodes: *mut c_void, count: &mut usize) -> i32 {
    *count = 0;
    SUCCESS
}

// The executable graph takes over the captured one.
export! {
    [hipGraphInstantiate, hipGraphInstantiateWithFlags](out: &mut *mut Graph, graph: *mut Graph) {
        *out = graph;
        SUCCESS
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn hipGraphLaunch(graph: &Graph) -> i32 {
    let _running = captures();
    // SAFETY: the lock is held, and the caller keeps a graph's buffers alive.
    graph.iter().for_each(|launch| unsafe { launch.run() });
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn hipGraphExecDestroy(_graph: Box<Graph>) -> i32 {
    SUCCESS
}
