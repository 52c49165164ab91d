//! A step's plan: the memory that it holds, and which run may use what.

use crate::Gpu;
use crate::executor::Executor;
use crate::lock::lock;
use crate::strategy::Strategy;
use crate::work::Work;
use attn_spec::{Batch, Config, Mistake, Result};
use std::fmt;
use std::sync::{Arc, Mutex};

/// The most streams beside its own for which a plan allocates a workspace. Further ones take turns.
const MOST_GUESTS: usize = 8;

/// A batch's list of work, balanced on the device. One plan serves every layer of a step whose config
/// [plans alike](Config::plans_like). A clone is cheap, and is the same plan.
///
/// Runs only read the list, but each needs counters and partial results to itself:
///
/// | Made by | Holds | A run on another stream |
/// | --- | --- | --- |
/// | [`plan`](crate::Attention::plan) | borrows the batch, and one workspace | takes its turn with the others |
/// | [`plan_owned`](crate::Attention::plan_owned) | owns the batch, and a workspace for each stream | runs beside them |
///
/// A CubeCL client has a stream for each thread, and orders two by making the host wait. A `Driver` uses events.
pub struct Plan<'a, E: Executor>(Arc<Planned<'a, E>>);

struct Planned<'a, E: Executor> {
    gpu: Gpu<E>,
    config: Config,
    strategy: Strategy,
    memory: Memory<'a, E>,
    /// The stream that it was made on.
    home: E::Stream,
    /// Held while a run in the first workspace is queued.
    turn: Mutex<()>,
}

enum Memory<'a, E: Executor> {
    Lent {
        batch: Batch<&'a E::Buffer>,
        workspace: &'a E::Buffer,
    },
    Owned {
        batch: Batch<E::Buffer>,
        /// `None` if kernels find the list only in their workspace, each of which then has its own.
        list: Option<E::Buffer>,
        workspace: E::Buffer,
        guests: Mutex<Vec<Arc<Guest<E>>>>,
    },
}

/// Another stream, and the workspace that only it uses.
struct Guest<E: Executor> {
    stream: E::Stream,
    workspace: Mutex<E::Buffer>,
}

impl<E: Executor> Clone for Plan<'_, E> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<E: Executor> fmt::Debug for Plan<'_, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Work { gpu, config, batch, .. } = self.0.work();
        f.debug_struct("Plan")
            .field("gpu", gpu)
            .field("config", &config)
            .field("batch", &batch)
            .finish_non_exhaustive()
    }
}

impl<'a, E: Executor> Plan<'a, E> {
    pub(crate) fn lent(
        gpu: &Gpu<E>,
        config: &Config,
        batch: &Batch<&'a E::Buffer>,
        strategy: Strategy,
        workspace: &'a mut E::Buffer,
    ) -> Result<Self> {
        gpu.executor().claim(workspace)?;
        Self::new(gpu, config, strategy, Memory::Lent { batch: batch.clone(), workspace })
    }

    pub(crate) fn owned(
        gpu: &Gpu<E>,
        config: &Config,
        batch: Batch<E::Buffer>,
        strategy: Strategy,
    ) -> Result<Self> {
        let [_, list_bytes, .., bytes] = strategy.room.layout();
        let is_apart = !gpu.arch().problem(config).binds_workspace_whole;
        let (list, workspace) =
            (is_apart.then(|| gpu.allocate(list_bytes)).transpose()?, gpu.allocate(bytes)?);
        Self::new(gpu, config, strategy, Memory::Owned { batch, list, workspace, guests: Mutex::default() })
    }

    fn new(gpu: &Gpu<E>, config: &Config, strategy: Strategy, memory: Memory<'a, E>) -> Result<Self> {
        let (home, turn) = (gpu.executor().stream(), Mutex::default());
        let planned = Planned { gpu: gpu.clone(), config: config.clone(), strategy, memory, home, turn };
        planned.work().check()?;
        Ok(Self(Arc::new(planned)))
    }

    pub(crate) fn started(self) -> Result<Self> {
        self.0.work().start().map(|()| self)
    }

    /// Lets `queue` queue one run under `config` on the stream of `gpu`, in a workspace that no other run is using.
    pub(crate) fn run(
        &self,
        gpu: &Gpu<E>,
        config: &Config,
        queue: impl FnOnce(&Work<E>) -> Result<()>,
    ) -> Result<()> {
        let (plan, executor) = (&*self.0, gpu.executor());
        let serves =
            gpu.is(&plan.gpu) && gpu.target() == plan.gpu.target() && config.plans_like(&plan.config);
        Mistake::Foreign.unless(
            serves,
            "plan",
            "one for another config or GPU",
            "one that this attention made",
        )?;

        let (work, here) = (Work { gpu, config: config.clone(), ..plan.work() }, executor.stream());
        if here == plan.home || executor.is_ordered_by_caller() {
            let _turn = lock(&plan.turn);
            return queue(&work);
        }
        if let Some(guest) = plan.guest(gpu, &here)? {
            return queue(&work.moved_to(&lock(&guest.workspace)));
        }
        let _turn = lock(&plan.turn);
        executor.order(&plan.home, &here)?;
        queue(&work).and(executor.order(&here, &plan.home))
    }
}

impl<E: Executor> Planned<'_, E> {
    /// The work on its own stream.
    fn work(&self) -> Work<'_, E> {
        let (batch, list, workspace) = match &self.memory {
            Memory::Lent { batch, workspace } => (batch.clone(), *workspace, *workspace),
            Memory::Owned { batch, list, workspace, .. } => {
                (batch.map(|buffer| buffer), list.as_ref().unwrap_or(workspace), workspace)
            }
        };
        Work { gpu: &self.gpu, config: self.config.clone(), batch, strategy: self.strategy, list, workspace }
    }

    /// The workspace of `stream`, which is that of `gpu`, if it may have one.
    fn guest(&self, gpu: &Gpu<E>, stream: &E::Stream) -> Result<Option<Arc<Guest<E>>>> {
        let Memory::Owned { list, guests, .. } = &self.memory else { return Ok(None) };
        let mut guests = lock(guests);
        let known = guests.iter().find(|guest| guest.stream == *stream);
        if known.is_some() || guests.len() == MOST_GUESTS {
            return Ok(known.cloned());
        }
        // The list must be complete before this stream reads it.
        gpu.executor().order(&self.home, stream)?;
        let [_, counters, counters_end, .., bytes] = self.strategy.room.layout();
        let workspace = gpu.allocate(bytes)?;
        match list {
            Some(_) => gpu.executor().clear(&workspace, counters..counters_end)?,
            None => Work { gpu, ..self.work() }.moved_to(&workspace).start()?,
        }
        guests.push(Arc::new(Guest { stream: stream.clone(), workspace: workspace.into() }));
        Ok(guests.last().cloned())
    }
}
