//! A launch as plain data.

use attn_kernels::{FLAT_THREADS, Kernel};
use attn_spec::{Error, Result};
use bytemuck::Pod;

/// The longest grid axis that every runtime accepts.
const GRID_AXIS: u32 = 65535;
const MAX_PIECES: usize = 1 << 31;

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

    /// Another kernel with the same buffers and scalars.
    pub fn again(&self, kernel: Kernel, grid: [u32; 2]) -> Self {
        Self { kernel, grid, maps: Vec::new(), buffers: self.buffers.clone(), scalars: self.scalars.clone() }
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
    /// Whether the kernel never touches it.
    pub is_absent: bool,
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

/// A view of 16-bit elements as `[pages, heads, slots, size]`, which TMA reads in boxes of
/// `box_keys` slots by [`Self::BOX_WIDTH`] elements, with the 128-byte swizzle.
pub struct TensorMap<'a, B> {
    pub data: Binding<'a, B>,
    pub shape: [usize; 4],
    pub strides: [usize; 4],
    pub box_keys: usize,
}

impl<B> Clone for Binding<'_, B> {
    fn clone(&self) -> Self {
        Self { ..*self }
    }
}

impl<'a, B> Binding<'a, B> {
    pub fn new(buffer: &'a B, offset: usize, len: usize) -> Self {
        Self { buffer, offset, len, access: Access::Read, is_absent: false }
    }

    /// The same 16-byte elements, as words.
    pub fn words(&self) -> Self {
        Self { len: 4 * self.len, ..*self }
    }
}

impl<B> TensorMap<'_, B> {
    pub const BOX_WIDTH: usize = 64;
}
