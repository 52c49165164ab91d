//! A check of results too large for `attn-ref` to compute whole.

use crate::{Case, Comparison, Operation};
use attn_ref::Oracle;
use attn_ref::number::{byte_offset, decode};
use attn_spec::{Index, Operands, Result, Slots, Tensor, Write};
use rayon::prelude::*;
use std::collections::BTreeSet;

/// The exact outputs of up to eight tokens of three requests, by token. Only attention and the indexer have any.
#[derive(Debug)]
pub struct Sample(Vec<(usize, Vec<f64>)>);

fn keep_every_17th<B>(tensor: &mut Tensor<B>) {
    tensor.shape[0] = tensor.shape[0].div_ceil(17);
    tensor.strides[0] *= 17;
}

impl Case {
    /// The sample that `attn-ref` can afford.
    pub fn sample(&self) -> Result<Sample> {
        let mut exact = Vec::new();
        if let Operation::Attend { config, batch, operands } = &self.operation {
            let oracle =
                Oracle::new(config, batch.map(|id| self.bytes(id)), operands.map(|id| self.bytes(id)))?;
            for request in BTreeSet::from([0, batch.requests / 2, batch.requests - 1]) {
                let tokens = oracle.tokens(request);
                for token in BTreeSet::from_iter((0..8).map(|i| tokens.start + i * (tokens.len() - 1) / 7)) {
                    exact.push((
                        token,
                        oracle.token(request, token).into_iter().flat_map(|row| row.out).collect(),
                    ));
                }
            }
        }
        if let Operation::Index(index) = &self.operation {
            let (index, requests) = (index.map(|id| self.bytes(id)), index.batch.requests);
            for request in BTreeSet::from([0, requests - 1]) {
                let token = (request + 1) * index.batch.tokens() / requests - 1;
                exact.push((token, attn_ref::index_token(&index, request, token)));
            }
        }
        Ok(Sample(exact))
    }

    /// The error of the first output's buffer.
    ///
    /// For attention and the indexer it is the worst `|out - reference| / |reference|` over all heads of a sampled token, and
    /// infinite if any output is not finite. For a write and for top-k it is the share of elements that are wrong, on every 17th token.
    pub fn sampled_error(&self, sample: &Sample, result: &[u8]) -> Result<f64> {
        match &self.operation {
            Operation::Attend { operands: Operands { out, .. }, .. }
            | Operation::Index(Index { scores: Some(out), .. }) => {
                let value = |element: &[u8]| decode(out.dtype, element);
                let error = |(token, exact): &(usize, Vec<f64>)| {
                    let got = result[byte_offset(out, &[*token])..].chunks(out.dtype.bytes()).map(value);
                    let wrong: f64 = got.zip(exact).map(|(got, exact)| (got - exact).powi(2)).sum();
                    (wrong / exact.iter().map(|exact| exact.powi(2)).sum::<f64>()).sqrt()
                };
                let hides = matches!(self.operation, Operation::Index(_));
                let is_finite = result.par_chunks_exact(out.dtype.bytes()).all(|element| {
                    value(element).abs() < 1e30 || (hides && value(element) == f64::NEG_INFINITY)
                });
                Ok(if is_finite { sample.0.iter().map(error).fold(0.0, f64::max) } else { f64::INFINITY })
            }
            Operation::TopK(top_k) => {
                let mut some =
                    top_k.map(|id| if *id == top_k.lists.buffer { result } else { self.bytes(id) });
                [&mut some.scores, &mut some.lists].into_iter().for_each(keep_every_17th);
                let comparison = Comparison::new(&self.operation, 0, result, &attn_ref::top_k(&some)?[0]);
                Ok(17.0 * comparison.mismatches as f64 / comparison.compared as f64)
            }
            Operation::WriteMla(write) => self.rewritten(&write.clone().into(), result),
            Operation::Write(write) => self.rewritten(write, result),
            _ => Err(attn_spec::Error::Unsupported(attn_spec::Lack::Feature(
                "no workload has this operation".into(),
            ))),
        }
    }

    /// Writing some of the tokens again, over the result, must change nothing.
    fn rewritten(&self, write: &Write<usize>, result: &[u8]) -> Result<f64> {
        let mut again = write.map(|id| if *id == write.cache.k.buffer { result } else { self.bytes(id) });
        let Write { k, v, q, q_norm, rope, slots: Slots::Listed(slots), .. } = &mut again else {
            unreachable!("workloads list their slots")
        };
        (*q, *q_norm) = (None, None);
        [k, v, slots]
            .into_iter()
            .chain(rope.as_mut().and_then(|rope| rope.positions.as_mut()))
            .for_each(keep_every_17th);
        let comparison = Comparison::new(&self.operation, 0, result, &attn_ref::write(&again)?[0]);
        Ok(17.0 * comparison.mismatches as f64 / comparison.compared as f64)
    }
}
