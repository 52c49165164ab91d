//! A launch as plain data, and the things that carry one out.

mod client;
#[cfg(any(feature = "cuda", feature = "hip", feature = "wgpu"))]
mod discovery;
#[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
pub mod driver;
pub mod dry;
#[cfg(any(feature = "cuda", feature = "nvrtc", feature = "hiprtc"))]
mod versions;

use attn_kernels::{FLAT_THREADS, Kernel};
use attn_spec::{DeviceInfo, Error, Place, Result};
use bytemuck::Pod;
use cubecl_environment::stream::StreamId;
use std::ops::Range;

/// The longest grid axis that every runtime accepts.
const GRID_AXIS: u32 = 65535;
const MAX_PIECES: usize = 1 << 31;

/// Owns device memory and launches kernels: a CubeCL `Client`, or a `Driver`. It cannot be
/// implemented outside this crate, and is used only through a [`Gpu`](crate::Gpu):
///
/// ```compile_fail,E0624
/// fn clear<E: attn_launch::Executor>(executor: &E, buffer: &E::Buffer) {
///     executor.clear(buffer, 0..4);
/// }
/// ```
#[expect(private_bounds, reason = "its methods trust their callers")]
pub trait Executor: Backend<Self::Buffer> {
    /// A piece of device memory.
    type Buffer;
}

/// The private half of [`Executor`].
pub(crate) trait Backend<B> {
    /// Whether kernels run, and so can meet faults.
    const RUNS: bool = true;

    fn describe(&self) -> Result<DeviceInfo>;
    fn allocate(&self, bytes: usize) -> Result<B>;
    fn upload(&self, bytes: &[u8]) -> Result<B>;
    /// Waits for all earlier launches.
    fn download(&self, buffer: &B) -> Result<Vec<u8>>;
    fn wait(&self) -> Result<()>;
    /// `bytes` must lie in the buffer.
    fn clear(&self, buffer: &B, bytes: Range<usize>) -> Result<()>;
    fn size(buffer: &B) -> usize;
    /// `None` if it is not known.
    fn place(buffer: &B) -> Option<Place>;
    fn watch(&self, buffer: &B) -> Result<Box<dyn Watch>>;

    /// Gives the failure of a launch that should have written `buffer`, where launching could not give it.
    fn check(&self, _buffer: &B) -> Result<()> {
        Ok(())
    }

    /// Runs `calls` after those that were queued on the stream `home`, and before later ones. Only a client has
    /// more than one stream.
    fn in_order_with(&self, _home: StreamId, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        calls()
    }

    /// How far the buffer starts into an allocation, which is itself aligned to 16 bytes or more.
    fn start(_buffer: &B) -> usize {
        0
    }

    /// What the start of any kernel argument must be a multiple of, whatever its type.
    fn binding_alignment(&self) -> usize {
        1
    }

    fn is_writable(_buffer: &B) -> bool {
        true
    }

    /// Queues a launch that this crate has checked.
    fn launch(&self, launch: Launch<'_, B>) -> Result<()>;
}

/// A copy on the host of a few words of the device's, which trails them. Nothing here waits.
pub(crate) trait Watch: Send + Sync {
    /// Asks for the words as they will be after the calls so far.
    fn refresh(&self) -> Result<()>;
    /// Whether any word that has arrived is not zero.
    fn is_raised(&self) -> bool;
}

/// One run of a kernel.
pub struct Launch<'a, B> {
    pub kernel: Kernel,
    pub grid: [u32; 2],
    pub maps: Vec<TensorMap<'a, B>>,
    pub buffers: Vec<Binding<'a, B>>,
    pub scalars: Vec<u32>,
}

impl<'a, B> Launch<'a, B> {
    pub fn new(
        kernel: Kernel,
        blocks: u32,
        buffers: impl Into<Vec<Binding<'a, B>>>,
        scalars: impl Pod,
    ) -> Self {
        let mut launch =
            Self { kernel, grid: [blocks, 1], maps: Vec::new(), buffers: Vec::new(), scalars: Vec::new() };
        launch.push(buffers, scalars);
        launch
    }

    /// Adds arguments that only some blueprints of a kernel have.
    pub fn push(&mut self, buffers: impl Into<Vec<Binding<'a, B>>>, scalars: impl Pod) {
        self.buffers.extend(buffers.into());
        self.scalars.extend(bytemuck::cast_slice(&[scalars]));
    }

    /// A launch with a thread for each of the `pieces` of `argument`. With none it only compiles the kernel.
    pub fn flat(
        kernel: Kernel,
        (argument, pieces): (&str, usize),
        buffers: impl Into<Vec<Binding<'a, B>>>,
        scalars: impl Pod,
    ) -> Result<Self> {
        if pieces > MAX_PIECES {
            return Err(Error::invalid(argument, format_args!("{pieces} pieces to write"), "at most 2^31"));
        }
        let blocks = (pieces as u32).div_ceil(FLAT_THREADS).max(1);
        let rows = blocks.div_ceil(GRID_AXIS);
        Ok(Self { grid: [blocks.div_ceil(rows), rows], ..Self::new(kernel, 0, buffers, scalars) })
    }
}

/// `len` elements of a kernel's slice, from the byte `offset` of a buffer.
pub struct Binding<'a, B> {
    pub buffer: &'a B,
    pub offset: usize,
    pub len: usize,
    pub access: Access,
}

/// What a failed launch means for a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Read,
    /// It lacks what it should hold.
    Write,
    /// Nothing, though kernels write it.
    Report,
}

/// A view of 16-bit elements as `[pages, heads, slots, size]`, which the copy engine reads in boxes of
/// `box_keys` slots by [`Self::BOX_WIDTH`] elements, with the 128-byte swizzle.
pub struct TensorMap<'a, B> {
    pub data: Binding<'a, B>,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub box_keys: usize,
}

impl<'a, B> Binding<'a, B> {
    pub fn new(buffer: &'a B, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len, access: Access::Read }
    }

    /// The same 16-byte elements, as words.
    pub fn words(&self) -> Self {
        Self { len: 4 * self.len, ..*self }
    }
}

impl<B> TensorMap<'_, B> {
    pub const BOX_WIDTH: usize = 64;
}

/// A driver's or compiler's complaint, on one line.
fn device_error(error: impl std::fmt::Display) -> Error {
    let words: Vec<_> = error.to_string().split_whitespace().take(80).map(str::to_owned).collect();
    Error::Device(words.join(" "))
}
