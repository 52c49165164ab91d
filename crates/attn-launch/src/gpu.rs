use crate::executor::{Access, Binding, Executor};
use crate::status::{Faults, STATUS_BYTES};
use crate::strategy::tuning::Table;
use crate::{Attention, strategy};
use attn_kernels::Arch;
use attn_spec::{Batch, Config, DType, DeviceInfo, Error, Operands, Result, Target};

/// Longer than any row of a tensor, since a kernel may read the first row of an empty one.
const SPARE_BYTES: usize = 2048;

/// A GPU, the target that kernels are built for on it, and the faults that they have met.
pub struct Gpu<E: Executor> {
    executor: E,
    device: DeviceInfo,
    target: Target,
    /// The first that has an entry for a batch serves it.
    pub(crate) tables: Vec<Table>,
    pub(crate) faults: Faults,
    status: E::Buffer,
    spare: E::Buffer,
    /// What stands in for an output that is absent or empty.
    discard: E::Buffer,
}

impl<E: Executor> Gpu<E> {
    /// Uses the executor's GPU, on the fastest target that it supports.
    pub fn new(executor: E) -> Result<Self> {
        let device = executor.describe()?;
        Self::described_as(executor, device)
    }

    /// Plans as if the executor's GPU were `device`.
    #[doc(hidden)]
    pub fn described_as(executor: E, device: DeviceInfo) -> Result<Self> {
        let (status, spare) = (executor.upload(&[0; STATUS_BYTES])?, executor.upload(&[0; SPARE_BYTES])?);
        let (discard, faults) = (executor.allocate(SPARE_BYTES)?, Faults::default());
        let tables = Vec::from_iter(Table::embedded(&device));
        Ok(Self { target: device.best_target(), executor, device, tables, faults, status, spare, discard })
    }

    /// Forces another target that the chip supports.
    pub fn with_target(self, target: Target) -> Result<Self> {
        if !self.device.supports(target) {
            let DeviceInfo { name, chip, .. } = &self.device;
            return Err(Error::Unsupported(format!("{name} ({chip}) cannot run the {target} target")));
        }
        Ok(Self { target, ..self })
    }

    /// Uses the contents of a table that `attn tune` wrote for this kind of GPU, ahead of any earlier one.
    /// Gives a warning for each entry that the kernels no longer accept, and that is therefore left out.
    pub fn load_tuning(&mut self, table: &[u8]) -> Result<Vec<String>> {
        let mut table = Table::parse(table, &self.device)?;
        let warnings = table.remove_stale();
        self.tables.insert(0, table);
        Ok(warnings)
    }

    /// What launches the kernels.
    pub fn executor(&self) -> &E {
        &self.executor
    }

    /// The GPU's description.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The target in use. Attention in f32 runs on the portable one, whatever this is.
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

    /// Waits for earlier calls and reads a buffer. If they met a fault that no call has told of, that is the error,
    /// and the buffer can be read by calling again.
    pub fn download(&self, buffer: &E::Buffer) -> Result<Vec<u8>> {
        let bytes = self.executor.download(buffer)?;
        self.require_no_faults().map(|()| bytes)
    }

    /// Any attention in one call: prefill, decode or MLA. It allocates a workspace and plans each time, so
    /// a model's layers are better served by an [`Attention`].
    pub fn attend(
        &self,
        config: &Config,
        batch: &Batch<&E::Buffer>,
        operands: &Operands<&E::Buffer>,
    ) -> Result<()> {
        let attention = Attention::new(self, config.clone())?;
        let mut workspace = self.allocate(attention.workspace_bytes(batch)?)?;
        attention.check(batch, operands)?;
        attention.run(&attention.plan(batch, &mut workspace)?, operands)
    }

    /// The target that attention under `config` runs on: none but the portable one multiplies in f32.
    #[doc(hidden)]
    pub fn target_for(&self, config: &Config) -> Target {
        if config.query_type == DType::F32 { Target::Portable } else { self.target }
    }

    pub(crate) fn arch(&self) -> Arch {
        strategy::arch(&self.device, self.target)
    }

    pub(crate) fn status_words(&self) -> Binding<'_, E::Buffer> {
        Binding { access: Access::Report, ..Binding::new(&self.status, 0, STATUS_BYTES / 4) }
    }

    /// What stands in for a tensor that is absent or empty.
    pub(crate) fn spare(&self) -> Binding<'_, E::Buffer> {
        Binding::new(&self.spare, 0, SPARE_BYTES / 16)
    }

    /// `binding` as an output. The spare is never one, since a failure that marked it would stop every later call.
    pub(crate) fn written<'a>(&'a self, binding: Binding<'a, E::Buffer>) -> Binding<'a, E::Buffer> {
        let buffer = if std::ptr::eq(binding.buffer, &self.spare) { &self.discard } else { binding.buffer };
        Binding { buffer, access: Access::Write, ..binding }
    }
}
