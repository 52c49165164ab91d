//! Requests, their rows, and the keys that those see.

use super::tree::lags;
use crate::slice::Host;
use attn_spec::{Batch, Config, Operands, Result, host};
use std::ops::Range;

/// Further than any key from any position.
pub const UNBOUNDED: usize = 1 << 30;

pub struct Request<'a> {
    pub lengths: host::Request<'a>,
    /// Under a tree mask, how far each query's position lies behind its place.
    lags: Vec<usize>,
    most_lag: usize,
    /// For each query, the keys that it may see. It sees them all, but for its masks and the positions that a tree gives.
    pub windows: Vec<Range<usize>>,
}

impl<'a> Request<'a> {
    /// The requests of a checked batch that have queries, and one with no keys for each run of padding.
    pub fn all(config: &Config, batch: &'a Batch<&'a [u8]>, operands: &Operands<&[u8]>) -> Result<Vec<Self>> {
        let (mut all, mut end) = (Vec::new(), 0);
        for number in 0..batch.requests {
            let lengths = host::Request::read(batch, number, [operands.k.shape[0], config.page_size])?;
            let before = std::mem::replace(&mut end, lengths.tokens.end)..lengths.tokens.start;
            all.extend([host::Request::padding(batch, before), lengths]);
        }
        all.push(host::Request::padding(batch, end..batch.tokens()));
        let used = all.into_iter().filter(|lengths| !lengths.tokens.is_empty());
        Ok(used.map(|lengths| Self::new(lengths, config, operands.tree_mask.as_ref())).collect())
    }

    fn new(lengths: host::Request<'a>, config: &Config, tree: Option<&Host>) -> Self {
        let lags = tree.map_or(Vec::new(), |tree| lags(tree, lengths.tokens.start, lengths.tokens.len()));
        let most_lag = lags.iter().copied().max().unwrap_or(0);
        let window = |query: usize| {
            let place = lengths.position + query as i64;
            let start = lengths.reach(config, place - most_lag.min(query) as i64).start;
            let end = lengths.reach(config, place).end + most_lag as i64;
            lengths.keys_before(start)..lengths.keys_before(if config.causal {
                end.min(lengths.horizon(place))
            } else {
                end
            })
        };
        let windows = (0..lengths.tokens.len()).map(window).collect();
        Self { lengths, lags, most_lag, windows }
    }

    /// The tiles of KV head 0.
    pub fn row_tiles(&self, config: &Config, tile_rows: usize) -> impl Iterator<Item = Rows<'_>> {
        let group = config.heads / config.kv_heads;
        let all =
            Rows { request: self, kv_head: 0, group, first: 0, len: self.windows.len() * group, list: None };
        all.blocks(config.list_rows().unwrap_or(all.len)).flat_map(move |rows| rows.blocks(tile_rows))
    }

    /// The position of the query or key at `place`, counted from the first key.
    #[inline(always)]
    pub fn position_of(&self, place: i64) -> i64 {
        let lag = usize::try_from(place - self.lengths.position).ok().and_then(|query| self.lags.get(query));
        place - lag.map_or(0, |lag| *lag as i64)
    }

    /// Whether any position differs from its place.
    pub fn has_lags(&self) -> bool {
        self.most_lag > 0
    }

    /// Adds the (page, slot in the page) of each of `keys`.
    fn add_places(&self, mut keys: Range<usize>, places: &mut Vec<(usize, usize)>) {
        while !keys.is_empty() {
            let (page, slots) =
                self.lengths.locate(keys.start, usize::MAX).expect("the pages in use were checked");
            let count = keys.len().min(slots.len());
            places.extend(slots.take(count).map(|slot| (page, slot)));
            keys.start += count;
        }
    }
}

/// Some of a request's (query, head in the group) pairs, so that a key is read once for a whole group.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub request: &'a Request<'a>,
    pub kv_head: usize,
    pub group: usize,
    pub first: usize,
    pub len: usize,
    /// The keys that they visit, if not all. What a walk calls a key is then a place in this.
    pub list: Option<&'a [usize]>,
}

impl Rows<'_> {
    pub fn blocks(self, most_rows: usize) -> impl Iterator<Item = Self> {
        let block =
            move |start| Self { first: self.first + start, len: most_rows.min(self.len - start), ..self };
        (0..self.len).step_by(most_rows).map(block)
    }

    pub fn query_and_head(&self, row: usize) -> (usize, usize) {
        ((self.first + row) / self.group, self.kv_head * self.group + (self.first + row) % self.group)
    }

    /// The windows of the first and last rows.
    pub fn outer_windows(&self) -> [Range<usize>; 2] {
        [0, self.len - 1].map(|row| self.request.windows[self.query_and_head(row).0].clone())
    }

    /// The keys in some row's window.
    fn seen(&self) -> Range<usize> {
        let [first, last] = self.outer_windows();
        first.start..last.end
    }

    /// The keys to walk.
    pub fn keys(&self) -> Range<usize> {
        self.list.map_or(self.seen(), |list| 0..list.len())
    }

    /// Those of their list that some row sees. With batch invariance the others keep their places, up to the last that is seen.
    pub fn listed_keys(&self, config: &Config, operands: &Operands<&[u8]>, kv_head: usize) -> Vec<usize> {
        let (lengths, seen) = (&self.request.lengths, self.seen());
        let runs = lengths
            .listed(config, operands, self.query_and_head(0).0, kv_head)
            .expect("the lists were checked");
        let whole = config.sparsity.filter(|_| config.batch_invariant).map(|sparsity| sparsity.keys);
        let end = runs.iter().rposition(|run| run.start.max(seen.start) < run.end.min(seen.end));
        let kept = |(n, run): (usize, &Range<usize>)| match whole {
            Some(len) if Some(n) < end => run.start..run.start + len,
            Some(_) => run.start..run.end.min(seen.end),
            None => run.start.max(seen.start)..run.end.min(seen.end),
        };
        runs[..end.map_or(0, |last| last + 1)].iter().enumerate().flat_map(kept).collect()
    }

    /// The request's own keys that a `tile` of a walk's stands for, as runs of neighbours.
    #[inline(always)]
    pub fn runs(&self, tile: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let listed = self.list.map_or(&[][..], |list| &list[tile.clone()]).chunk_by(|a, b| a + 1 == *b);
        listed.map(|run| run[0]..run[0] + run.len()).chain(self.list.is_none().then_some(tile))
    }

    /// Lists the (page, slot in the page) of each key of a `tile`. A listed key that no row sees may not be read, so the last
    /// stands in for it.
    pub fn places(&self, tile: Range<usize>, places: &mut Vec<(usize, usize)>) {
        places.clear();
        let seen = self.seen();
        for run in self.runs(tile) {
            match self.list.and_then(<[_]>::last).filter(|_| run.start < seen.start || run.end > seen.end) {
                Some(last) => run
                    .map(|key| if seen.contains(&key) { key } else { *last })
                    .for_each(|key| self.request.add_places(key..key + 1, places)),
                None => self.request.add_places(run, places),
            }
        }
    }
}
