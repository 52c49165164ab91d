//! One request of a batch.

use super::entries::{entry, entry_in, span};
use crate::error::require_at_most;
use crate::operands::require_cover;
use crate::value::require_offset;
use crate::{Batch, Config, Keys, MAX_FIRST_SLOT, MAX_LENGTH, Offset, Operands, Queries, Result, Value};
use std::ops::Range;

/// Further than any key from any position.
const UNBOUNDED: usize = 1 << 30;

/// A request's lengths, once they have been checked. Positions count from its first key's.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    batch: &'a Batch<&'a [u8]>,
    page_size: usize,
    /// Its place in the batch.
    pub number: usize,
    /// The query tokens that it uses.
    pub tokens: Range<usize>,
    /// Its keys.
    pub kv_len: usize,
    /// That of its first query.
    pub position: i64,
    /// Where its first key lies in its sequence.
    pub key_offset: usize,
    /// Its row of a table or of a cache, or its first entry in a list; and the slot of its first key from there.
    first_entry: usize,
    first_slot: usize,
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

impl<'a> Request<'a> {
    /// One of a batch whose shapes have been checked, in a cache of `[pages, page_size]`.
    pub fn read(batch: &'a Batch<&'a [u8]>, number: usize, [pages, page_size]: [usize; 2]) -> Result<Self> {
        let up_to = |name, list, most: usize| entry_in(name, list, &[number], 0..most + 1);
        let mut tokens = match &batch.queries {
            Queries::Uniform { len } => number * len..(number + 1) * len,
            Queries::Ragged { indptr, tokens } => span("query indptr", indptr, number, *tokens)?,
        };
        if let Some(lens) = &batch.query_lens {
            tokens.end = tokens.start + up_to("query_lens", lens, tokens.len())?;
        }
        let key_offset = offset_of("key_offset", &batch.key_offset, number, 0)?;
        let given = |offset| offset_of("causal_offset", offset, number, -(MAX_LENGTH as i64));
        let causal_offset = batch.causal_offset.as_ref().map(given).transpose()?;

        let row = |name, rows: &Option<_>, count| {
            rows.as_ref().map_or(Ok(number), |rows| entry_in(name, rows, &[number], 0..count))
        };
        let capacity = batch.keys.capacity(page_size);
        let (first_entry, slots) = match &batch.keys {
            Keys::Dense { len } => (number, 0..*len),
            Keys::Slots => (0, 0..pages.saturating_mul(page_size).min(MAX_LENGTH)),
            Keys::Rows { lens, rows, .. } => {
                (row("cache rows", rows, pages)?, 0..up_to("key lengths", lens, capacity)?)
            }
            Keys::Packed { indptr, lens, .. } => {
                let owned = span("key indptr", indptr, number, capacity)?;
                let len =
                    lens.as_ref().map_or(Ok(owned.len()), |lens| up_to("key lengths", lens, owned.len()))?;
                (0, owned.start..owned.start + len)
            }
            Keys::Table { table, lens, rows } => {
                (row("table rows", rows, table.shape[0])?, 0..up_to("key lengths", lens, capacity)?)
            }
            Keys::Csr { indptr, indices, last_page_lens } => {
                let pages = span("key indptr", indptr, number, indices.len().min(usize::MAX - 1))?;
                let unused = match last_page_lens {
                    Some(lens) if !pages.is_empty() => {
                        page_size - entry_in("last page lengths", lens, &[number], 1..page_size + 1)?
                    }
                    _ => 0,
                };
                let len = pages.len().saturating_mul(page_size) - unused;
                require_at_most("key length", len, MAX_LENGTH)?;
                (pages.start, 0..len)
            }
        };
        let padding = batch
            .first_slots
            .as_ref()
            .map_or(Ok(0), |list| up_to("first_slots", list, slots.len().min(MAX_FIRST_SLOT)))?;
        let (first_slot, kv_len) = (slots.start + padding, slots.len() - padding);
        require_at_most("key length", kv_len, MAX_LENGTH / batch.key_stride)?;
        let end = (kv_len as i64 - 1) * batch.key_stride as i64 + 1;
        let position = causal_offset.map_or(end - tokens.len() as i64, |offset| offset - key_offset);
        Ok(Self {
            batch,
            page_size,
            number,
            tokens,
            kv_len,
            position,
            key_offset: key_offset as usize,
            first_entry,
            first_slot,
        })
    }

    /// Tokens of the batch that no request uses.
    pub fn padding(batch: &'a Batch<&'a [u8]>, tokens: Range<usize>) -> Self {
        Self {
            batch,
            page_size: 1,
            number: 0,
            tokens,
            kv_len: 0,
            position: 0,
            key_offset: 0,
            first_entry: 0,
            first_slot: 0,
        }
    }

    /// The position of a key, were there no tree mask.
    #[inline(always)]
    pub fn place_of(&self, key: usize) -> i64 {
        (key * self.batch.key_stride) as i64
    }

    /// How many keys lie before a place.
    #[inline]
    pub fn keys_before(&self, place: i64) -> usize {
        (place.max(0) as usize).div_ceil(self.batch.key_stride).min(self.kv_len)
    }

    /// The positions that the windows and the chunk show a query at `position`.
    #[inline]
    pub fn reach(&self, config: &Config, position: i64) -> Range<i64> {
        let bounded = |keys: Option<usize>| keys.unwrap_or(UNBOUNDED).min(UNBOUNDED) as i64;
        let window = position - bounded(config.window_left)..position + bounded(config.window_right) + 1;
        if config.chunk.is_none() {
            return window;
        }
        let start = position - (position + self.key_offset as i64).rem_euclid(bounded(config.chunk));
        window.start.max(start)..window.end.min(start + bounded(config.chunk))
    }

    /// The first place that causality hides from a query at `place`.
    #[inline]
    pub fn horizon(&self, place: i64) -> i64 {
        let (spans, own) =
            (self.batch.spans.iter().filter(|_| self.kv_len > 0), place + self.key_offset as i64);
        let all = spans.flat_map(|spans| {
            (0..spans.shape[1]).map(|n| [0, 1].map(|side| entry(spans, &[self.number, n, side])))
        });
        let end = all.filter(|[start, _]| *start <= own).fold(own + 1, |end, span| end.max(span[1]));
        end - self.key_offset as i64
    }

    /// The page of a key, which must be below `pages`; and the slots there of that key and those after it.
    #[inline]
    pub fn locate(&self, key: usize, pages: usize) -> Result<(usize, Range<usize>)> {
        let slot = self.first_slot + key;
        if matches!(self.batch.keys, Keys::Slots) {
            return Ok((slot / self.page_size, slot % self.page_size..self.page_size));
        }
        let Some((name, ids)) = self.batch.keys.page_ids() else {
            return Ok((self.first_entry, slot..self.first_slot + self.kv_len));
        };
        let at: &[usize] = match ids.shape.len() {
            1 => &[self.first_entry + slot / self.page_size],
            _ => &[self.first_entry, slot / self.page_size],
        };
        Ok((entry_in(name, ids, at, 0..pages)?, slot % self.page_size..self.page_size))
    }

    pub(super) fn check_pages(&self, mut keys: Range<usize>, pages: usize) -> Result<()> {
        while !keys.is_empty() {
            keys.start += self.locate(keys.start, pages)?.1.len();
        }
        Ok(())
    }

    fn check(&self, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        // Pages left of every query's window may have been freed.
        let first = self.keys_before(self.reach(config, self.position).start);
        match &operands.key_lists {
            Some(lists) => self.check_lists(config, operands, lists, first)?,
            None if self.tokens.is_empty() => {}
            None => self.check_pages(first..self.kv_len, operands.k.shape[0])?,
        }
        for (name, tensor) in [("mask", &operands.mask), ("bias", &operands.bias)] {
            if let Some(tensor) = tensor.as_ref().filter(|_| self.kv_len > 0) {
                let positions = self.key_offset + self.place_of(self.kv_len - 1) as usize + 1;
                require_cover(name, tensor, self.tokens.len(), positions)?;
            }
        }
        Ok(())
    }
}

impl Batch<&[u8]> {
    /// Checks the config, this batch and the operands, then every length and page id that would be used.
    pub fn check_on_host(&self, config: &Config, operands: &Operands<&[u8]>) -> Result<()> {
        config.check()?;
        self.check(config, |buffer| buffer.len())?;
        operands.check(config, self, |buffer| buffer.len())?;
        // Without a list that has an entry for each, requests are alike, and empty ones can be very many.
        let has_lists = operands.key_lists.as_ref().is_some_and(|lists| !lists.is_empty());
        let distinct = if self.tensors().all(|named| named.0 == "spans") && !has_lists {
            self.requests.min(1)
        } else {
            self.requests
        };
        let cache = [operands.k.shape[0], config.page_size];
        (0..distinct).try_for_each(|number| Request::read(self, number, cache)?.check(config, operands))
    }
}
