//! A check of results too large for `attn-ref` to compute whole.

use crate::{Case, Operation};
use attn_ref::Oracle;
use attn_ref::number::{byte_offset, decode};
use attn_spec::Result;
use rayon::prelude::*;
use std::collections::BTreeSet;

impl Case {
    /// The error of the first output's buffer, from a sample that `attn-ref` can afford.
    ///
    /// For attention it is the worst `|out - reference| / |reference|` over all heads of a token, on up to
    /// eight tokens of three requests, and infinite if any output is not finite. For a write it is the share
    /// of bytes that are wrong, on every 17th token.
    pub fn sampled_error(&self, result: &[u8]) -> Result<f64> {
        let host = |id| self.bytes(id);
        match &self.operation {
            Operation::Attend { config, batch, operands } => {
                let out = &operands.out;
                if !result
                    .par_chunks_exact(out.dtype.bytes())
                    .all(|element| decode(out.dtype, element).abs() < 1e30)
                {
                    return Ok(f64::INFINITY);
                }
                let oracle = Oracle::new(config, batch.map(host), operands.map(host))?;
                let mut worst = 0f64;
                for request in BTreeSet::from([0, batch.requests / 2, batch.requests - 1]) {
                    let tokens = oracle.tokens(request)?;
                    for token in
                        BTreeSet::from_iter((0..8).map(|i| tokens.start + i * (tokens.len() - 1) / 7))
                    {
                        let exact = oracle.token(request, token)?.into_iter().flat_map(|row| row.out);
                        let got = result[byte_offset(out, &[token])..].chunks(out.dtype.bytes());
                        let squares = exact
                            .zip(got)
                            .map(|(exact, got)| ((decode(out.dtype, got) - exact).powi(2), exact.powi(2)));
                        let (error, norm) =
                            squares.fold((0.0, 0.0), |sums, each| (sums.0 + each.0, sums.1 + each.1));
                        worst = worst.max((error / norm).sqrt());
                    }
                }
                Ok(worst)
            }
            Operation::WriteMla(write) => {
                // Writing some of the tokens again, over the result, must change nothing.
                let mut again = write.map(host);
                again.cache.buffer = result;
                for tensor in [&mut again.latent, &mut again.rope, &mut again.slots] {
                    tensor.shape[0] = tensor.shape[0].div_ceil(17);
                    tensor.strides[0] *= 17;
                }
                let wrong =
                    attn_ref::write_mla_cache(&again)?.iter().zip(result).filter(|(a, b)| a != b).count();
                Ok(17.0 * wrong as f64 / result.len() as f64)
            }
            _ => Err(attn_spec::Error::Unsupported("no workload has this operation".into())),
        }
    }
}
