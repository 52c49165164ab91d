use crate::number::{byte_offset, element, encode, last_axis};
use attn_spec::{Batch, Config, DType, Error, Keys, LseBase, Operands, Queries, Result, Tensor};
use rayon::prelude::*;
use std::ops::Range;

/// The exact result for one query token and head.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The weighted values.
    pub out: Vec<f64>,
    /// The log-sum-exp of the scores, in the config's base.
    pub lse: f64,
}

/// A checked attention problem in host memory.
#[derive(Debug)]
pub struct Oracle<'a> {
    config: &'a Config,
    batch: Batch<&'a [u8]>,
    operands: Operands<&'a [u8]>,
}

fn index(tensor: &Tensor<&[u8]>, at: &[usize]) -> usize {
    element(tensor, at) as usize
}

fn unknown(argument: &str) -> Error {
    Error::Unsupported(format!("the reference does not know this kind of {argument}"))
}

impl<'a> Oracle<'a> {
    /// Checks the problem, indices included.
    pub fn new(config: &'a Config, batch: Batch<&'a [u8]>, operands: Operands<&'a [u8]>) -> Result<Self> {
        batch.check_on_host(config, &operands)?;
        Ok(Self { config, batch, operands })
    }

    /// The query tokens that `request` owns.
    pub fn tokens(&self, request: usize) -> Result<Range<usize>> {
        match &self.batch.queries {
            Queries::Uniform { len } => Ok(request * len..(request + 1) * len),
            Queries::Ragged { indptr, .. } => Ok(index(indptr, &[request])..index(indptr, &[request + 1])),
            _ => Err(unknown("queries")),
        }
    }

    /// The (page, slot in the page) of each of a request's keys.
    fn keys(&self, request: usize) -> Result<Vec<(usize, usize)>> {
        let size = self.config.page_size;
        match &self.batch.keys {
            Keys::Dense { len } => Ok((0..*len).map(|j| (request, j)).collect()),
            Keys::Table { table, lens, rows } => {
                let row = rows.as_ref().map_or(request, |rows| index(rows, &[request]));
                Ok((0..index(lens, &[request])).map(|j| (index(table, &[row, j / size]), j % size)).collect())
            }
            Keys::Csr { indptr, indices, last_page_lens } => {
                let pages = index(indptr, &[request])..index(indptr, &[request + 1]);
                let filled = |page| match last_page_lens {
                    Some(lens) if page + 1 == pages.end => index(lens, &[request]),
                    _ => size,
                };
                let slots = |page| (0..filled(page)).map(move |slot| (index(indices, &[page]), slot));
                Ok(pages.clone().flat_map(slots).collect())
            }
            _ => Err(unknown("keys")),
        }
    }

    /// Where a token and head are on the leading axes of a tensor that has `trailing` more.
    pub fn row_index<B>(tensor: &Tensor<B>, trailing: usize, token: usize, head: usize) -> Vec<usize> {
        match tensor.shape[..tensor.shape.len() - trailing] {
            [_, len, _] => vec![token / len, token % len, head],
            _ => vec![token, head],
        }
    }

    /// The result of every head, for one of the [`Self::tokens`] of `request`.
    pub fn token(&self, request: usize, token: usize) -> Result<Vec<Row>> {
        let (tokens, keys) = (self.tokens(request)?, self.keys(request)?);
        let heads = (0..self.config.heads).into_par_iter();
        Ok(heads.map(|head| self.row(request, &tokens, token, head, &keys)).collect())
    }

    fn row(
        &self,
        request: usize,
        tokens: &Range<usize>,
        token: usize,
        head: usize,
        keys: &[(usize, usize)],
    ) -> Row {
        let Self { config, operands, .. } = self;
        let kv_head = head / (config.heads / config.kv_heads);
        let query = token - tokens.start;
        let position =
            query as i64 + self.batch.causal_offset.unwrap_or(keys.len() as i64 - tokens.len() as i64);
        let along = |tensor| last_axis(tensor, &Self::row_index(tensor, 1, token, head)).collect::<Vec<_>>();
        let q = along(&operands.q);
        let bias = operands.relative_bias.as_ref().map(along).unwrap_or_default();
        let scale = f64::from(config.scale) * f64::from(operands.q_scale) * f64::from(operands.k_scale);

        let visible = |j: usize| {
            let distance = position - j as i64;
            let shown = |mask: &Tensor<&[u8]>| {
                element(mask, &[request % mask.shape[0], head % mask.shape[1], query, j]) != 0.0
            };
            (distance >= 0 || !config.causal)
                && config.window_left.is_none_or(|left| i128::from(distance) <= left as i128)
                && operands.mask.as_ref().is_none_or(shown)
        };
        let score = |j: usize| {
            let k = last_axis(&operands.k, &[keys[j].0, keys[j].1, kv_head]);
            let score = scale * k.zip(&q).map(|(k, q)| k * q).sum::<f64>();
            let capped = config.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            capped + usize::try_from(position - j as i64).ok().and_then(|d| bias.get(d)).unwrap_or(&0.0)
        };
        let scores: Vec<_> = (0..keys.len()).filter(|&j| visible(j)).map(|j| (j, score(j))).collect();

        let peak = scores.iter().map(|scored| scored.1).fold(f64::NEG_INFINITY, f64::max);
        let mut out = vec![0.0; config.value_size];
        if peak == f64::NEG_INFINITY {
            return Row { out, lse: peak };
        }
        let lse = peak + scores.iter().map(|(_, score)| (score - peak).exp()).sum::<f64>().ln();
        for (j, score) in scores {
            let weight = (score - lse).exp() * f64::from(operands.v_scale);
            let v = last_axis(operands.v.as_ref().unwrap_or(&operands.k), &[keys[j].0, keys[j].1, kv_head]);
            out.iter_mut().zip(v).for_each(|(out, v)| *out += weight * v);
        }
        Row { out, lse: if config.lse_base == LseBase::Two { lse / std::f64::consts::LN_2 } else { lse } }
    }

    /// The result of every token, padding included, by token and then head.
    pub fn rows(&self) -> Result<Vec<Vec<Row>>> {
        let padding = Row { out: vec![0.0; self.config.value_size], lse: f64::NEG_INFINITY };
        let mut rows = vec![vec![padding; self.config.heads]; self.batch.tokens()];
        for request in 0..self.batch.requests {
            for token in self.tokens(request)? {
                rows[token] = self.token(request, token)?;
            }
        }
        Ok(rows)
    }

    /// The buffers of `out` and `lse` as a call would leave them.
    pub fn outputs(&self) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        let Operands { out, lse, .. } = &self.operands;
        let (mut out_bytes, mut lse_bytes) =
            (out.buffer.to_vec(), lse.as_ref().map(|lse| lse.buffer.to_vec()));
        for (token, heads) in self.rows()?.into_iter().enumerate() {
            for (head, row) in heads.into_iter().enumerate() {
                let at = Self::row_index(out, 1, token, head);
                for (column, value) in row.out.into_iter().enumerate() {
                    encode(
                        out.dtype,
                        value,
                        &mut out_bytes[byte_offset(out, &[&at[..], &[column]].concat())..],
                    );
                }
                if let Some((lse, bytes)) = lse.as_ref().zip(lse_bytes.as_mut()) {
                    encode(
                        DType::F32,
                        row.lse,
                        &mut bytes[byte_offset(lse, &Self::row_index(lse, 0, token, head))..],
                    );
                }
            }
        }
        Ok((out_bytes, lse_bytes))
    }
}
