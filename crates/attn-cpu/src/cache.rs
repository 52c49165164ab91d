//! The calls that write caches.

use crate::format::Format;
use crate::number::{decode, scale_at};
use crate::slice::{Host, byte_at, integer_at, require_rows};
use crate::{Cpu, Slice};
use attn_spec::{Append, CacheLayout, MlaWrite, PageCopy, Result, Scale, Tensor};

/// Writes each token's `parts`, one after the other, as its row of a cache.
fn write_rows<B>(
    parts: &[&Host],
    slots: &Host,
    scale: &Scale<&[u8]>,
    cache: &Tensor<B>,
    layout: CacheLayout,
    bytes: &mut [u8],
) {
    let (format, page_size) = (Format::new(cache, layout, parts[0].shape[2]), cache.shape[1]);
    let mut values = vec![0.0; parts.iter().map(|part| part.shape[2]).sum()];
    for token in 0..slots.len() {
        let Ok(slot) = usize::try_from(integer_at(slots, &[token])) else { continue };
        for head in 0..cache.shape[2] {
            let mut first = 0;
            for part in parts {
                decode(
                    part.dtype,
                    &part.buffer[byte_at(part, &[token, head])..],
                    &mut values[first..][..part.shape[2]],
                );
                first += part.shape[2];
            }
            // Any other scale has only zeros to divide, as was checked.
            let factor =
                Some(scale_at(scale, head)).filter(|scale| scale.is_normal()).map_or(1.0, f32::recip);
            values.iter_mut().for_each(|value| *value *= factor);
            format.write(bytes, format.row(slot / page_size, slot % page_size, head), &values);
        }
    }
}

impl Cpu {
    /// Writes new keys and values.
    pub fn append(&self, mut write: Append<Slice>) -> Result<()> {
        let mut checked = write.map(Slice::bytes);
        checked.v_cache.buffer = write.v_cache.buffer.bytes_or(&write.k_cache.buffer);
        checked.check_on_host()?;
        for (name, tensor) in
            [("k", &write.k), ("v", &write.v), ("k_cache", &write.k_cache), ("v_cache", &write.v_cache)]
        {
            require_rows(name, tensor)?;
        }
        let keys = write.k_cache.buffer.take_mut("k_cache")?;
        let is_apart = !matches!(write.v_cache.buffer, Slice::Same);
        let values = is_apart.then(|| write.v_cache.buffer.take_mut("v_cache")).transpose()?;

        let write = write.map(Slice::bytes);
        write_rows(&[&write.k], &write.slots, &write.k_scale, &write.k_cache, CacheLayout::Plain, keys);
        write_rows(
            &[&write.v],
            &write.slots,
            &write.v_scale,
            &write.v_cache,
            CacheLayout::Plain,
            values.unwrap_or(keys),
        );
        Ok(())
    }

    /// Writes new tokens into an MLA cache.
    pub fn write_mla_cache(&self, mut write: MlaWrite<Slice>) -> Result<()> {
        write.map(Slice::bytes).check_on_host()?;
        for (name, tensor) in [("latent", &write.latent), ("rope", &write.rope), ("cache", &write.cache)] {
            require_rows(name, tensor)?;
        }
        let bytes = write.cache.buffer.take_mut("cache")?;
        let write = write.map(Slice::bytes);
        write_rows(
            &[&write.latent, &write.rope],
            &write.slots,
            &write.scale,
            &write.cache,
            write.cache_layout,
            bytes,
        );
        Ok(())
    }

    /// Copies whole pages.
    pub fn copy_pages(&self, mut copy: PageCopy<Slice>) -> Result<()> {
        let mut checked = copy.map(Slice::bytes);
        checked.source.buffer = copy.source.buffer.bytes_or(&copy.target.buffer);
        checked.check_on_host()?;
        require_rows("source", &copy.source)?;
        require_rows("target", &copy.target)?;
        let (bytes, in_place) =
            (copy.target.buffer.take_mut("target")?, matches!(copy.source.buffer, Slice::Same));

        let PageCopy { source, target, from, to, .. } = &copy.map(Slice::bytes);
        let row_bytes = source.shape[3] * source.dtype.bytes();
        for pair in (0..from.len()).filter(|_| !target.is_empty()) {
            let [Ok(from), Ok(to)] = [from, to].map(|pages| usize::try_from(integer_at(pages, &[pair])))
            else {
                continue;
            };
            for (slot, head) in
                (0..source.shape[1]).flat_map(|slot| (0..source.shape[2]).map(move |head| (slot, head)))
            {
                let (from, to) = (byte_at(source, &[from, slot, head]), byte_at(target, &[to, slot, head]));
                if in_place {
                    bytes.copy_within(from..from + row_bytes, to);
                } else {
                    bytes[to..][..row_bytes].copy_from_slice(&source.buffer[from..][..row_bytes]);
                }
            }
        }
        Ok(())
    }
}
