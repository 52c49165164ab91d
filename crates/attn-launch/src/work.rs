//! A batch's work items: where they and a run's scratch lie, and the launch that lists them.

use crate::Gpu;
use crate::batch::{spans, window};
use crate::bind::Binder;
use crate::executor::{Binding, Executor, Launch};
use crate::strategy::Strategy;
use attn_kernels::{Arch, Kernel, PLAN_THREADS, PlanBlueprint, PlanBuffers, PlanScalars, PrefixScalars};
use attn_spec::{Batch, Config, DType, Mistake, Result, Tensor, require_apart};

/// A plan as one launch sees it.
pub struct Work<'a, E: Executor> {
    pub gpu: &'a Gpu<E>,
    pub config: Config,
    pub batch: Batch<&'a E::Buffer>,
    pub strategy: Strategy,
    /// The items, which many runs read. This may be the workspace, which starts with room for them.
    pub list: &'a E::Buffer,
    /// The counters and partial results, which are one run's at a time.
    pub workspace: &'a E::Buffer,
}

impl<'a, E: Executor> Work<'a, E> {
    /// Checks the workspace.
    pub(crate) fn check(&self) -> Result<()> {
        let needed = self.strategy.room.bytes();
        let (size, start) = (E::size(self.workspace), E::start(self.workspace));
        let alignment = self.gpu.executor().binding_alignment().max(16);
        if size < needed || !start.is_multiple_of(alignment) {
            let mistake = if size < needed { Mistake::TooSmall { needed } } else { Mistake::Layout };
            let given = format_args!("{size} bytes from byte {start}");
            return Err(mistake.error(
                "workspace",
                given,
                format_args!("{needed} bytes from a multiple of {alignment}"),
            ));
        }
        require_apart(&[("workspace", &self.whole_workspace())], self.batch.tensors(), |buffer| {
            E::place(buffer)
        })
    }

    /// The same in another workspace, with a list of its own if this one holds the list.
    pub(crate) fn moved_to(self, workspace: &'a E::Buffer) -> Self {
        let list = if std::ptr::eq(self.list, self.workspace) { workspace } else { self.list };
        Self { list, workspace, ..self }
    }

    /// Queues the listing of the items, which also zeroes their counters.
    pub(crate) fn start(&self) -> Result<()> {
        self.listing(0, self.list)?.into_iter().try_for_each(|launch| self.gpu.executor().launch(launch))
    }

    /// The launches that write `list`, with every key tile that a tree mask of `drafts` could bring into a window.
    pub(crate) fn listing(&self, drafts: usize, list: &'a E::Buffer) -> Result<Vec<Launch<'a, E::Buffer>>> {
        let (bp, mut launches) =
            (PlanBlueprint { arch: self.binder().arch, is_general: self.strategy.is_general }, Vec::new());
        let (buffers, mut scalars) = self.arguments(drafts, list)?;
        if let Some(room) = self.strategy.room.prefixes {
            let (table, layout) =
                self.binder().bind_indices("page ids", self.batch.keys.page_ids().map(|(_, ids)| ids))?;
            let mut search = Launch::new(Kernel::FindPrefixes(bp), 1, buffers.clone(), scalars);
            search.push([table.binding], PrefixScalars { wide: layout.wide, ..room });
            launches.push(search);
            scalars.records = room.records;
        }
        let blocks =
            self.strategy.room.items.div_ceil(PLAN_THREADS).min(self.gpu.device().multiprocessors.max(1));
        launches.push(Launch::new(Kernel::Plan(bp), blocks, buffers, scalars));
        Ok(launches)
    }

    pub(crate) fn binder(&self) -> Binder<'a, E> {
        Binder { gpu: self.gpu, arch: Arch::of(self.gpu.device(), self.gpu.target_for(&self.config)) }
    }

    pub(crate) fn whole_workspace(&self) -> Tensor<&'a E::Buffer> {
        Tensor::new(self.workspace, DType::Bool, [self.strategy.room.bytes()])
    }

    /// The items in `list`; and the counters, partial outputs, their statistics and carried states.
    pub(crate) fn regions(&self, list: &'a E::Buffer) -> [Binding<'a, E::Buffer>; 5] {
        let layout = self.strategy.room.layout();
        let element_bytes = [16, 4, 8, 8, 16];
        std::array::from_fn(|region| {
            let len = (layout[region + 1] - layout[region]) / element_bytes[region];
            self.gpu.written(Binding::new(
                if region == 0 { list } else { self.workspace },
                layout[region],
                len,
            ))
        })
    }

    fn arguments(
        &self,
        drafts: usize,
        list: &'a E::Buffer,
    ) -> Result<(Vec<Binding<'a, E::Buffer>>, PlanScalars)> {
        let Self { gpu, config, batch, strategy, .. } = self;
        let (lists, shape) = self.binder().bind_batch(batch, config.page_size)?;
        let spans = spans(config, batch);
        // This kernel's addresses have 32 bits.
        self.binder().bind_indices("spans", spans.as_ref())?;
        let view = spans.as_ref().map(|spans| self.binder().bind_view("spans", spans)).transpose()?;
        let ([spans], layout) = view.unwrap_or(([gpu.absent()], Default::default()));

        let scalars = PlanScalars {
            batch: shape,
            has_spans: (layout.c.last > 0).into(),
            spans: layout,
            window: window(config, batch, 0),
            reach: window(config, batch, drafts),
            kv_heads: config.kv_heads as u32,
            group: (config.heads / config.kv_heads) as u32,
            tile_rows: strategy.tiles.rows,
            tile_keys: strategy.tiles.keys,
            segment_tiles: self.binder().arch.problem(config).segment_keys() / strategy.tiles.keys,
            list_rows: config.list_rows().map_or(0, |rows| rows.min(1 << 30) as u32),
            list_tiles: config
                .sparsity
                .map_or(0, |lists| (lists.most_keys() as u32).div_ceil(strategy.tiles.keys)),
            batch_invariant: config.batch_invariant.into(),
            blocks: strategy.wave,
            item_rows: strategy.item_rows,
            split_capacity: strategy.room.splits,
            costs: strategy.costs,
            cached_keys: strategy.cached_keys,
            records: 0,
            item_capacity: strategy.room.items,
            partial_capacity: strategy.room.partials,
        };
        let [items, counters, ..] = self.regions(list);
        let own = PlanBuffers { spans, items, counters, status: gpu.status_words() };
        Ok(([Vec::from(lists), own.into()].concat(), scalars))
    }
}
