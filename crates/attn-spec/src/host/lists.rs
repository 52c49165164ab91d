//! The lists of keys, and the inputs of what makes them.

use super::entries::{Host, entry, entry_in};
use super::request::Request;
use crate::sparse::require_lists;
use crate::{Config, Index, Mistake, Operands, Result, TopK};
use std::ops::Range;

impl Request<'_> {
    /// The keys that each live entry of a query's list stands for, for operands whose shapes have been checked.
    pub fn listed(
        &self,
        config: &Config,
        operands: &Operands<&[u8]>,
        query: usize,
        kv_head: usize,
    ) -> Result<Vec<Range<usize>>> {
        let (Some(lists), Some(sparsity), 1..) = (&operands.key_lists, config.sparsity, self.kv_len) else {
            return Ok(Vec::new());
        };
        let wanted = match (sparsity.queries, lists.shape.len()) {
            (1, 2) => vec![self.tokens.start + query],
            (1, 3) => vec![self.tokens.start + query, kv_head],
            (queries, _) => vec![self.number, query / queries, kv_head],
        };
        let mut at = Vec::from_iter(wanted.iter().zip(&lists.shape).map(|(at, len)| at % len));
        let given = |lens| entry_in("key_list_lens", lens, &at, 0..sparsity.entries + 1);
        let (len, mut runs) =
            (operands.key_list_lens.as_ref().map_or(Ok(sparsity.entries), given)?, Vec::new());
        for n in 0..len {
            at.push(n);
            if entry(lists, &at) >= 0 {
                let first = entry_in("key_lists", lists, &at, 0..self.kv_len.div_ceil(sparsity.keys))?
                    * sparsity.keys;
                runs.push(first..self.kv_len.min(first + sparsity.keys));
            }
            at.pop();
        }
        Ok(runs)
    }

    /// Checks every list that it uses, and the pages of those keys from the `first`.
    pub(super) fn check_lists(
        &self,
        config: &Config,
        operands: &Operands<&[u8]>,
        lists: &Host,
        first: usize,
    ) -> Result<()> {
        let queries = config.sparsity.map_or(1, |sparsity| sparsity.queries);
        if queries > 1 && self.kv_len > 0 {
            require_lists(lists, self.tokens.len(), queries)?;
        }
        let heads = if lists.shape.len() == 2 { 1 } else { lists.shape[lists.shape.len() - 2] };
        for query in (0..self.tokens.len()).step_by(queries) {
            for kv_head in 0..heads {
                for keys in self.listed(config, operands, query, kv_head)? {
                    self.check_pages(keys.start.max(first)..keys.end, operands.k.shape[0])?;
                }
            }
        }
        Ok(())
    }
}

impl Index<&[u8]> {
    /// Checks everything, and gives the requests that have queries.
    #[doc(hidden)]
    pub fn requests(&self) -> Result<Vec<Request<'_>>> {
        self.check(|buffer| buffer.len())?;
        let (k, mut used) = (self.paged().0, Vec::new());
        for number in 0..if self.q.is_empty() { 0 } else { self.batch.requests } {
            let request = Request::read(&self.batch, number, [k.shape[0], k.shape[1]])?;
            if request.tokens.is_empty() {
                continue;
            }
            let seen = request.keys_before(request.position + request.tokens.len() as i64);
            request.check_pages(0..seen, k.shape[0])?;
            if let Some(scores) = &self.scores {
                let (given, accepted) =
                    (format_args!("shape {:?}", scores.shape), format_args!("room for {seen} keys"));
                Mistake::Shape.unless(seen <= scores.shape[1], "scores", given, accepted)?;
            }
            used.push(request);
        }
        Ok(used)
    }

    /// Checks this call, then every length and page id that would be used.
    pub fn check_on_host(&self) -> Result<()> {
        self.requests().map(drop)
    }
}

impl TopK<&[u8]> {
    /// Checks this call, then its lengths.
    pub fn check_on_host(&self) -> Result<()> {
        self.check(|buffer| buffer.len())?;
        let check = |lens| {
            (0..self.lists.shape[0]).try_for_each(move |row| {
                entry_in("lens", lens, &[row], 0..self.scores.shape[1] + 1).map(drop)
            })
        };
        self.lens.iter().try_for_each(check)
    }
}
