//! What carries out a launch.

use super::launch::Launch;
use attn_spec::{DeviceInfo, Error, Place, Result};
use std::fmt::Debug;
use std::ops::Range;

/// Owns device memory and launches kernels: a CubeCL `Client`, or a `Driver`. It cannot be
/// implemented outside this crate, and is used only through a [`Gpu`](crate::Gpu):
///
/// ```compile_fail,E0624
/// fn clear<E: attn_launch::Executor>(executor: &E, buffer: &E::Buffer) {
///     executor.clear(buffer, 0..4);
/// }
/// ```
#[expect(private_bounds, reason = "its methods trust their callers")]
pub trait Executor: Backend<Self::Buffer> + Send + Sync + 'static {
    /// A piece of device memory.
    type Buffer: Debug + Send + Sync + 'static;
}

/// The private half of [`Executor`].
pub(crate) trait Backend<B> {
    /// Whether kernels run, and so can meet faults.
    const RUNS: bool = true;

    /// A queue of calls, which run in order.
    type Stream: Clone + PartialEq + Send + Sync;

    /// The stream of a call that this thread makes now.
    fn stream(&self) -> Self::Stream;
    /// Makes what `later` is given from now on run after what `earlier` has been given.
    fn order(&self, earlier: &Self::Stream, later: &Self::Stream) -> Result<()>;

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

    /// Whether calls go into a graph that only unsafe code can replay, and which that code must order.
    fn is_ordered_by_caller(&self) -> bool {
        false
    }

    /// Refuses a workspace that anything else could write while a plan is in it, as far as that can be known.
    fn claim(&self, _workspace: &mut B) -> Result<()> {
        Ok(())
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

/// A driver's or compiler's complaint, on one line.
pub fn device_error(error: impl std::fmt::Display) -> Error {
    let words: Vec<_> = error.to_string().split_whitespace().take(80).map(str::to_owned).collect();
    Error::Device(words.join(" "))
}
