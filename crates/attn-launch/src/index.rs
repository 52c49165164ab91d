//! The calls that choose the keys of sparse attention.

use crate::Gpu;
use crate::bind::{Step, require_writable, saturated};
use crate::executor::{Binding, Executor, Launch};
use crate::strategy::outline::is_offset;
use attn_kernels::{
    FLAT_THREADS, IndexBlueprint, IndexBuffers, IndexScalars, Kernel, TopKBlueprint, TopKBuffers, TopKScalars,
};
use attn_spec::{Chip, DType, Error, Index, Lack, Mistake, Result, Tensor, TopK, require_apart};
use std::ops::Range;

/// The most that scores which are not kept may take. Tokens go through it in turns.
const SCRATCH_BYTES: usize = 256 << 20;
/// Blocks should fill the device this often, but take no more tiles of keys than this, nor fewer for each of their tokens.
const WAVES: usize = 16;
const MOST_TILES: usize = 128;
const LEAST_TILES: usize = 8;
const MOST_BLOCKS: usize = 1 << 23;

/// (the tokens of a turn, the keys that each has room for, the byte at which their scores start) in a workspace.
fn scratch<B>(index: &Index<&B>) -> [usize; 3] {
    let columns = index.batch.keys.capacity(index.paged().0.shape[1]).max(1).next_multiple_of(32);
    let (tokens, most) = (index.batch.tokens().max(1), (SCRATCH_BYTES / 4 / columns / 4 * 4).max(4));
    let rows = tokens.div_ceil(tokens.div_ceil(most)).next_multiple_of(4).min(tokens);
    [rows, columns, (4 * rows).next_multiple_of(256)]
}

fn blocks<'a, B>(
    kernel: Kernel,
    count: usize,
    buffers: Vec<Binding<'a, B>>,
    scalars: impl bytemuck::Pod,
) -> Result<Launch<'a, B>> {
    Launch::flat(kernel, ("tokens", count * FLAT_THREADS as usize), buffers, scalars)
}

impl<E: Executor> Gpu<E> {
    /// The workspace that [`Self::index`] needs: none if the scores are kept, and never much over 256 MiB.
    pub fn index_workspace_bytes(&self, index: &Index<&E::Buffer>) -> Result<usize> {
        index.check(|buffer| E::size(buffer))?;
        let [rows, columns, start] = scratch(index);
        Ok(if index.scores.is_some() { 0 } else { start + 4 * rows * columns })
    }

    /// Queues an indexer, and top-k of its scores if there are lists. It does not wait or allocate, so a graph can capture it once
    /// a call of this shape has compiled the kernels. The workspace may hold anything.
    pub fn index(&self, index: &Index<&E::Buffer>, workspace: &mut E::Buffer) -> Result<()> {
        let (needed, size) = (self.index_workspace_bytes(index)?, E::size(workspace));
        let given = format_args!("{size} bytes");
        Mistake::TooSmall { needed }.unless(
            size >= needed,
            "workspace",
            given,
            format_args!("{needed} bytes"),
        )?;
        if needed > 0 {
            self.executor().claim(workspace)?;
        }
        let (workspace, [rows, columns, start]) = (&*workspace, scratch(index));
        let whole = Tensor::new(workspace, DType::Bool, [needed]);
        let outputs = [index.outputs(), vec![("workspace", &whole)]].concat();
        require_apart(&outputs, index.inputs(), |buffer| E::place(buffer))?;

        let (scores, seen) = match &index.scores {
            Some(kept) => (kept.clone(), None),
            None => (
                Tensor::new(workspace, DType::F32, [rows, columns]).with_offset(start / 4),
                Some(Tensor::new(workspace, DType::I32, [rows])),
            ),
        };
        let (tokens, mut launches) = (index.batch.tokens(), Vec::new());
        for first in (0..tokens.max(1)).step_by(scores.shape[0].max(1)) {
            let turn = first..tokens.min(first + scores.shape[0]);
            launches.push(self.scoring(index, turn.clone(), &scores, seen.as_ref())?);
            if let Some(lists) = index.lists.clone() {
                let mut top_k = TopK::new(scores.clone(), lists);
                (top_k.lens, top_k.list_lens) = (seen.clone(), index.list_lens.clone());
                launches.push(self.choosing(&top_k, turn)?);
            }
        }
        launches.into_iter().try_for_each(|launch| self.executor().launch(launch))
    }

    /// Queues top-k. A call with no rows compiles the kernel ahead.
    pub fn top_k(&self, top_k: &TopK<&E::Buffer>) -> Result<()> {
        top_k.check(|buffer| E::size(buffer))?;
        top_k.require_apart(|buffer| E::place(buffer))?;
        self.executor().launch(self.choosing(top_k, 0..top_k.lists.shape[0])?)
    }

    /// The binding of an output of words, and the stride of its rows.
    fn output<'a>(
        &'a self,
        name: &str,
        tensor: Option<&Tensor<&'a E::Buffer>>,
    ) -> Result<(Binding<'a, E::Buffer>, u32)> {
        tensor.iter().try_for_each(|tensor| require_writable::<E>(name, tensor.buffer))?;
        let is_list = tensor.is_some_and(|tensor| tensor.shape.len() == 1);
        let bound = self.binder().bind(name, tensor, if is_list { Step::Element } else { Step::Run(1) })?;
        Ok((self.written(bound.binding), bound.strides[0]))
    }

    /// The launch that fills the `lists` of a call from its first rows of scores.
    fn choosing<'a>(
        &'a self,
        top_k: &TopK<&'a E::Buffer>,
        lists: Range<usize>,
    ) -> Result<Launch<'a, E::Buffer>> {
        let scores = self.binder().bind("scores", Some(&top_k.scores), Step::Run(1))?;
        let lens = self.binder().bind_indices("lens", top_k.lens.as_ref())?;
        let (entries, counts) =
            (self.output("lists", Some(&top_k.lists))?, self.output("list_lens", top_k.list_lens.as_ref())?);
        let scalars = TopKScalars {
            rows: lists.len() as u32,
            columns: top_k.scores.shape[1] as u32,
            score_stride: scores.strides[0],
            has_lens: top_k.lens.is_some().into(),
            lens: lens.1,
            first_list: lists.start as u32,
            entries: top_k.lists.shape[1] as u32,
            list_stride: entries.1,
            has_list_lens: top_k.list_lens.is_some().into(),
            list_len_stride: counts.1,
        };
        let buffers = TopKBuffers {
            scores: scores.binding,
            lens: lens.0.binding,
            lists: entries.0,
            list_lens: counts.0,
            status: self.status_words(),
        };
        let threads = if self.device().chip == Chip::Other { FLAT_THREADS } else { 1024 };
        blocks(
            Kernel::TopK(TopKBlueprint { arch: self.arch(), threads }),
            lists.len(),
            buffers.into(),
            scalars,
        )
    }

    fn index_blueprint(&self, index: &Index<&E::Buffer>, page_size: usize) -> Result<IndexBlueprint> {
        let (Index { batch, q, .. }, arch) = (index, self.arch());
        let (heads, size) = (q.shape[1] as u32, q.shape[2] as u32);
        let tokens = saturated(batch.tokens() / batch.requests.max(1)).max(1);
        let blueprint = |tiles| IndexBlueprint {
            arch,
            heads,
            size,
            page_size: batch.keys.is_paged().then_some(page_size as u32),
            has_wide_ids: batch.keys.page_ids().is_some_and(|ids| ids.1.dtype == DType::I64),
            is_offset: is_offset(batch),
            fills: index.scores.is_some(),
            tiles,
        };
        let mut all = IndexBlueprint::tiles(arch, heads, 1 << tokens.ilog2()).map(blueprint);
        all.find(|bp| bp.block().shared_bytes() <= self.device().shared_memory).ok_or_else(|| {
            let device = self.device();
            Error::Unsupported(Lack::Capacity(format!(
                "an indexer of {heads} heads of {size} needs more shared memory than {device} has"
            )))
        })
    }

    /// The launch that scores the keys of some `tokens` into the first rows of `scores`.
    fn scoring<'a>(
        &'a self,
        index: &Index<&'a E::Buffer>,
        tokens: Range<usize>,
        scores: &Tensor<&'a E::Buffer>,
        seen: Option<&Tensor<&'a E::Buffer>>,
    ) -> Result<Launch<'a, E::Buffer>> {
        let (binder, (keys, scales)) = (self.binder(), index.paged());
        let bp = self.index_blueprint(index, keys.shape[1])?;
        let (lists, batch) = binder.bind_batch(&index.batch, keys.shape[1])?;
        let (name, ids) = index.batch.keys.page_ids().unzip();
        let (table, _) = binder.bind_indices(name.unwrap_or_default(), ids)?;
        let q = binder.bind("q", Some(&index.q), Step::Run(16))?.with_requests("q", 0)?;
        let k = binder.bind("k", Some(&keys), Step::Run(bp.key_piece()))?;
        let (written, score_stride) = self.output("scores", Some(scores))?;

        let groups = tokens.len().div_ceil(bp.tokens() as usize).max(1);
        let tiles =
            index.batch.keys.capacity(keys.shape[1]).min(scores.shape[1]).div_ceil(bp.tiles.rows as usize);
        let wave = self.device().multiprocessors * bp.block().resident_blocks(self.device().shared_memory);
        let least_tiles = LEAST_TILES * bp.tokens() as usize;
        let shares = (WAVES * wave as usize / groups).max(tiles.div_ceil(MOST_TILES));
        let shares = shares.min(tiles.div_ceil(least_tiles)).min(MOST_BLOCKS / groups).max(1);
        let scalars = IndexScalars {
            batch,
            q: q.leading(),
            k: k.leading(),
            pages: keys.shape[0].min(i32::MAX as usize) as u32,
            first_token: tokens.start as u32,
            tokens: tokens.len() as u32,
            score_stride,
            columns: scores.shape[1] as u32,
            shares: shares as u32,
            least_tiles: least_tiles as u32,
        };
        let (seen, status) = (self.output("workspace", seen)?.0, self.status_words());
        let own =
            IndexBuffers { table: table.binding, q: q.binding, k: k.binding, scores: written, seen, status };
        let mut launch =
            blocks(Kernel::Index(bp), groups * shares, [Vec::from(lists), own.into()].concat(), scalars)?;
        for (name, tensor) in [("weights", &index.weights), ("k_scales", &scales)] {
            let (binding, layout) = binder.bind_view(name, tensor)?;
            launch.push(binding, layout);
        }
        Ok(launch)
    }
}
