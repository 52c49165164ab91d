//! The public attention call.

use crate::executor::{Access, Executor};
use crate::plan::Plan;
use crate::strategy::tuning::{Shape, Table};
use crate::strategy::{self, Choice, Strategy, tiles};
use crate::{Gpu, score::Score};
use attn_kernels::{Arch, Hook, Kernel};
use attn_spec::{Batch, Config, Error, Keys, Operands, Queries, Result, require_apart};

/// One model's attention on one GPU. A kernel is compiled when a call first needs it.
pub struct Attention<'g, E: Executor> {
    pub(crate) gpu: &'g Gpu<E>,
    pub(crate) config: Config,
    custom: Option<Hook>,
    forced: Option<Choice>,
}

impl<'g, E: Executor> Attention<'g, E> {
    /// Checks the config, and that its tiles fit the GPU.
    pub fn new(gpu: &'g Gpu<E>, config: Config) -> Result<Self> {
        config.check()?;
        let attention = Self { gpu, config, custom: None, forced: None };
        attention.heuristic(1).map(|_| attention)
    }

    /// Passes every score through `S`, which reads [`Operands::extras`].
    pub fn with_score<S: Score>(self) -> Self {
        Self { custom: Some(Hook::of::<S>()), ..self }
    }

    /// Overrides tables and heuristics with one of a shape's candidates.
    #[doc(hidden)]
    pub fn with_choice(self, forced: Option<Choice>) -> Self {
        Self { forced, ..self }
    }

    /// How `batch` would be run.
    #[doc(hidden)]
    pub fn strategy(&self, batch: &Batch<&E::Buffer>) -> Result<Strategy> {
        let Self { gpu, config, .. } = self;
        batch.check(config, |buffer| E::size(buffer))?;
        let shape = Shape::new(gpu.target_for(config), config, batch);
        let tuned = self.tables().iter().find_map(|table| table.choose(shape));
        let choice = self.forced.or(tuned).map_or_else(|| self.heuristic(shape.class_rows()), Ok)?;
        Strategy::new(gpu.device(), self.arch(), choice, config, batch)
    }

    /// The workspace that [`Self::plan`] needs. It depends on the batch's shapes, not on its lengths.
    pub fn workspace_bytes(&self, batch: &Batch<&E::Buffer>) -> Result<usize> {
        Ok(self.strategy(batch)?.workspace_bytes())
    }

    /// Balances a step's work on the device, without waiting for it. The workspace may hold anything.
    pub fn plan<'a>(&self, batch: &Batch<&'a E::Buffer>, workspace: &'a mut E::Buffer) -> Result<Plan<'a, E>>
    where
        'g: 'a,
    {
        Plan::launch(self.gpu, &self.config, batch, self.strategy(batch)?, workspace)
    }

    /// Queues one layer's attention, as one launch on tensor cores.
    pub fn run(&self, plan: &Plan<E>, operands: &Operands<&E::Buffer>) -> Result<()> {
        if !std::ptr::eq(plan.gpu, self.gpu) || plan.config != self.config {
            return Err(Error::invalid(
                "plan",
                "one for another config or GPU",
                "one that this attention made",
            ));
        }
        self.check(&plan.batch, operands)?;
        let workspace = plan.whole_workspace();
        let lse = operands.lse.iter().map(|lse| ("lse", lse));
        let outputs =
            &Vec::from_iter([("out", &operands.out), ("workspace", &workspace)].into_iter().chain(lse));
        require_apart(outputs, operands.inputs().chain(plan.batch.tensors()), |buffer| E::place(buffer))?;
        plan.queue(plan.launches(operands, self.custom)?)
    }

    /// Compiles every kernel that batches of any size and lengths need, and waits for that. It reads and writes
    /// no element: only the kind of keys, the options given, and their types and alignment matter.
    pub fn warm_up(&self, batch: &Batch<&E::Buffer>, operands: &Operands<&E::Buffer>) -> Result<()> {
        let Self { gpu, config, .. } = self;
        batch.check(config, |buffer| E::size(buffer))?;
        self.check(batch, operands)?;
        let nothing = Batch::new(0, Queries::Uniform { len: 0 }, Keys::Dense { len: 0 });
        let strategy = Strategy::new(gpu.device(), self.arch(), self.heuristic(1)?, config, &nothing)?;
        let workspace = gpu.allocate(strategy.workspace_bytes())?;
        let mut plan = Plan::launch(gpu, config, &nothing, strategy, &workspace)?;
        plan.batch = batch.clone();
        let shape = Shape::new(gpu.target_for(config), config, batch);
        let tuned = self.tables().iter().flat_map(|table| table.entries_like(shape));
        for choice in tiles::ROW_CLASSES
            .map(|rows| self.heuristic(rows))
            .into_iter()
            .chain(tuned.map(|entry| Ok(entry.choice)))
        {
            plan.strategy.tiles = choice?.tiles;
            // The batch must not be listed, and a failure must mark none of the caller's buffers.
            let launches = plan.launches(operands, self.custom)?;
            for mut launch in launches.into_iter().filter(|launch| !matches!(launch.kernel, Kernel::Plan(_)))
            {
                for binding in launch.buffers.iter_mut().filter(|binding| binding.access == Access::Write) {
                    binding.access =
                        if std::ptr::eq(binding.buffer, &workspace) { Access::Write } else { Access::Read };
                }
                plan.queue(vec![launch])?;
                gpu.executor().check(&workspace)?;
            }
        }
        gpu.executor().wait()?;
        gpu.require_no_faults()
    }

    /// A table would make a batch-invariant result depend on the batch's size.
    fn tables(&self) -> &[Table] {
        if self.config.batch_invariant { &[] } else { &self.gpu.tables }
    }

    fn arch(&self) -> Arch {
        strategy::arch(self.gpu.device(), self.gpu.target_for(&self.config))
    }

    fn heuristic(&self, rows: usize) -> Result<Choice> {
        Ok(Choice { tiles: tiles::choose(self.gpu.device(), self.arch(), &self.config, rows)?, waves: None })
    }

    pub(crate) fn check(&self, batch: &Batch<&E::Buffer>, operands: &Operands<&E::Buffer>) -> Result<()> {
        operands.check(&self.config, batch, |buffer| E::size(buffer))?;
        let (given, read) = (operands.extras.len(), self.custom.map_or(0, |hook| hook.extras));
        if given != read {
            return Err(Error::invalid(
                "extras",
                given,
                format_args!("the {read} that the score function reads"),
            ));
        }
        Ok(())
    }
}
