//! Checks of the values in index tensors, for callers whose indices are in host memory.

use crate::operands::require_cover;
use crate::value::require_offset;
use crate::{
    Append, Batch, Config, DType, Error, Keys, MAX_LENGTH, MlaWrite, Offset, Operands, PageCopy, Place,
    Queries, Result, Scale, Tensor, Value,
};
use std::collections::HashSet;
use std::ops::Range;

type Host<'a> = Tensor<&'a [u8]>;

fn element<'a>(tensor: &Host<'a>, at: &[usize]) -> &'a [u8] {
    let steps: usize = at.iter().zip(&tensor.strides).map(|(at, stride)| at * stride).sum();
    &tensor.buffer[(tensor.offset + steps) * tensor.dtype.bytes()..][..tensor.dtype.bytes()]
}

fn entry(tensor: &Host, at: &[usize]) -> i64 {
    let bytes = element(tensor, at);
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

fn offset_of(name: &str, offset: &Offset<&[u8]>, request: usize, least: i64) -> Result<i64> {
    match offset {
        Value::Host(offset) => Ok(*offset),
        Value::Unset => Ok(0),
        Value::Device(offsets) => {
            let offset = entry(offsets, &[request]);
            require_offset(&format!("{name}[{request}]"), offset, least).map(|()| offset)
        }
    }
}

impl Batch<&[u8]> {
    /// Checks the config, this batch and the operands, then every length and page id that would be used.
    pub fn check_on_host(&self, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        config.check()?;
        self.check(config, |buffer| buffer.len())?;
        operands.check(config, self, |buffer| buffer.len())?;
        // Without a list that has an entry for each, requests are alike, and empty ones can be very many.
        let are_alike = matches!((&self.queries, &self.keys), (Queries::Uniform { .. }, Keys::Dense { .. }))
            && self.causal_offset.iter().chain([&self.key_offset]).all(|offset| offset.host().is_some());
        let distinct = if are_alike { self.requests.min(1) } else { self.requests };
        (0..distinct).try_for_each(|request| self.check_request(request, config, operands))
    }

    fn check_request(&self, request: usize, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        let q_len = match &self.queries {
            Queries::Uniform { len } => *len,
            Queries::Ragged { indptr, tokens } => span("query indptr", indptr, request, *tokens)?.len(),
        };
        let key_offset = offset_of("key_offset", &self.key_offset, request, 0)?;
        let given = |offset| offset_of("causal_offset", offset, request, -(MAX_LENGTH as i64));
        let causal_offset = self.causal_offset.as_ref().map(given).transpose()?;
        let page_size = config.page_size;
        // Pages left of every query's window may have been freed.
        let pages_in_use = |kv_len: usize| {
            let position = causal_offset.map_or(kv_len as i64 - q_len as i64, |offset| offset - key_offset);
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
        for (name, tensor) in [("mask", &operands.mask), ("bias", &operands.bias)] {
            if let Some(tensor) = tensor.as_ref().filter(|_| kv_len > 0) {
                require_cover(name, tensor, q_len, key_offset as usize + kv_len)?;
            }
        }
        Ok(())
    }
}

/// The entries numbered `used`, which must lie below `capacity` and differ.
fn distinct(
    name: &str,
    list: &Host,
    used: impl Iterator<Item = usize>,
    capacity: usize,
) -> Result<HashSet<usize>> {
    let mut taken = HashSet::new();
    for at in used {
        let value = entry_in(name, list, &[at], 0..capacity)?;
        if !taken.insert(value) {
            return Err(Error::invalid(format_args!("{name}[{at}]"), value, "one that no earlier entry has"));
        }
    }
    Ok(taken)
}

fn check_slots(slots: &Host, cache: &Host) -> Result<()> {
    let used = (0..slots.len()).filter(|&token| entry(slots, &[token]) >= 0);
    distinct("slots", slots, used, cache.shape[0].saturating_mul(cache.shape[1])).map(drop)
}

/// Calibration gives a scale of 0 to a head of zeros. It is refused only if there is anything else to divide by it.
fn check_scales(name: &str, scale: &Scale<&[u8]>, tokens: &Host, slots: &Host) -> Result<()> {
    let Some(scales) = scale.device().filter(|_| !tokens.is_empty()) else { return Ok(()) };
    let is_zero = |at: [usize; 3]| match element(tokens, &at) {
        [low @ .., sign] => sign & 0x7f == 0 && low.iter().all(|byte| *byte == 0),
        [] => true,
    };
    for head in 0..tokens.shape[1] {
        let at = head % scales.len();
        let scale = f32::from_le_bytes(std::array::from_fn(|i| element(scales, &[at])[i]));
        let mut written = (0..slots.len()).filter(|&token| entry(slots, &[token]) >= 0);
        if !scale.is_normal() && !written.all(|token| (0..tokens.shape[2]).all(|i| is_zero([token, head, i])))
        {
            let accepted = "one that can be divided by, as its head has values that are not 0";
            return Err(Error::invalid(format_args!("{name}[{at}]"), scale, accepted));
        }
    }
    Ok(())
}

impl Append<&[u8]> {
    /// Checks this write, then its scales, and that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        self.check(|buffer| buffer.len())?;
        self.require_apart(|buffer| Some(Place { allocation: 0, start: buffer.as_ptr().addr() as u64 }))?;
        check_slots(&self.slots, &self.k_cache)?;
        check_scales("k_scale", &self.k_scale, &self.k, &self.slots)?;
        check_scales("v_scale", &self.v_scale, &self.v, &self.slots)
    }
}

impl MlaWrite<&[u8]> {
    /// Checks this write, then its scales, and that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        self.check(|buffer| buffer.len())?;
        check_slots(&self.slots, &self.cache)?;
        [&self.latent, &self.rope]
            .iter()
            .try_for_each(|part| check_scales("scale", &self.scale, part, &self.slots))
    }
}

impl PageCopy<&[u8]> {
    /// Checks this copy, then that every page is in its cache, and none is written twice or also read.
    pub fn check_on_host(&self) -> Result<()> {
        self.check(|buffer| buffer.len())?;
        let Self { source, target, from, to } = self;
        let mut used = (0..from.len()).filter(|&copy| entry(from, &[copy]) >= 0 && entry(to, &[copy]) >= 0);
        let written = distinct("to", to, used.clone(), target.shape[0])?;
        let in_place = std::ptr::eq(source.buffer, target.buffer) && source.offset == target.offset;
        used.try_for_each(|copy| match entry_in("from", from, &[copy], 0..source.shape[0])? {
            page if in_place && written.contains(&page) => {
                Err(Error::invalid(format_args!("from[{copy}]"), page, "a page that the call does not write"))
            }
            _ => Ok(()),
        })
    }
}
