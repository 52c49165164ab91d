//! The calls that write new tokens.

use crate::Gpu;
use crate::bind::{Bound, Step, heads_first, require_writable, rows_type, saturated, shuffled_format};
use crate::executor::{Executor, Launch};
use attn_kernels::{
    FLAT_THREADS, Format, Grain, Kernel, PartScalars, PartType, RopeType, RowsType, SegmentType,
    WriteBlueprint, WriteBuffers, WriteScalars,
};
use attn_spec::{
    Append, CacheLayout, DType, GROUP_VALUES, MlaWrite, Named, Pairing, Part, Result, Segment, Tensor, Write,
};
use std::borrow::Cow;

/// The values that a thread holds at once, where heads share the work of a norm or of RoPE.
const HELD_VALUES: u32 = 32;
/// With no more for each multiprocessor, a write takes as long as one thread does, so heads share nothing.
const FEW_VALUES: usize = 8192;

impl<E: Executor> Gpu<E> {
    /// Queues a write of new tokens, with any norm, RoPE and queries. A write of no tokens compiles its kernels ahead.
    pub fn write(&self, write: &Write<&E::Buffer>) -> Result<()> {
        write.check(|buffer| E::size(buffer))?;
        write.require_apart(|buffer| E::place(buffer))?;
        let is_grouped = write.cache.layout == CacheLayout::Grouped;
        let write = &*if is_grouped { Cow::Owned(write.clone().ungrouped()) } else { Cow::Borrowed(write) };
        let values: usize =
            write.parts().iter().flat_map(|part| &part.segments).map(|segment| segment.tokens.1.len()).sum();
        let is_fused = write.rope.is_some() || write.q_norm.is_some() || write.k_norm.is_some();
        let is_large = values > self.device().multiprocessors as usize * FEW_VALUES;
        if is_fused && values == 0 {
            self.executor().launch(Lists::new(self, write, true).launch()?)?;
        }
        self.executor().launch(Lists::new(self, write, is_fused && is_large).launch()?)
    }

    /// Queues a write of new keys and values, likewise.
    pub fn append(&self, write: &Append<&E::Buffer>) -> Result<()> {
        self.write(&write.clone().into())
    }

    /// Queues a write of new tokens into an MLA cache, likewise.
    pub fn write_mla_cache(&self, write: &MlaWrite<&E::Buffer>) -> Result<()> {
        self.write(&write.clone().into())
    }
}

/// The tensors that a write's blueprint names by number.
struct Lists<'w, 'a, E: Executor> {
    gpu: &'a Gpu<E>,
    write: &'w Write<&'a E::Buffer>,
    run: usize,
    heads_share: bool,
    rows: Vec<(&'w str, RowsType, Bound<'a, E::Buffer>)>,
    scales: Vec<Named<'w, &'a E::Buffer>>,
}

impl<'w, 'a, E: Executor> Lists<'w, 'a, E> {
    fn new(gpu: &'a Gpu<E>, write: &'w Write<&'a E::Buffer>, heads_share: bool) -> Self {
        let (mut lengths, parts) = (Vec::new(), write.parts());
        for segment in parts.iter().flat_map(|part| &part.segments) {
            lengths.extend([segment.tokens.1.shape[2], segment.turned_from.unwrap_or(0)]);
        }
        lengths.extend(
            write.rope.iter().map(|rope| rope.table.shape[1] >> usize::from(rope.pairing == Pairing::Halves)),
        );
        let run = if lengths.iter().all(|len| len.is_multiple_of(8)) { 8 } else { 1 };
        Self { gpu, write, run, heads_share, rows: Vec::new(), scales: Vec::new() }
    }

    /// The number of a tensor, which is bound the first time that it is named.
    fn number(
        &mut self,
        name: &'w str,
        ty: RowsType,
        bind: impl FnOnce() -> Result<Bound<'a, E::Buffer>>,
    ) -> Result<usize> {
        if let Some(known) = self.rows.iter().position(|rows| (rows.0, rows.1) == (name, ty)) {
            return Ok(known);
        }
        self.rows.push((name, ty, bind()?));
        Ok(self.rows.len() - 1)
    }

    /// One that is reached in runs of `count` elements.
    fn plain(
        &mut self,
        name: &'w str,
        tensor: &Tensor<&'a E::Buffer>,
        count: usize,
        is_written: bool,
    ) -> Result<usize> {
        let (binder, ty) = (self.gpu.binder(), rows_type::<E>(tensor, count, is_written));
        self.number(name, ty, || binder.bind_rows(name, tensor, ty))
    }

    fn segment(&mut self, segment: &Segment<'w, &'a E::Buffer>, is_cached: bool) -> Result<SegmentType> {
        let (&Segment { tokens, target: (name, target), first_column, turned_from }, gpu) =
            (segment, self.gpu);
        let sizes = [&self.write.k, &self.write.v].map(|part| part.shape[2]);
        let (format, target, group_scales) = if is_cached && self.write.cache.layout == CacheLayout::Shuffled
        {
            require_writable::<E>(name, target.buffer)?;
            let format = shuffled_format(target, sizes);
            let bind = || {
                gpu.binder()
                    .bind_cache(name, Some(target), format)
                    .map(|bound| Bound { binding: gpu.written(bound.binding), ..bound })
            };
            let ty = |dtype, grain| RowsType { dtype, grain, is_written: true };
            let halves = || bind().map(|bound| Bound { binding: bound.binding.words(), ..bound });
            let scales = (target.dtype == DType::Nvfp4)
                .then(|| self.number(name, ty(DType::F16, Grain::Elements), halves));
            (format, self.number(name, ty(target.dtype, Grain::Chunks), bind)?, scales.transpose()?)
        } else {
            // In a joined row, the second part starts where the first ends.
            let is_joined = target.shape.last() != Some(&tokens.1.shape[2]);
            let divides = |count: &usize| !is_joined || sizes[0].is_multiple_of(*count);
            let fills_chunks = target.dtype.is_fp8()
                && divides(&16)
                && rows_type::<E>(target, 16, true).grain == Grain::Chunks;
            let values = if fills_chunks { 16 } else { 8 };
            let format = Format { piece_values: values as u32, ..Format::new(target.dtype) };
            (format, self.plain(name, target, Some(values).filter(divides).unwrap_or(1), true)?, None)
        };
        // A piece that may pass the end of its row is read by elements.
        let is_whole = tokens.1.shape[2].is_multiple_of(format.piece_values as usize);
        Ok(SegmentType {
            source: self.plain(tokens.0, tokens.1, if is_whole { self.run } else { 1 }, false)?,
            target,
            group_scales,
            format,
            size: tokens.1.shape[2] as u32,
            first_column: first_column as u32,
            turned_from: turned_from.map(|column| column as u32),
        })
    }

    /// The kernel's parts for one of the write's. Its segments have threads of their own, unless they share a scale.
    fn parts(&mut self, part: &Part<'w, &'a E::Buffer>) -> Result<Vec<PartType>> {
        let segments = part
            .segments
            .iter()
            .map(|segment| self.segment(segment, part.is_cached))
            .collect::<Result<Vec<_>>>()?;
        let name = if part.is_cached { "k_norm.weight" } else { "q_norm.weight" };
        let weight = part
            .norm
            .and_then(|norm| norm.weight.as_ref())
            .map(|weight| self.plain(name, weight, self.run, false));
        let groups = part.token_scales.and_then(|(_, scales)| scales.shape.get(3));
        let token_scales = part.token_scales.map(|(name, scales)| {
            self.plain(
                name,
                &if groups.is_some() { scales.clone() } else { scales.clone().with_axis(3) },
                1,
                true,
            )
        });
        if groups.is_some() {
            // A warp then has a latent, in pieces of 16.
            self.gpu.binder().bind("cache", Some(&self.write.cache.k), Step::Skewed(16))?;
        }
        let (weight, token_scales) = (weight.transpose()?, token_scales.transpose()?);

        let together = if token_scales.is_some() && groups.is_none() { 2 } else { 1 };
        let of_segments = |(n, segments): (usize, &[SegmentType])| {
            let scale = part.scale.1.device().filter(|scale| !scale.is_empty()).map(|scale| {
                self.scales.push((part.scale.0, scale));
                self.scales.len() - 1
            });
            let alone = PartType {
                segments: [0, 1].map(|n| segments.get(n).copied()),
                heads: part.segments[0].tokens.1.shape[1].max(1) as u32,
                together: 1,
                is_cached: part.is_cached,
                has_norm: part.norm.is_some() && n == 0,
                weight,
                scale,
                token_scales: token_scales.filter(|_| n == 0),
                group_lanes: groups.map(|_| GROUP_VALUES as u32 / 16),
            };
            let most = if self.heads_share && self.run > 1 { HELD_VALUES / alone.held_values() } else { 1 };
            PartType {
                together: (1..=most).rfind(|count| alone.heads.is_multiple_of(*count)).unwrap_or(1),
                ..alone
            }
        };
        Ok(segments.chunks(together).enumerate().map(of_segments).collect())
    }

    fn rope(&mut self) -> Result<Option<RopeType>> {
        let Some(rope) = &self.write.rope else { return Ok(None) };
        let count = if rope.pairing == Pairing::Halves { self.run } else { self.run.div_ceil(2) };
        let table = self.plain("rope table", &rope.table, count, false)?;
        Ok(Some(RopeType {
            table,
            size: rope.table.shape[1] as u32,
            pairing: rope.pairing,
            has_positions: rope.positions.is_some(),
        }))
    }

    fn launch(mut self) -> Result<Launch<'a, E::Buffer>> {
        let (gpu, write) = (self.gpu, self.write);
        let (tokens, cache) = (if write.k.is_empty() { 0 } else { write.k.shape[0] }, &write.cache.k);
        let (mut parts, mut blocks) = (Vec::new(), 0);
        for part in write.parts() {
            let (factor, epsilon) =
                (1.0 / part.scale.1.host().unwrap_or(1.0), part.norm.map_or(0.0, |norm| norm.epsilon));
            for ty in self.parts(&part)? {
                let own = ty.threads(tokens).div_ceil(FLAT_THREADS as usize);
                parts.push((
                    ty,
                    PartScalars { first_block: saturated(blocks), blocks: saturated(own), factor, epsilon },
                ));
                blocks += own;
            }
        }
        let rope = self.rope()?;
        let bp = WriteBlueprint {
            arch: gpu.arch(),
            parts: std::array::from_fn(|n| parts.get(n).map(|part| part.0)),
            rows: std::array::from_fn(|n| self.rows.get(n).map(|rows| rows.1)),
            run: self.run as u32,
            rope,
            listed_page_size: write.slots.list().map(|_| cache.shape[1] as u32),
            kv_heads: cache.shape[2].max(1) as u32,
            power_of_two_scales: write.power_of_two_scales,
        };

        let page_ids = write.slots.batch().and_then(|batch| batch.keys.page_ids());
        let (name, slots) = page_ids.map_or(("slots", write.slots.list()), |(name, ids)| (name, Some(ids)));
        let (slots, mut slot_list) = gpu.binder().bind_indices(name, slots)?;
        if page_ids.is_some() {
            slot_list.stride = 1 << slot_list.wide;
        }
        let positions = gpu
            .binder()
            .bind_indices("positions", write.rope.as_ref().and_then(|rope| rope.positions.as_ref()))?;
        let scalars = WriteScalars {
            tokens: tokens as u32,
            capacity: saturated(cache.shape[0].saturating_mul(bp.listed_page_size.unwrap_or(1) as usize)),
            is_paged: page_ids.is_some().into(),
            slots: slot_list,
            positions: positions.1,
            angles: write.rope.as_ref().map_or(1, |rope| saturated(rope.table.shape[0])),
        };
        let buffers =
            WriteBuffers { slots: slots.binding, positions: positions.0.binding, status: gpu.status_words() };
        let mut launch =
            Launch::flat(Kernel::Write(bp), ("tokens", blocks * FLAT_THREADS as usize), buffers, scalars)?;
        parts.into_iter().for_each(|part| launch.push([], part.1));
        if let Some(batch) = write.slots.batch() {
            let (lists, shape) = gpu.binder().bind_batch(batch, cache.shape[1])?;
            launch.push(lists, shape);
        }
        for (_, ty, bound) in self.rows {
            // A write of nothing must not leave its failure on the cache.
            let binding =
                if ty.is_written && tokens == 0 { gpu.written(gpu.spare()) } else { bound.binding.clone() };
            launch.push([binding], bound.layout());
        }
        for (name, scales) in self.scales {
            let (binding, layout) = gpu.binder().bind_view(name, &heads_first(scales))?;
            launch.push(binding, layout);
        }
        Ok(launch)
    }
}
