//! A batch as kernel arguments.

use crate::bind::Binder;
use crate::executor::{Binding, Executor};
use attn_kernels::{BatchBuffers, BatchScalars, KeyKind, OffsetKind, Offsets, Window};
use attn_spec::lowered::{Keys, Queries};
use attn_spec::{Batch, Config, DType, MAX_LENGTH, Mistake, Offset, Result, Tensor};

/// How far a query sees to one side, if that is a number of `keys` and so many `more`.
fn reach(keys: Option<usize>, more: usize) -> i32 {
    keys.unwrap_or(usize::MAX).saturating_add(more).min(Window::UNBOUNDED as usize) as i32
}

/// The keys that a query may see by its position, where a tree mask can move positions by up to `drafts`.
pub fn local_window<B>(config: &Config, batch: &Batch<B>, drafts: usize) -> Window {
    let in_chunk = config.chunk.map(|chunk| chunk - 1);
    Window {
        left: reach(config.reach_left(), drafts),
        right: reach(config.window_right.into_iter().chain(in_chunk).min(), drafts),
        chunk: config.chunk.map_or(0, |chunk| reach(Some(chunk), 0) as u32),
        drafts: drafts.min(MAX_LENGTH) as i32,
        stride: batch.key_stride as u32,
    }
}

/// The same by its place, and so with causality, unless spans decide that.
pub fn window<B: Clone>(config: &Config, batch: &Batch<B>, drafts: usize) -> Window {
    let local = local_window(config, batch, drafts);
    Window { right: if config.causal && spans(config, batch).is_none() { 0 } else { local.right }, ..local }
}

/// `[requests, count, 2, words]` of 32 bits, if there are spans that make a difference.
pub fn spans<B: Clone>(config: &Config, batch: &Batch<B>) -> Option<Tensor<B>> {
    let mut spans = batch.spans.clone().filter(|spans| config.causal && !spans.is_empty())?.with_axis(3);
    if spans.dtype == DType::I64 {
        spans.strides.iter_mut().chain([&mut spans.offset]).for_each(|len| *len = len.saturating_mul(2));
        (spans.dtype, spans.shape[3], spans.strides[3]) = (DType::I32, 2, 1);
    }
    Some(spans)
}

impl<'a, E: Executor> Binder<'a, E> {
    /// The distance from one row of page ids to the next, or without any from one page to the next.
    fn table_stride(&self, batch: &Batch<&'a E::Buffer>) -> Result<u32> {
        let Some((name, ids)) = batch.keys.page_ids() else { return Ok(1) };
        let strides = self.bind_indices(name, Some(ids))?.0.strides;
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
        let (bound, list) = self.bind_indices(name, offset.and_then(Offset::device))?;
        let host = offset.and_then(Offset::host);
        let given = if host.is_some() { OffsetKind::HOST } else { OffsetKind::DEVICE };
        let kind = if offset.is_some() { given } else { OffsetKind::NONE };
        Ok((bound.binding, Offsets { kind, host: host.unwrap_or(0) as i32, list }))
    }

    /// The lists of a checked batch whose pages, if it has any, hold `page_size` tokens.
    pub fn bind_batch(
        &self,
        batch: &Batch<&'a E::Buffer>,
        page_size: usize,
    ) -> Result<(BatchBuffers<Binding<'a, E::Buffer>>, BatchScalars)> {
        let (tokens, indptr) = match batch.queries.lower() {
            Queries::Uniform { len } => (len, None),
            Queries::Ragged { indptr, tokens } => (tokens, Some(indptr)),
        };
        let capacity = batch.keys.capacity(page_size);
        let (key_kind, key_limit, table_rows) = match batch.keys.lower() {
            Keys::Dense { .. } | Keys::Slots => (KeyKind::DENSE, capacity, 0),
            // A row is checked as a page, by a kernel that knows the cache.
            Keys::Rows { .. } => (KeyKind::TABLE, capacity, usize::MAX),
            Keys::Packed { .. } => (KeyKind::PACKED, capacity, 0),
            Keys::Table { table, .. } => (KeyKind::TABLE, capacity, table.shape[0]),
            Keys::Csr { indices, .. } => (KeyKind::CSR, indices.len(), 0),
        };
        let [index, extra] = batch.keys.lists();
        let query_indptr = self.bind_indices("query indptr", indptr)?;
        let query_lens = self.bind_indices("query_lens", batch.query_lens.as_ref())?;
        let (key_index, key_extra) =
            (self.bind_indices(index.0, index.1)?, self.bind_indices(extra.0, extra.1)?);
        let first_slots = self.bind_indices("first_slots", batch.first_slots.as_ref())?;
        let causal_offsets = self.offsets("causal_offset", batch.causal_offset.as_ref())?;
        let key_offsets = self.offsets("key_offset", Some(&batch.key_offset))?;

        let scalars = BatchScalars {
            requests: batch.requests as u32,
            ragged: indptr.is_some().into(),
            tokens: tokens as u32,
            query_indptr: query_indptr.1,
            has_query_lens: batch.query_lens.is_some().into(),
            query_lens: query_lens.1,
            key_kind,
            key_limit: key_limit as u32,
            key_index: key_index.1,
            has_key_extra: extra.1.is_some().into(),
            key_extra: key_extra.1,
            table_rows: table_rows.min(i32::MAX as usize) as u32,
            table_stride: self.table_stride(batch)?,
            page_size: page_size as u32,
            has_first_slots: batch.first_slots.is_some().into(),
            first_slots: first_slots.1,
            key_stride: batch.key_stride as u32,
            most_keys: (MAX_LENGTH / batch.key_stride) as u32,
            causal_offsets: causal_offsets.1,
            key_offsets: key_offsets.1,
        };
        let buffers = BatchBuffers {
            query_indptr: query_indptr.0.binding,
            query_lens: query_lens.0.binding,
            key_index: key_index.0.binding,
            key_extra: key_extra.0.binding,
            first_slots: first_slots.0.binding,
            causal_offsets: causal_offsets.0,
            key_offsets: key_offsets.0,
        };
        Ok((buffers, scalars))
    }
}
