//! Checks of the values in index tensors, for callers whose indices are in host memory.

use crate::error::require;
use crate::{Batch, Config, DType, Error, Keys, MAX_LENGTH, MlaWrite, Operands, Queries, Result, Tensor};
use std::collections::HashSet;
use std::ops::Range;

type Host<'a> = Tensor<&'a [u8]>;

fn entry(tensor: &Host, at: &[usize]) -> i64 {
    let element =
        tensor.offset + at.iter().zip(&tensor.strides).map(|(at, stride)| at * stride).sum::<usize>();
    let bytes = &tensor.buffer[element * tensor.dtype.bytes()..];
    match tensor.dtype {
        DType::I64 => i64::from_le_bytes(std::array::from_fn(|i| bytes[i])),
        _ => i32::from_le_bytes(std::array::from_fn(|i| bytes[i])).into(),
    }
}

fn entry_in(name: &str, tensor: &Host, at: &[usize], accepted: Range<usize>) -> Result<usize> {
    let value = entry(tensor, at);
    usize::try_from(value).ok().filter(|value| accepted.contains(value)).ok_or_else(|| {
        let accepted = match accepted.clone().last() {
            Some(last) => format!("{} to {last}", accepted.start),
            None => "no entry, as there is nothing to point at".into(),
        };
        Error::invalid(format_args!("{name}{at:?}"), value, accepted)
    })
}

fn span(name: &str, indptr: &Host, request: usize, limit: usize) -> Result<Range<usize>> {
    let start = entry_in(name, indptr, &[request], 0..limit + 1)?;
    Ok(start..entry_in(name, indptr, &[request + 1], start..limit + 1)?)
}

impl Batch<&[u8]> {
    /// Checks the config, this batch and the operands, then every length and page id that would be used.
    pub fn check_on_host(&self, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        config.check()?;
        self.check(config, |buffer| buffer.len())?;
        operands.check(config, self, |buffer| buffer.len())?;
        (0..self.requests).try_for_each(|request| self.check_request(request, config, operands))
    }

    fn check_request(&self, request: usize, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        let q_len = match &self.queries {
            Queries::Uniform { len } => *len,
            Queries::Ragged { indptr, tokens } => span("query indptr", indptr, request, *tokens)?.len(),
        };
        let page_size = config.page_size;
        // Pages left of every query's window may have been freed.
        let pages_in_use = |kv_len: usize| {
            let position = self.causal_offset.unwrap_or(kv_len as i64 - q_len as i64);
            let left_edge = |left| usize::try_from(position).unwrap_or(0).saturating_sub(left);
            let first = config.window_left.map_or(0, left_edge);
            if first < kv_len && q_len > 0 { first / page_size..kv_len.div_ceil(page_size) } else { 0..0 }
        };
        let cache = 0..operands.k.shape[0];

        let kv_len = match &self.keys {
            Keys::Dense { len } => *len,
            Keys::Table { table, lens, rows } => {
                let row = match rows {
                    Some(rows) => entry_in("table rows", rows, &[request], 0..table.shape[0])?,
                    None => request,
                };
                let capacity = table.shape[1].saturating_mul(page_size).min(MAX_LENGTH);
                let kv_len = entry_in("key lengths", lens, &[request], 0..capacity + 1)?;
                for page in pages_in_use(kv_len) {
                    entry_in("page table", table, &[row, page], cache.clone())?;
                }
                kv_len
            }
            Keys::Csr { indptr, indices, last_page_lens } => {
                let pages = span("key indptr", indptr, request, indices.len().min(usize::MAX - 1))?;
                let unused = match last_page_lens {
                    Some(lens) if !pages.is_empty() => {
                        page_size - entry_in("last page lengths", lens, &[request], 1..page_size + 1)?
                    }
                    _ => 0,
                };
                let kv_len = pages.len().saturating_mul(page_size) - unused;
                crate::error::require_at_most("key length", kv_len, MAX_LENGTH)?;
                for page in pages_in_use(kv_len) {
                    entry_in("page indices", indices, &[pages.start + page], cache.clone())?;
                }
                kv_len
            }
        };
        operands.mask.as_ref().map_or(Ok(()), |mask| {
            let covers = q_len == 0 || kv_len == 0 || (mask.shape[2] >= q_len && mask.shape[3] >= kv_len);
            let accepted =
                format_args!("room for the {q_len} queries and {kv_len} keys of request {request}");
            require(covers, "mask", format_args!("shape {:?}", mask.shape), accepted)
        })
    }
}

impl MlaWrite<&[u8]> {
    /// Checks this write, then that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        self.check(|buffer| buffer.len())?;
        let capacity = self.cache.shape[0].saturating_mul(self.block_size());
        let mut taken = HashSet::new();
        for token in (0..self.slots.len()).filter(|&token| entry(&self.slots, &[token]) >= 0) {
            let slot = entry_in("slots", &self.slots, &[token], 0..capacity)?;
            if !taken.insert(slot) {
                return Err(Error::invalid(
                    format_args!("slots[{token}]"),
                    slot,
                    "a slot that no earlier token has",
                ));
            }
        }
        Ok(())
    }
}
