//! The calls that make and write caches.

use crate::Gpu;
use crate::bind::{Step, format_of, is_aligned, require_writable};
use crate::executor::{Executor, Launch};
use attn_kernels::{CopyBuffers, CopyScalars, Kernel, WriteBlueprint, WriteBuffers, WriteScalars};
use attn_spec::{
    Append, Cache, CacheLayout, Config, Mistake, MlaWrite, PageCopy, PageOrder, Result, Scale, Tensor,
    require_apart,
};

/// One of the two parts of the new tokens. Each tensor comes with its name.
struct Part<'t, 'a, B> {
    tokens: (&'static str, &'t Tensor<&'a B>),
    cache: (&'static str, &'t Tensor<&'a B>),
    scale: (&'static str, &'t Scale<&'a B>),
}

fn saturated(count: usize) -> u32 {
    count.min(1 << 31) as u32
}

impl<E: Executor> Gpu<E> {
    /// One layer's cache of `pages`, with no padding. Its contents are unspecified, which attention allows.
    pub fn allocate_cache(
        &self,
        config: &Config,
        pages: usize,
        order: PageOrder,
    ) -> Result<Cache<E::Buffer>> {
        Cache::allocate(config, pages, order, |bytes| self.allocate(bytes))
    }

    /// Queues a write of new keys and values. A write of no tokens compiles the kernel ahead.
    pub fn append(&self, write: &Append<&E::Buffer>) -> Result<()> {
        write.check(|buffer| E::size(buffer))?;
        write.require_apart(|buffer| E::place(buffer))?;
        let parts = [
            Part {
                tokens: ("k", &write.k),
                cache: ("k_cache", &write.k_cache),
                scale: ("k_scale", &write.k_scale),
            },
            Part {
                tokens: ("v", &write.v),
                cache: ("v_cache", &write.v_cache),
                scale: ("v_scale", &write.v_scale),
            },
        ];
        self.write(parts, &write.slots, CacheLayout::Plain, false)
    }

    /// Queues a write of new tokens into an MLA cache. A write of no tokens compiles the kernel ahead.
    pub fn write_mla_cache(&self, write: &MlaWrite<&E::Buffer>) -> Result<()> {
        write.check(|buffer| E::size(buffer))?;
        write.require_apart(|buffer| E::place(buffer))?;
        let part = |tokens| Part { tokens, cache: ("cache", &write.cache), scale: ("scale", &write.scale) };
        self.write(
            [("latent", &write.latent), ("rope", &write.rope)].map(part),
            &write.slots,
            write.cache_layout,
            true,
        )
    }

    fn write<'a>(
        &'a self,
        parts: [Part<'_, 'a, E::Buffer>; 2],
        slots: &Tensor<&'a E::Buffer>,
        layout: CacheLayout,
        joined: bool,
    ) -> Result<()> {
        let (tokens, cache) = (parts[0].tokens.1, parts[0].cache.1);
        let sizes = parts.each_ref().map(|part| part.tokens.1.shape[2]);
        let bp = WriteBlueprint {
            arch: self.arch(),
            input_type: tokens.dtype,
            format: format_of::<E>([cache, parts[1].cache.1], layout, sizes),
            page_size: cache.shape[1] as u32,
            sizes: sizes.map(|size| size as u32),
            joined,
            device_scales: parts.each_ref().map(|part| part.scale.1.device().is_some()),
        };
        let [first, second] = parts.each_ref().map(|Part { tokens, cache, scale }| {
            require_writable::<E>(cache.0, cache.1.buffer)?;
            let chunk = Step::Run(16 / bp.input_type.bytes());
            let source = self.binder().bind(tokens.0, Some(tokens.1), chunk)?.with_requests(tokens.0, 0)?;
            let factor = 1.0 / scale.1.host().unwrap_or(1.0);
            Ok((source, self.binder().bind_cache(cache.0, Some(cache.1), bp.format)?, factor))
        });
        let ((first, first_cache, first_factor), (second, second_cache, second_factor)) = (first?, second?);
        let (slots, slot_list) = self.binder().bind_indices("slots", Some(slots))?;

        let (count, heads) = (tokens.shape[0] * tokens.shape[1].min(1), tokens.shape[1].max(1));
        let scalars = WriteScalars {
            tokens: count as u32,
            heads: heads as u32,
            capacity: saturated(cache.shape[0].saturating_mul(cache.shape[1])),
            slots: slot_list,
            first: first.leading(),
            second: second.leading(),
            first_cache: first_cache.leading(),
            second_cache: second_cache.leading(),
            first_factor,
            second_factor,
        };
        // A write of nothing must not leave its failure on the cache.
        let written = |cache| self.written(if count == 0 { self.spare() } else { cache });
        let buffers = WriteBuffers {
            first: first.binding,
            second: second.binding,
            slots: slots.binding,
            scales: written(first_cache.binding.words()),
            first_cache: written(first_cache.binding),
            second_cache: written(second_cache.binding),
            status: self.status_words(),
        };
        let pieces = count.next_multiple_of(bp.interleave() as usize) * heads * bp.pieces() as usize;
        let mut launch = Launch::flat(Kernel::Write(bp), ("tokens", pieces), buffers, scalars)?;
        for (name, scales) in parts.iter().filter_map(|part| Some((part.scale.0, part.scale.1.device()?))) {
            let (binding, layout) = self.binder().bind_view(name, scales)?;
            launch.push(binding, layout);
        }
        self.executor().launch(launch)
    }

    /// Queues a copy of whole pages. A copy of no pages compiles the kernel ahead.
    pub fn copy_pages(&self, copy: &PageCopy<&E::Buffer>) -> Result<()> {
        copy.check(|buffer| E::size(buffer))?;
        require_writable::<E>("target", copy.target.buffer)?;
        let lists = [("from", &copy.from), ("to", &copy.to)];
        require_apart(&[("target", &copy.target)], lists, |buffer| E::place(buffer))?;
        let mut caches = [copy.source.clone(), copy.target.clone()];
        // Rows that follow each other in both caches move as one.
        for axis in [1, 2, 1] {
            if caches.iter().all(|cache| cache.strides[axis] == cache.shape[3] && !cache.is_empty()) {
                caches
                    .iter_mut()
                    .for_each(|cache| cache.shape[3] *= std::mem::replace(&mut cache.shape[axis], 1));
            }
        }
        let piece_bytes = if caches.iter().all(is_aligned::<E>) { 16 } else { 8 };
        let (piece, shape) = (piece_bytes / caches[0].dtype.bytes(), &caches[0].shape);
        if !shape[3].is_multiple_of(piece) {
            let given = format_args!("rows of {}", copy.source.shape[3]);
            return Err(Mistake::Shape.error("source", given, "a multiple of 8"));
        }
        let source = self.binder().bind("source", Some(&caches[0]), Step::Run(piece))?;
        let target = self.binder().bind("target", Some(&caches[1]), Step::Run(piece))?;
        let (from, to) = (
            self.binder().bind_indices("from", Some(&copy.from))?,
            self.binder().bind_indices("to", Some(&copy.to))?,
        );

        let counts = [copy.from.len(), shape[1], shape[2], shape[3] / piece];
        let all_pieces = counts.iter().fold(1, |product: usize, count| product.saturating_mul(*count));
        let [copies, tokens, heads, pieces] = counts.map(|count| saturated(count).max(1));
        let scalars = CopyScalars {
            copies: if all_pieces == 0 { 0 } else { copies },
            tokens,
            heads,
            pieces,
            source: source.leading(),
            target: target.leading(),
            source_pages: saturated(shape[0]),
            target_pages: saturated(caches[1].shape[0]),
            from: from.1,
            to: to.1,
        };
        let buffers = CopyBuffers {
            source: source.binding,
            target: self.written(if all_pieces == 0 { self.spare() } else { target.binding }),
            from: from.0.binding,
            to: to.0.binding,
            status: self.status_words(),
        };
        let kernel = Kernel::CopyPages(self.arch(), piece_bytes);
        self.executor().launch(Launch::flat(kernel, ("copies", all_pieces), buffers, scalars)?)
    }
}
