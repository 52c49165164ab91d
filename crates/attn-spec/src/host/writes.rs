//! Where writes and copies go.

use super::entries::{Host, element, entry, entry_in};
use super::request::Request;
use crate::write::Part;
use crate::{Append, Batch, Error, MlaWrite, PageCopy, Place, Result, Slots, Write};
use std::collections::HashSet;

/// What becomes of one new token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    /// Its request, if slots are derived.
    pub request: usize,
    /// Its (page, slot in the page), unless it is skipped.
    pub slot: Option<(usize, usize)>,
    /// Its row of the RoPE table.
    pub position: usize,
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

fn listed(slots: &Host, [pages, page_size]: [usize; 2]) -> Result<Vec<Destination>> {
    let used = (0..slots.len()).filter(|&token| entry(slots, &[token]) >= 0);
    distinct("slots", slots, used, pages.saturating_mul(page_size))?;
    let slot =
        |token| usize::try_from(entry(slots, &[token])).ok().map(|slot| (slot / page_size, slot % page_size));
    Ok((0..slots.len()).map(|token| Destination { slot: slot(token), ..Destination::default() }).collect())
}

/// A position below zero comes out as one that no table has.
fn derived(batch: &Batch<&[u8]>, cache: [usize; 2]) -> Result<Vec<Destination>> {
    let (mut all, mut taken) = (vec![Destination::default(); batch.tokens()], HashSet::new());
    for number in 0..batch.requests {
        let request = Request::read(batch, number, cache)?;
        for (token, place) in request.tokens.clone().zip(request.position..) {
            let key = Some(request.keys_before(place))
                .filter(|key| *key < request.kv_len && request.place_of(*key) == place);
            let slot = key
                .map(|key| request.locate(key, cache[0]))
                .transpose()?
                .map(|(page, slots)| (page, slots.start));
            if let Some((page, slot)) = slot.filter(|slot| !taken.insert(*slot)) {
                let given = format_args!("slot {slot} of page {page} for token {token}");
                return Err(Error::invalid("slots", given, "one that no earlier token has"));
            }
            all[token] =
                Destination { request: number, slot, position: (place + request.key_offset as i64) as usize };
        }
    }
    Ok(all)
}

/// Calibration gives a scale of 0 to a head of zeros. It is refused only if there is anything else to divide by it.
fn check_scales(part: &Part<&[u8]>, kv_heads: usize, destinations: &[Destination]) -> Result<()> {
    let Some(scales) = part.scale.1.device().filter(|scales| !scales.is_empty()) else { return Ok(()) };
    let written = destinations.iter().enumerate().filter(|(_, to)| to.slot.is_some() || !part.is_cached);
    for ((token, to), segment) in
        written.flat_map(|to| part.segments.iter().map(move |segment| (to, segment)))
    {
        let tokens = segment.tokens.1;
        for head in 0..tokens.shape[1] {
            let wanted = [to.request, head / (tokens.shape[1] / kv_heads)];
            let at = Vec::from_iter(
                wanted[2 - scales.shape.len()..].iter().zip(&scales.shape).map(|(at, len)| at % len),
            );
            let scale = f32::from_le_bytes(std::array::from_fn(|i| element(scales, &at)[i]));
            let is_zero = |column| match element(tokens, &[token, head, column]) {
                [low @ .., sign] => sign & 0x7f == 0 && low.iter().all(|byte| *byte == 0),
                [] => true,
            };
            if !scale.is_normal() && !(0..tokens.shape[2]).all(is_zero) {
                let accepted = "one that can be divided by, as its head has values that are not 0";
                return Err(Error::invalid(format_args!("{}{at:?}", part.scale.0), scale, accepted));
            }
        }
    }
    Ok(())
}

impl Write<&[u8]> {
    /// Checks this write, then its scales and positions, and that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        self.destinations().map(drop)
    }

    /// The same, and gives those of its tokens, or none if they have no heads.
    #[doc(hidden)]
    pub fn destinations(&self) -> Result<Vec<Destination>> {
        self.check(|buffer| buffer.len())?;
        self.require_apart(|buffer| Some(Place { allocation: 0, start: buffer.as_ptr().addr() as u64 }))?;
        let cache = [self.cache.k.shape[0], self.cache.k.shape[1]];
        let mut all = match &self.slots {
            _ if self.k.is_empty() => return Ok(Vec::new()),
            Slots::Listed(slots) => listed(slots, cache)?,
            Slots::Derived(batch) => derived(batch, cache)?,
        };
        if let Some(rope) = &self.rope {
            let rows = 0..rope.table.shape[0];
            for (token, to) in
                all.iter_mut().enumerate().filter(|(_, to)| to.slot.is_some() || self.q.is_some())
            {
                if let Some(positions) = &rope.positions {
                    to.position = entry_in("positions", positions, &[token], rows.clone())?;
                } else if !rows.contains(&to.position) {
                    let accepted = format_args!("one of the rope table's {} rows", rows.end);
                    return Err(Error::invalid(
                        format_args!("position of token {token}"),
                        to.position as isize,
                        accepted,
                    ));
                }
            }
        }
        self.parts().iter().try_for_each(|part| check_scales(part, self.k.shape[1], &all))?;
        Ok(all)
    }
}

impl Append<&[u8]> {
    /// Checks this write, then its scales, and that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        Write::from(self.clone()).check_on_host()
    }
}

impl MlaWrite<&[u8]> {
    /// Checks this write, then its scales, and that every slot is in the cache and none repeats.
    pub fn check_on_host(&self) -> Result<()> {
        Write::from(self.clone()).check_on_host()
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
