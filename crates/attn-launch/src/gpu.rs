//! The handle through which every call is made.

use crate::executor::{Access, Binding, Executor};
use crate::faults::{Faults, STATUS_BYTES};
use crate::strategy::tuning::Table;
use attn_kernels::Arch;
use attn_spec::{Config, DType, DeviceInfo, Error, Lack, Matrices, Mistake, Result, Target, Tensor};
use bytemuck::Pod;
use std::fmt;
use std::sync::Arc;

/// Longer than any row of a tensor, since a kernel may read the first row of an empty one.
const SPARE_BYTES: usize = 4096;

/// A GPU, the target that kernels are built for on it, and the faults that they have met.
///
/// A clone is cheap, and shares the compiled kernels and the status. Its target and tuning tables are its own, so set
/// those first.
///
/// ```
/// use attn_launch::{DType, Executor, Gpu, Result};
///
/// fn round_trip(gpu: &Gpu<impl Executor>) -> Result<Vec<u8>> {
///     let lens = gpu.upload_tensor(DType::I32, [3], &[20, 7, 512])?;
///     let other = gpu.clone();
///     std::thread::spawn(move || other.download(&lens.buffer)).join().unwrap()
/// }
/// ```
pub struct Gpu<E: Executor> {
    executor: Arc<E>,
    shared: Arc<Shared<E::Buffer>>,
    target: Target,
    /// The first that has an entry for a batch serves it.
    pub(crate) tables: Arc<Vec<Table>>,
}

/// What is the same in all handles to a GPU, on any stream.
struct Shared<B> {
    device: DeviceInfo,
    faults: Faults,
    status: B,
    spare: B,
    /// What stands in for an output that is absent or empty.
    discard: B,
}

impl<E: Executor> Clone for Gpu<E> {
    fn clone(&self) -> Self {
        let Self { executor, shared, target, tables } = self;
        Self { executor: executor.clone(), shared: shared.clone(), target: *target, tables: tables.clone() }
    }
}

impl<E: Executor> fmt::Debug for Gpu<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu")
            .field("device", self.device())
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}

impl<E: Executor> Gpu<E> {
    /// Uses the executor's GPU, on the fastest target that it supports.
    pub fn new(executor: E) -> Result<Self> {
        let device = executor.describe()?;
        // SAFETY: the description is the executor's own.
        unsafe { Self::described_as(executor, device) }
    }

    /// Plans as if the executor's GPU were `device`.
    ///
    /// # Safety
    ///
    /// The GPU must have the instructions and the shared memory of `device`, whose number of multiprocessors must be
    /// one that a GPU could have. Kernels are built on those, and check none.
    #[doc(hidden)]
    pub unsafe fn described_as(executor: E, device: DeviceInfo) -> Result<Self> {
        // An upload has ended when it returns, so any stream may use these at once, even in a capture.
        let zeros = |bytes| executor.upload(&[0; SPARE_BYTES][..bytes]);
        let (status, spare, discard) = (zeros(STATUS_BYTES)?, zeros(SPARE_BYTES)?, zeros(SPARE_BYTES)?);
        let (target, tables) = (device.best_target(), Arc::new(Vec::from_iter(Table::embedded(&device))));
        let shared = Arc::new(Shared { device, faults: Faults::default(), status, spare, discard });
        Ok(Self { executor: Arc::new(executor), shared, target, tables })
    }

    /// The same GPU, through an executor on another of its streams.
    #[cfg(any(feature = "nvrtc", feature = "hiprtc"))]
    pub(crate) fn with_executor(&self, executor: E) -> Self {
        Self { executor: Arc::new(executor), ..self.clone() }
    }

    /// Whether both are handles to what one call opened.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Forces another target that the chip supports.
    pub fn with_target(self, target: Target) -> Result<Self> {
        if !self.device().supports(target) {
            let DeviceInfo { name, chip, .. } = self.device();
            return Err(Error::Unsupported(Lack::Instructions(format!(
                "{name} ({chip}) cannot run the {target} target"
            ))));
        }
        Ok(Self { target, ..self })
    }

    /// Uses the contents of a table that `attn tune` wrote for this kind of GPU, ahead of any earlier one.
    /// Gives a warning for each entry that the kernels no longer accept, and that is therefore left out.
    pub fn load_tuning(&mut self, table: &[u8]) -> Result<Vec<String>> {
        let mut table = Table::parse(table, self.device())?;
        let warnings = table.remove_stale();
        Arc::make_mut(&mut self.tables).insert(0, table);
        Ok(warnings)
    }

    /// What launches the kernels.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    /// The GPU's description.
    pub fn device(&self) -> &DeviceInfo {
        &self.shared.device
    }

    /// The target in use. What it has no product or no room for runs on the portable one.
    pub fn target(&self) -> Target {
        self.target
    }

    /// A buffer with unspecified contents.
    pub fn allocate(&self, bytes: usize) -> Result<E::Buffer> {
        self.executor.allocate(bytes)
    }

    /// A buffer that holds `bytes`.
    pub fn upload(&self, bytes: &[u8]) -> Result<E::Buffer> {
        self.executor.upload(bytes)
    }

    /// A contiguous tensor with unspecified contents.
    pub fn allocate_tensor(&self, dtype: DType, shape: impl Into<Vec<usize>>) -> Result<Tensor<E::Buffer>> {
        let outline = Tensor::new((), dtype, shape);
        let bytes = outline.len().checked_mul(dtype.bytes()).filter(|bytes| isize::try_from(*bytes).is_ok());
        let too_large =
            || Mistake::Shape.error("shape", format_args!("{:?}", outline.shape), "under 2^63 bytes");
        let buffer = self.allocate(bytes.ok_or_else(too_large)?)?;
        Ok(Tensor::new(buffer, dtype, outline.shape))
    }

    /// A contiguous tensor that holds `elements`, which have the size of `dtype` or are its bytes.
    pub fn upload_tensor<T: Pod>(
        &self,
        dtype: DType,
        shape: impl Into<Vec<usize>>,
        elements: &[T],
    ) -> Result<Tensor<E::Buffer>> {
        let (outline, size) = (Tensor::new((), dtype, shape), size_of::<T>());
        let accepted = format_args!("{dtype}, or bytes");
        Mistake::Type.unless(
            [1, dtype.bytes()].contains(&size),
            "elements",
            std::any::type_name::<T>(),
            accepted,
        )?;
        let needed = outline.len().saturating_mul(dtype.bytes() / size);
        let accepted = format_args!("{needed} for shape {:?}", outline.shape);
        Mistake::Shape.unless(elements.len() == needed, "elements", elements.len(), accepted)?;
        Ok(Tensor::new(self.upload(bytemuck::cast_slice(elements))?, dtype, outline.shape))
    }

    /// Waits for earlier calls and reads a buffer. If they met a fault that no call has told of, that is the error,
    /// and the buffer can be read by calling again.
    pub fn download(&self, buffer: &E::Buffer) -> Result<Vec<u8>> {
        let bytes = self.executor.download(buffer)?;
        self.require_no_faults().map(|()| bytes)
    }

    /// The target that attention under `config` runs on: the portable one, where its own has no room or no product for that.
    #[doc(hidden)]
    pub fn target_for(&self, config: &Config) -> Target {
        let (is_f32, is_narrow) = (config.query_type == DType::F32, config.has_narrow_heads());
        let suits = match self.device().matrices {
            Some(Matrices { has_bf16, .. }) if self.target == Target::Coopmat => {
                let needs_bf16 =
                    config.query_type == DType::BF16 || config.cache_types().contains(&DType::BF16);
                is_narrow && !is_f32 && (has_bf16 || !needs_bf16)
            }
            _ => is_narrow || !is_f32,
        };
        if suits { self.target } else { Target::Portable }
    }

    /// That of all kernels but attention's, which have no use for matrices.
    pub(crate) fn arch(&self) -> Arch {
        Arch::of(self.device(), if self.target == Target::Coopmat { Target::Portable } else { self.target })
    }

    pub(crate) fn faults(&self) -> &Faults {
        &self.shared.faults
    }

    pub(crate) fn status_words(&self) -> Binding<'_, E::Buffer> {
        Binding { access: Access::Report, ..Binding::new(&self.shared.status, 0, STATUS_BYTES / 4) }
    }

    /// What stands in for a tensor that is not given, or that the kernel has no use for.
    pub(crate) fn absent(&self) -> Binding<'_, E::Buffer> {
        Binding { is_absent: true, ..self.spare() }
    }

    /// What stands in for an empty tensor.
    pub(crate) fn spare(&self) -> Binding<'_, E::Buffer> {
        Binding::new(&self.shared.spare, 0, SPARE_BYTES / 16)
    }

    /// `binding` as an output. The spare is never one, since a failure that marked it would stop every later call.
    pub(crate) fn written<'a>(&'a self, binding: Binding<'a, E::Buffer>) -> Binding<'a, E::Buffer> {
        let buffer = if std::ptr::eq(binding.buffer, &self.shared.spare) {
            &self.shared.discard
        } else {
            binding.buffer
        };
        Binding { buffer, access: Access::Write, ..binding }
    }
}
