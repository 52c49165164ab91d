//! The public attention call.

use crate::Gpu;
use crate::executor::{Access, Executor};
use crate::plan::Plan;
use crate::strategy::tuning::{Shape, Table};
use crate::strategy::{self, Choice, Strategy, tiles};
use crate::work::Work;
use attn_kernels::{Arch, Hook, Kernel, Score, TileScore};
use attn_spec::{Batch, Config, Error, Keys, Operands, Result, require_apart};
use std::fmt;

/// One model's attention on one GPU. A kernel is compiled when a call first needs it. A clone is cheap.
///
/// ```
/// use attn_launch::{Attention, Batch, Cache, Executor, Result, Tensor};
///
/// struct Model<E: Executor> {
///     attention: Attention<E>,
///     layers: Vec<Cache<E::Buffer>>,
/// }
///
/// impl<E: Executor> Model<E> {
///     fn step(&self, batch: Batch<E::Buffer>, q: Tensor<&E::Buffer>, out: Tensor<&E::Buffer>) -> Result<()> {
///         let plan = self.attention.plan_owned(batch)?;
///         for cache in &self.layers {
///             self.attention.run(&plan, &cache.operands(q.clone(), out.clone()))?;
///         }
///         Ok(())
///     }
/// }
/// ```
pub struct Attention<E: Executor> {
    gpu: Gpu<E>,
    config: Config,
    custom: Option<Hook>,
    forced: Option<Choice>,
}

impl<E: Executor> Clone for Attention<E> {
    fn clone(&self) -> Self {
        self.on(&self.gpu)
    }
}

impl<E: Executor> fmt::Debug for Attention<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { gpu, config, custom, .. } = self;
        f.debug_struct("Attention")
            .field("gpu", gpu)
            .field("config", config)
            .field("score", custom)
            .finish_non_exhaustive()
    }
}

impl<E: Executor> Attention<E> {
    /// Checks the config, and that its tiles fit the GPU.
    pub fn new(gpu: &Gpu<E>, config: Config) -> Result<Self> {
        config.check()?;
        let attention = Self { gpu: gpu.clone(), config, custom: None, forced: None };
        attention.heuristic(1).map(|_| attention)
    }

    /// The same attention through another handle, such as that of its GPU on another stream. It is cheap enough for
    /// each call.
    pub fn on(&self, gpu: &Gpu<E>) -> Self {
        Self { gpu: gpu.clone(), config: self.config.clone(), ..*self }
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu<E> {
        &self.gpu
    }

    /// What it computes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Passes every score through `S`, which reads [`Operands::extras`].
    pub fn with_score<S: Score>(self) -> Self {
        Self { custom: Some(Hook::of::<S>()), ..self }
    }

    /// The same, for a function that says which tiles it hides or leaves untouched.
    pub fn with_tile_score<S: TileScore>(self) -> Self {
        Self { custom: Some(Hook::of_tiles::<S>()), ..self }
    }

    /// Overrides tables and heuristics with a choice that a table could hold. Planning refuses any other.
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
        if let Some(forced) = self.forced.filter(|forced| {
            !(self.is_tunable() && shape.accepts(gpu.device(), *forced) && self.fits(forced))
        }) {
            return Err(Error::invalid(
                "choice",
                forced,
                "one that a tuning table could hold for this batch",
            ));
        }
        let tuned =
            self.tables().iter().find_map(|table| table.choose(shape)).filter(|choice| self.fits(choice));
        match self.forced.or(tuned) {
            Some(choice) => Strategy::new(gpu.device(), self.arch(), choice, config, batch),
            None => Strategy::untuned(gpu.device(), self.arch(), config, batch),
        }
    }

    /// The workspace that [`Self::plan`] needs. It depends on the batch's shapes, not on its lengths.
    pub fn workspace_bytes(&self, batch: &Batch<&E::Buffer>) -> Result<usize> {
        Ok(self.strategy(batch)?.room.bytes())
    }

    /// Balances a step's work on the device, without waiting for it or allocating, so a graph can capture it. The
    /// workspace may hold anything. It is the plan's alone: with a CubeCL client, use no clone of its handle meanwhile.
    pub fn plan<'a>(
        &self,
        batch: &Batch<&'a E::Buffer>,
        workspace: &'a mut E::Buffer,
    ) -> Result<Plan<'a, E>> {
        Plan::lent(&self.gpu, &self.config, batch, self.strategy(batch)?, workspace)?.started()
    }

    /// The plan that [`Self::plan`] has left in `workspace`, for callers that can keep only buffers. It launches nothing.
    ///
    /// # Safety
    ///
    /// That call must have had this config, GPU, tuning and batch, and only its plan's runs may have used the workspace since.
    #[doc(hidden)]
    pub unsafe fn resume<'a>(
        &self,
        batch: &Batch<&'a E::Buffer>,
        workspace: &'a mut E::Buffer,
    ) -> Result<Plan<'a, E>> {
        Plan::lent(&self.gpu, &self.config, batch, self.strategy(batch)?, workspace)
    }

    /// [`Self::plan`] in memory that it allocates. The plan borrows nothing, and its runs on several streams overlap.
    pub fn plan_owned(&self, batch: Batch<E::Buffer>) -> Result<Plan<'static, E>> {
        let strategy = self.strategy(&batch.map(|buffer| buffer))?;
        Plan::owned(&self.gpu, &self.config, batch, strategy)?.started()
    }

    /// Queues one layer's attention.
    pub fn run(&self, plan: &Plan<E>, operands: &Operands<&E::Buffer>) -> Result<()> {
        plan.run(&self.gpu, &self.config, |work| {
            self.check(&work.batch, operands, |buffer| E::size(buffer))?;
            let workspace = work.whole_workspace();
            let lse = operands.lse.iter().map(|lse| ("lse", lse));
            let outputs =
                &Vec::from_iter([("out", &operands.out), ("workspace", &workspace)].into_iter().chain(lse));
            require_apart(outputs, operands.inputs().chain(work.batch.tensors()), |buffer| E::place(buffer))?;
            work.launches(operands, self.custom)?
                .into_iter()
                .try_for_each(|launch| self.gpu.executor().launch(launch))
        })
    }

    /// Compiles every kernel that batches of any size and lengths need, and waits for that. It reads and writes
    /// no element: only the kind of keys, the options given, and their types and alignment matter.
    pub fn warm_up(&self, batch: &Batch<&E::Buffer>, operands: &Operands<&E::Buffer>) -> Result<()> {
        let Self { gpu, config, .. } = self;
        batch.check(config, |buffer| E::size(buffer))?;
        self.check(batch, operands, |buffer| E::size(buffer))?;
        let nothing = Batch::dense(0, 0, 0);
        let strategy = Strategy::new(gpu.device(), self.arch(), self.heuristic(1)?, config, &nothing)?;
        let strategy = strategy.with_every_launch(config, batch);
        let workspace = gpu.allocate(strategy.room.bytes())?;
        let mut work = Work {
            gpu,
            config: config.clone(),
            batch: nothing,
            strategy,
            list: &workspace,
            workspace: &workspace,
        };
        work.start()?;
        work.batch = batch.clone();
        let shape = Shape::new(gpu.target_for(config), config, batch);
        let tuned = self
            .tables()
            .iter()
            .flat_map(|table| table.entries_like(shape))
            .filter(|entry| self.fits(&entry.choice));
        for choice in tiles::ROW_CLASSES
            .map(|rows| self.heuristic(rows))
            .into_iter()
            .chain(tuned.map(|entry| Ok(entry.choice)))
        {
            work.strategy.tiles = choice?.tiles;
            // The batch must not be listed, and a failure must mark none of the caller's buffers.
            let launches = work.launches(operands, self.custom)?;
            for mut launch in launches
                .into_iter()
                .filter(|launch| !matches!(launch.kernel, Kernel::FindPrefixes(_) | Kernel::Plan(_)))
            {
                for binding in launch.buffers.iter_mut().filter(|binding| binding.access == Access::Write) {
                    binding.access =
                        if std::ptr::eq(binding.buffer, &workspace) { Access::Write } else { Access::Read };
                }
                gpu.executor().launch(launch)?;
                gpu.executor().check(&workspace)?;
            }
        }
        gpu.executor().wait()?;
        gpu.require_no_faults()
    }

    /// A table would make a batch-invariant result depend on the batch's size, and products in fp8 have no choice of keys.
    /// Its entries are for all the keys of caches of one type, in whole eights.
    fn is_tunable(&self) -> bool {
        let (config, [keys, second]) = (&self.config, self.config.cache_types());
        !(config.batch_invariant || config.fp8_products || config.sparsity.is_some())
            && keys == second
            && config.has_whole_eights()
    }

    /// Whether a table's tiles leave room for the tokens' scales, of which it knows nothing.
    fn fits(&self, choice: &Choice) -> bool {
        let block = || strategy::blueprint(&self.config, self.arch(), choice.tiles).block();
        !self.config.token_scales || block().shared_bytes() <= self.gpu.device().shared_memory
    }

    fn tables(&self) -> &[Table] {
        if self.is_tunable() { &self.gpu.tables } else { &[] }
    }

    fn arch(&self) -> Arch {
        Arch::of(self.gpu.device(), self.gpu.target_for(&self.config))
    }

    fn heuristic(&self, rows: usize) -> Result<Choice> {
        Ok(Choice { tiles: tiles::choose(self.gpu.device(), self.arch(), &self.config, rows)?, waves: None })
    }

    /// Checks the operands' types and shapes. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check<B, C>(
        &self,
        batch: &Batch<C>,
        operands: &Operands<B>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        operands.check(&self.config, batch, bytes)?;
        if matches!(batch.keys, Keys::Slots) {
            attn_spec::require_no_positions(&[("score function", self.custom.is_some())])?;
        }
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

impl<E: Executor> Gpu<E> {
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
        attention.check(batch, operands, |buffer| E::size(buffer))?;
        attention.run(&attention.plan(batch, &mut workspace)?, operands)
    }
}
