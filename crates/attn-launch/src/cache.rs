//! The calls that make caches, and copy their pages.

use crate::Gpu;
use crate::bind::{is_aligned, rows_type, saturated};
use crate::executor::{Executor, Launch};
use attn_kernels::{CopyBlueprint, CopyBuffers, CopyScalars, Kernel};
use attn_spec::{Cache, Config, MAX_LENGTH, PageCopy, PageOrder, Result, Tensor, require_apart};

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

    /// Queues a copy of whole pages. A copy of no pages compiles the kernel ahead.
    pub fn copy_pages(&self, copy: &PageCopy<&E::Buffer>) -> Result<()> {
        copy.check(|buffer| E::size(buffer))?;
        let lists = [("from", &copy.from), ("to", &copy.to)];
        require_apart(&[("target", &copy.target)], lists, |buffer| E::place(buffer))?;
        let mut caches = [copy.source.clone(), copy.target.clone()];
        // Rows that follow each other in both caches move as one.
        for axis in [1, 2, 1] {
            let follows = |cache: &Tensor<_>| {
                cache.strides[axis] == cache.shape[3] && cache.strides[3] == 1 && !cache.is_empty()
            };
            if caches.iter().all(follows) && caches[0].shape[3] * caches[0].shape[axis] <= MAX_LENGTH {
                caches
                    .iter_mut()
                    .for_each(|cache| cache.shape[3] *= std::mem::replace(&mut cache.shape[axis], 1));
            }
        }
        let in_chunks = caches.iter().all(|cache| is_aligned::<E>(cache, 16));
        let (piece, shape) = (if in_chunks { 16 / caches[0].dtype.bytes() } else { 8 }, &caches[0].shape);
        let rows = [0, 1].map(|side| rows_type::<E>(&caches[side], piece, side == 1));
        let source = self.binder().bind_rows("source", &caches[0], rows[0])?;
        let target = self.binder().bind_rows("target", &caches[1], rows[1])?;
        let (from, to) = (
            self.binder().bind_indices("from", Some(&copy.from))?,
            self.binder().bind_indices("to", Some(&copy.to))?,
        );

        let counts = [copy.from.len(), shape[1], shape[2], shape[3].div_ceil(piece)];
        let all_pieces = counts.iter().fold(1, |product: usize, count| product.saturating_mul(*count));
        let [copies, tokens, heads, pieces] = counts.map(|count| saturated(count).max(1));
        let scalars = CopyScalars {
            copies: if all_pieces == 0 { 0 } else { copies },
            tokens,
            heads,
            pieces,
            size: saturated(shape[3]),
            source_pages: saturated(shape[0]),
            target_pages: saturated(caches[1].shape[0]),
            from: from.1,
            to: to.1,
        };
        let buffers = CopyBuffers { from: from.0.binding, to: to.0.binding, status: self.status_words() };
        let kernel = Kernel::CopyPages(CopyBlueprint { arch: self.arch(), rows, piece: piece as u32 });
        let mut launch = Launch::flat(kernel, ("copies", all_pieces), buffers, scalars)?;
        launch.push([source.binding.clone()], source.layout());
        launch.push(
            [if all_pieces == 0 { self.written(self.spare()) } else { target.binding.clone() }],
            target.layout(),
        );
        self.executor().launch(launch)
    }
}
