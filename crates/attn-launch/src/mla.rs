//! The launch that writes tokens into an MLA cache.

use crate::Gpu;
use crate::bind::{Step, require_addressable};
use crate::executor::{Binding, Executor, Launch};
use attn_kernels::{Kernel, MlaBlueprint, MlaBuffers, MlaScalars, Strides};
use attn_spec::{CacheFormat, Error, MlaWrite, Result};

/// The longest grid axis that every runtime accepts.
const GRID_AXIS: u32 = 65535;
const MAX_THREADS: usize = 1 << 31;

impl<E: Executor> Gpu<E> {
    /// Queues a write of new tokens into an MLA cache. Bytes that no token addresses keep their value.
    pub fn write_mla_cache(&self, write: &MlaWrite<&E::Buffer>) -> Result<()> {
        write.check(|buffer| E::size(buffer))?;
        let (tokens, heads) = (write.latent.shape[0], write.latent.shape[1]);
        let bp = MlaBlueprint {
            arch: self.arch(),
            input_type: write.latent.dtype,
            format: write.format,
            block_size: write.block_size() as u32,
            latent_size: write.latent.shape[2] as u32,
            rope_size: write.rope.shape[2] as u32,
        };
        let threads = tokens.next_multiple_of(bp.interleave() as usize) * heads * bp.pieces() as usize;
        if threads > MAX_THREADS {
            return Err(Error::invalid(
                "tokens",
                tokens,
                "no more than fill 32 GiB of the cache in one call",
            ));
        }

        let latent = self.bind("latent", Some(&write.latent), Step::Run(8))?;
        let rope = self.bind("rope", Some(&write.rope), Step::Run(8))?;
        let (slots, slot_list) = self.bind_indices("slots", Some(&write.slots))?;
        // Inside a slab, kernels follow the layout and not the shape.
        let mut slabs = write.cache.clone();
        slabs.shape.splice(2.., [write.cache.shape[2..].iter().product()]);
        slabs.strides.splice(2.., [1]);
        let cache = self.bind("cache", Some(&slabs), Step::Run(16 / slabs.dtype.bytes()))?;
        if write.format == CacheFormat::Nvfp4 && !bp.arch.has_wide_addresses() {
            require_addressable("cache", &slabs, 2)?;
        }
        if threads == 0 {
            return Ok(());
        }

        let by_token = |[token, head, ..]: [u32; 4]| Strides { outer: 0, token, head };
        let scalars = MlaScalars {
            tokens: tokens as u32,
            heads: heads as u32,
            capacity: write.cache.shape[0].saturating_mul(write.block_size()).min(1 << 31) as u32,
            slots: slot_list,
            latent: by_token(latent.strides),
            rope: by_token(rope.strides),
            cache: Strides { outer: cache.strides[0], token: 0, head: cache.strides[1] },
            factor: 1.0 / write.scale,
        };
        let blocks = (threads as u32).div_ceil(MlaBlueprint::THREADS);
        let rows = blocks.div_ceil(GRID_AXIS);
        let buffers = MlaBuffers {
            latent: latent.binding,
            rope: rope.binding,
            slots: slots.binding,
            scales: Binding { len: 4 * cache.binding.len, ..cache.binding },
            cache: cache.binding,
            status: self.status_word(),
        };
        self.executor().launch(Launch {
            kernel: Kernel::WriteMla(bp),
            grid: [blocks.div_ceil(rows), rows],
            maps: Vec::new(),
            buffers: buffers.into(),
            scalars: bytemuck::cast_slice(&[scalars]),
        })
    }
}
