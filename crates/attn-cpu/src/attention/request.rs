//! Requests, their rows, and the keys that those see.

use super::tree::lags;
use crate::slice::{Host, integer_at};
use attn_spec::lowered::{Keys, Queries};
use attn_spec::{Batch, Config, Offset};
use std::ops::Range;

/// Further than any key from any position.
pub const UNBOUNDED: usize = 1 << 30;

#[derive(Default)]
pub struct Request {
    pub index: usize,
    pub first_token: usize,
    pub q_len: usize,
    kv_len: usize,
    /// Of the first query, counted from the first key.
    pub position: i64,
    pub key_offset: usize,
    /// Its row of a table, or its first entry in a list.
    pages: usize,
    /// Under a tree mask, how far each query's position lies behind its place.
    lags: Vec<usize>,
    most_lag: usize,
}

/// How far a query sees to the left of its position, and to the right.
pub fn reach(config: &Config) -> [i64; 2] {
    [config.window_left, config.window_right].map(|keys| keys.unwrap_or(UNBOUNDED).min(UNBOUNDED) as i64)
}

impl Request {
    /// The requests of a checked batch, and two with no keys for the padding at either end.
    pub fn all(config: &Config, batch: &Batch<&[u8]>, tree: Option<&Host>) -> Vec<Self> {
        let count = |list, at| integer_at(list, &[at]) as usize;
        let start = |request| match batch.queries.lower() {
            Queries::Uniform { len } => request * len,
            Queries::Ragged { indptr, .. } if batch.requests > 0 => count(indptr, request),
            Queries::Ragged { .. } => 0,
        };
        let read = |index| {
            let (pages, kv_len) = match batch.keys.lower() {
                Keys::Dense { len } => (0, len),
                Keys::Table { lens, rows, .. } => {
                    (rows.map_or(index, |rows| count(rows, index)), count(lens, index))
                }
                Keys::Csr { indptr, last_page_lens, .. } => {
                    let (first, end) = (count(indptr, index), count(indptr, index + 1));
                    let last = last_page_lens.map_or(config.page_size, |lens| count(lens, index));
                    (first, if first == end { 0 } else { (end - first - 1) * config.page_size + last })
                }
            };
            let offset = |offset: &Offset<&[u8]>| {
                offset.device().map(|list| integer_at(list, &[index])).or(offset.host())
            };
            let (first_token, key_offset) = (start(index), offset(&batch.key_offset).unwrap_or(0));
            let q_len = start(index + 1) - first_token;
            let position = batch
                .causal_offset
                .as_ref()
                .and_then(offset)
                .map_or(kv_len as i64 - q_len as i64, |given| given - key_offset);
            let lags = tree.map_or(Vec::new(), |tree| lags(tree, first_token, q_len));
            let (key_offset, most_lag) = (key_offset as usize, lags.iter().copied().max().unwrap_or(0));
            Self { index, first_token, q_len, kv_len, position, key_offset, pages, lags, most_lag }
        };
        let padding = [0..start(0), start(batch.requests)..batch.tokens()].map(|tokens| Self {
            first_token: tokens.start,
            q_len: tokens.len(),
            ..Self::default()
        });
        (0..if batch.tokens() == 0 { 0 } else { batch.requests }).map(read).chain(padding).collect()
    }

    /// The tiles of KV head 0.
    pub fn row_tiles(&self, config: &Config, tile_rows: usize) -> impl Iterator<Item = Rows<'_>> {
        let group = config.heads / config.kv_heads;
        let all = self.q_len * group;
        let tile =
            move |first| Rows { request: self, kv_head: 0, group, first, len: tile_rows.min(all - first) };
        (0..all).step_by(tile_rows).map(tile)
    }

    /// The position of the query or key at `place`, counted from the first key.
    #[inline(always)]
    pub fn position_of(&self, place: i64) -> i64 {
        let lag = usize::try_from(place - self.position).ok().and_then(|query| self.lags.get(query));
        place - lag.map_or(0, |lag| *lag as i64)
    }

    /// The keys that a query may see. It sees them all, but for its masks and the positions that a tree gives.
    pub fn window(&self, config: &Config, query: usize) -> Range<usize> {
        let ([left, right], place) = (reach(config), self.position + query as i64);
        let key = |key: i64| key.clamp(0, self.kv_len as i64) as usize;
        let end = place + 1 + if config.causal { 0 } else { right + self.most_lag as i64 };
        key(place - self.most_lag.min(query) as i64 - left)..key(end)
    }

    /// Lists the (page, slot in the page) of each of `keys`.
    pub fn places(
        &self,
        mut keys: Range<usize>,
        config: &Config,
        batch: &Batch<&[u8]>,
        places: &mut Vec<(usize, usize)>,
    ) {
        places.clear();
        while !keys.is_empty() {
            let (entry, slot) = (keys.start / config.page_size, keys.start % config.page_size);
            let page = match batch.keys.lower() {
                Keys::Table { table, .. } => integer_at(table, &[self.pages, entry]),
                Keys::Csr { indices, .. } => integer_at(indices, &[self.pages + entry]),
                Keys::Dense { .. } => return places.extend(keys.map(|key| (self.index, key))),
            };
            let count = keys.len().min(config.page_size - slot);
            places.extend((slot..slot + count).map(|slot| (page as usize, slot)));
            keys.start += count;
        }
    }
}

/// Some of a request's (query, head in the group) pairs, so that a key is read once for a whole group.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub request: &'a Request,
    pub kv_head: usize,
    pub group: usize,
    pub first: usize,
    pub len: usize,
}

impl Rows<'_> {
    pub fn query_and_head(&self, row: usize) -> (usize, usize) {
        ((self.first + row) / self.group, self.kv_head * self.group + (self.first + row) % self.group)
    }

    /// The windows of the first and last rows.
    pub fn outer_windows(&self, config: &Config) -> [Range<usize>; 2] {
        [0, self.len - 1].map(|row| self.request.window(config, self.query_and_head(row).0))
    }

    /// The keys that some row sees.
    pub fn keys(&self, config: &Config) -> Range<usize> {
        let [first, last] = self.outer_windows(config);
        first.start..last.end
    }
}
