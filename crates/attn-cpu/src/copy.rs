//! The copy of whole pages.

use crate::slice::{byte_at, integer_at, require_rows};
use crate::{Cpu, Slice};
use attn_spec::{PageCopy, Result};

impl Cpu {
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
