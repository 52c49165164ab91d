//! A case on `attn-ref`.

use crate::{Case, Operation, memory};
use attn_ref::Oracle;
use attn_ref::number::element;
use attn_spec::{Batch, Keys, Result};

/// What the reference spends on a score.
const SCORE_BYTES: usize = 16;
/// What it spends on a value, with its slack and its share of a row.
const VALUE_BYTES: usize = 24;
/// What it spends on the place of a key, in a list that grows by doubling.
const PLACE_BYTES: usize = 32;

/// The most keys that a request of a checked batch can have. Pages may repeat, so the cache does not bound them.
fn most_keys(page_size: usize, batch: &Batch<&[u8]>) -> usize {
    let entry = |list, request| element(list, &[request]) as usize;
    let longest = |len: &dyn Fn(usize) -> usize| (0..batch.requests).map(len).max().unwrap_or(0);
    match &batch.keys {
        Keys::Dense { len } if batch.requests > 0 => *len,
        Keys::Table { lens, .. } | Keys::Rows { lens, .. } => longest(&|request| entry(lens, request)),
        Keys::Csr { indptr, .. } => {
            longest(&|request| entry(indptr, request + 1) - entry(indptr, request)) * page_size
        }
        Keys::Packed { tokens, .. } => *tokens,
        _ => 0,
    }
}

impl Case {
    /// About what the reference allocates: a copy of each output, one token's rows, and each thread's scores.
    fn reference_bytes(&self) -> usize {
        let outputs = self.operation.outputs();
        let copies: usize = outputs.iter().map(|output| self.bytes(&output.buffer).len()).sum();
        let keys = match &self.operation {
            Operation::Attend { config, batch, operands } => {
                let slots = if matches!(batch.keys, Keys::Slots) {
                    operands.k.shape[0] * config.page_size
                } else {
                    0
                };
                let listed = config.sparsity.map_or(0, |sparsity| sparsity.most_keys());
                most_keys(config.page_size, &batch.map(|id| self.bytes(id))) + slots + listed
            }
            Operation::Index(index) if !index.q.is_empty() => {
                let keys = most_keys(index.paged().0.shape[1], &index.batch.map(|id| self.bytes(id)));
                return copies + keys.saturating_mul(PLACE_BYTES + 8 * index.batch.tokens());
            }
            Operation::TopK(top_k) => return copies + SCORE_BYTES * top_k.scores.len(),
            Operation::Merge(_) => 0,
            _ => return copies,
        };
        let token = outputs[0]
            .shape
            .iter()
            .rev()
            .take(2)
            .fold(1, |product: usize, axis| product.saturating_mul(*axis));
        let per_key = PLACE_BYTES + SCORE_BYTES * rayon::current_num_threads();
        copies + VALUE_BYTES * token.min(outputs[0].len()) + keys * per_key
    }

    /// The buffers of the [outputs](Operation::outputs), according to `attn-ref`.
    pub fn reference(&self) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        memory::require(self.reference_bytes())?;
        let host = |id| self.bytes(id);
        let both = |(out, lse): (_, Option<_>)| [out].into_iter().chain(lse).collect();
        Ok(match &self.operation {
            Operation::Attend { config, batch, operands } => {
                both(Oracle::new(config, batch.map(host), operands.map(host))?.outputs())
            }
            Operation::Write(write) => attn_ref::write(&write.map(host))?,
            Operation::WriteMla(write) => vec![attn_ref::write_mla_cache(&write.map(host))?],
            Operation::Append(write) => attn_ref::write(&write.map(host).into())?,
            Operation::CopyPages(copy) => vec![attn_ref::copy_pages(&copy.map(host))?],
            Operation::Merge(merge) => both(attn_ref::merge(&merge.map(host))?),
            Operation::Index(index) => attn_ref::index(&index.map(host))?,
            Operation::TopK(top_k) => attn_ref::top_k(&top_k.map(host))?,
        })
    }
}
