//! A batch's work items: where they and a run's scratch lie, and the launch that lists them.

use crate::Gpu;
use crate::bind::Binder;
use crate::executor::{Binding, Executor, Launch};
use crate::strategy::{self, Strategy};
use attn_kernels::{
    Kernel, KeyKind, OffsetKind, Offsets, PLAN_THREADS, PlanBuffers, PlanScalars, PrefixScalars, Window,
};
use attn_spec::lowered::{Keys, Queries};
use attn_spec::{Batch, Config, DType, Mistake, Offset, Result, Tensor, require_apart};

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

/// How far a query sees to one side, if that is a number of `keys` and so many `more`.
pub(crate) fn reach(keys: Option<usize>, more: usize) -> i32 {
    keys.unwrap_or(usize::MAX).saturating_add(more).min(Window::UNBOUNDED as usize) as i32
}

/// The keys that a query may see by its place, where a tree mask can move positions by up to `drafts`.
pub(crate) fn window(config: &Config, drafts: usize) -> Window {
    let right = if config.causal { 0 } else { reach(config.window_right, drafts) };
    Window { left: reach(config.window_left, drafts), right }
}

impl<'a, E: Executor> Work<'a, E> {
    /// Checks the workspace, and queues the listing of the items, which also zeroes their counters.
    pub(crate) fn start(&self) -> Result<()> {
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
        })?;
        self.listing(0, self.list)?.into_iter().try_for_each(|launch| self.gpu.executor().launch(launch))
    }

    /// The launches that write `list`, with every key tile that a tree mask of `drafts` could bring into a window.
    pub(crate) fn listing(&self, drafts: usize, list: &'a E::Buffer) -> Result<Vec<Launch<'a, E::Buffer>>> {
        let (arch, mut launches) = (self.binder().arch, Vec::new());
        let (buffers, mut scalars) = self.arguments(drafts, list)?;
        if let Some(room) = self.strategy.room.prefixes {
            let (table, layout) =
                self.binder().bind_indices("page ids", self.page_ids().map(|(_, ids)| ids))?;
            let mut search = Launch::new(Kernel::FindPrefixes(arch), 1, buffers.clone(), scalars);
            search.push([table.binding], PrefixScalars { wide: layout.wide, ..room });
            launches.push(search);
            scalars.records = room.records;
        }
        let blocks =
            self.strategy.room.items.div_ceil(PLAN_THREADS).min(self.gpu.device().multiprocessors.max(1));
        launches.push(Launch::new(Kernel::Plan(arch), blocks, buffers, scalars));
        Ok(launches)
    }

    pub(crate) fn binder(&self) -> Binder<'a, E> {
        Binder { gpu: self.gpu, arch: strategy::arch(self.gpu.device(), self.gpu.target_for(&self.config)) }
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

    /// The page ids, if the keys are paged.
    pub(crate) fn page_ids(&self) -> Option<(&'static str, &Tensor<&'a E::Buffer>)> {
        match self.batch.keys.lower() {
            Keys::Table { table, .. } => Some(("page table", table)),
            Keys::Csr { indices, .. } => Some(("page indices", indices)),
            Keys::Dense { .. } => None,
        }
    }

    /// The distance from one row of page ids to the next.
    fn table_stride(&self) -> Result<u32> {
        let Some((name, ids)) = self.page_ids() else { return Ok(0) };
        let strides = self.binder().bind_indices(name, Some(ids))?.0.strides;
        let last = ids.shape.len() - 1;
        if strides[last] != u32::from(ids.shape[last] > 1 && !ids.is_empty()) {
            return Err(Mistake::Layout.error(
                name,
                format_args!("strides {:?}", ids.strides),
                "a last stride of 1",
            ));
        }
        Ok(strides[0])
    }

    fn offsets(
        &self,
        name: &str,
        offset: Option<&Offset<&'a E::Buffer>>,
    ) -> Result<(Binding<'a, E::Buffer>, Offsets)> {
        let (bound, list) = self.binder().bind_indices(name, offset.and_then(Offset::device))?;
        let host = offset.and_then(Offset::host);
        let given = if host.is_some() { OffsetKind::HOST } else { OffsetKind::DEVICE };
        let kind = if offset.is_some() { given } else { OffsetKind::NONE };
        Ok((bound.binding, Offsets { kind, host: host.unwrap_or(0) as i32, list }))
    }

    fn arguments(
        &self,
        drafts: usize,
        list: &'a E::Buffer,
    ) -> Result<(PlanBuffers<Binding<'a, E::Buffer>>, PlanScalars)> {
        let Self { gpu, config, batch, strategy, .. } = self;
        let (tokens, indptr) = match batch.queries.lower() {
            Queries::Uniform { len } => (len, None),
            Queries::Ragged { indptr, tokens } => (tokens, Some(indptr)),
        };
        let (key_kind, table_rows, names, index, extra) = match batch.keys.lower() {
            Keys::Dense { .. } => (KeyKind::DENSE, 0, ["", ""], None, None),
            Keys::Table { table, lens, rows } => {
                (KeyKind::TABLE, table.shape[0], ["key lengths", "table rows"], Some(lens), rows)
            }
            Keys::Csr { indptr, last_page_lens, .. } => {
                (KeyKind::CSR, 0, ["key indptr", "last page lengths"], Some(indptr), last_page_lens)
            }
        };
        let key_limit = match batch.keys.lower() {
            Keys::Csr { indices, .. } => indices.len(),
            _ => batch.keys.capacity(config.page_size),
        };
        let query_indptr = self.binder().bind_indices("query indptr", indptr)?;
        let key_index = self.binder().bind_indices(names[0], index)?;
        let key_extra = self.binder().bind_indices(names[1], extra)?;
        let causal_offsets = self.offsets("causal_offset", batch.causal_offset.as_ref())?;
        let key_offsets = self.offsets("key_offset", Some(&batch.key_offset))?;

        let scalars = PlanScalars {
            requests: batch.requests as u32,
            ragged: indptr.is_some().into(),
            tokens: tokens as u32,
            query_indptr: query_indptr.1,
            key_kind,
            key_limit: key_limit as u32,
            key_index: key_index.1,
            has_key_extra: extra.is_some().into(),
            key_extra: key_extra.1,
            table_rows: table_rows.min(i32::MAX as usize) as u32,
            table_stride: self.table_stride()?,
            page_size: config.page_size as u32,
            causal_offsets: causal_offsets.1,
            key_offsets: key_offsets.1,
            window: window(config, 0),
            reach: window(config, drafts),
            kv_heads: config.kv_heads as u32,
            group: (config.heads / config.kv_heads) as u32,
            tile_rows: strategy.tiles.rows,
            tile_keys: strategy.tiles.keys,
            segment_tiles: self.binder().arch.problem(config).segment_keys() / strategy.tiles.keys,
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
        let buffers = PlanBuffers {
            query_indptr: query_indptr.0.binding,
            key_index: key_index.0.binding,
            key_extra: key_extra.0.binding,
            causal_offsets: causal_offsets.0,
            key_offsets: key_offsets.0,
            items,
            counters,
            status: gpu.status_words(),
        };
        Ok((buffers, scalars))
    }
}
