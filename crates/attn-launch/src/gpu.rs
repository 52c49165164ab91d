use crate::executor::{Binding, Executor};
use crate::strategy::tuning::Table;
use crate::{Attention, strategy};
use attn_kernels::Arch;
use attn_spec::{Batch, Config, DeviceInfo, Error, Operands, Result, Status, Target};

/// Longer than any row of a tensor, since a kernel may read the first row of an empty one.
const SPARE_BYTES: usize = 2048;

/// A GPU, the target that kernels are built for on it, and its status word.
pub struct Gpu<E: Executor> {
    executor: E,
    device: DeviceInfo,
    target: Target,
    /// The first that has an entry for a batch serves it.
    pub(crate) tables: Vec<Table>,
    status: E::Buffer,
    spare: E::Buffer,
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
        let (status, spare) = (executor.upload(&[0; 4])?, executor.upload(&[0; SPARE_BYTES])?);
        let tables = Vec::from_iter(Table::embedded(&device));
        Ok(Self { target: device.best_target(), executor, device, tables, status, spare })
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

    /// The target in use.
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

    /// Waits for earlier calls and reads a buffer.
    pub fn download(&self, buffer: &E::Buffer) -> Result<Vec<u8>> {
        self.executor.download(buffer)
    }

    /// Waits for earlier calls, and gives the bad entries that they met since the status was last taken.
    pub fn take_status(&self) -> Result<Status> {
        let word = self.download(&self.status);
        self.executor.clear(&self.status)?;
        Ok(Status::from_bits(word?.first_chunk().copied().map_or(0, u32::from_le_bytes)))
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

    pub(crate) fn arch(&self) -> Arch {
        strategy::arch(&self.device, self.target)
    }

    pub(crate) fn status_word(&self) -> Binding<'_, E::Buffer> {
        Binding { buffer: &self.status, offset: 0, len: 1 }
    }

    /// What stands in for a tensor that is absent or empty.
    pub(crate) fn spare(&self) -> Binding<'_, E::Buffer> {
        Binding { buffer: &self.spare, offset: 0, len: SPARE_BYTES / 16 }
    }
}
