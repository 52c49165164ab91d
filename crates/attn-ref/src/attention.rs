use crate::cache::read_row;
use crate::number::{byte_offset, element, encode, last_axis, offset_of, scale_of};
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

impl Row {
    /// The softmax of `scores`, applied to the first `size` elements of each `value`. A score of minus
    /// infinity is no key at all.
    pub(crate) fn softmax(
        scores: &[f64],
        value: impl Fn(usize) -> Vec<f64>,
        size: usize,
        base: LseBase,
    ) -> Self {
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let mut out = vec![0.0; size];
        if peak == f64::NEG_INFINITY {
            return Self { out, lse: peak };
        }
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        for (j, score) in scores.iter().enumerate().filter(|scored| *scored.1 != f64::NEG_INFINITY) {
            let weight = (score - peak).exp() / total;
            out.iter_mut().zip(value(j)).for_each(|(out, v)| *out += weight * v);
        }
        let lse = peak + total.ln();
        Self { out, lse: if base == LseBase::Two { lse / std::f64::consts::LN_2 } else { lse } }
    }
}

/// The query and the key that a score belongs to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pair {
    /// The request.
    pub request: usize,
    /// The query head.
    pub head: usize,
    /// The query's number among all the tokens of the batch.
    pub token: usize,
    /// The query's number in its request.
    pub query: usize,
    /// The query's position.
    pub position: i64,
    /// The key's position.
    pub key: i64,
}

/// A custom score, or minus infinity to hide the key.
type Custom<'a> = &'a (dyn Fn(f64, Pair) -> f64 + Sync);

/// A checked attention problem in host memory.
pub struct Oracle<'a> {
    config: &'a Config,
    batch: Batch<&'a [u8]>,
    operands: Operands<&'a [u8]>,
    custom: Custom<'a>,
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
        Ok(Self { config, batch, operands, custom: &|score, _| score })
    }

    /// Passes each visible score through `custom`, after the biases. Minus infinity hides the key.
    pub fn with_score(self, custom: Custom<'a>) -> Self {
        Self { custom, ..self }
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

    fn is_visible(&self, pair: Pair) -> bool {
        let Self { config, operands, .. } = self;
        let distance = i128::from(pair.position - pair.key);
        let in_tree = |tree: &Tensor<&[u8]>| {
            let Ok(draft) = usize::try_from(pair.key - (pair.position - pair.query as i64)) else {
                return true;
            };
            let bits = 8 * tree.dtype.bytes();
            let word = byte_offset(tree, &Self::row_index(tree, 0, pair.token, draft / bits));
            draft / bits >= tree.shape[tree.shape.len() - 1]
                || tree.buffer[word + draft % bits / 8] >> (draft % 8) & 1 == 1
        };
        (distance >= 0 || !config.causal)
            && config.window_left.is_none_or(|left| distance <= left as i128)
            && config.window_right.is_none_or(|right| -distance <= right as i128)
            && operands.mask.as_ref().is_none_or(|mask| broadcast(mask, pair) != 0.0)
            && operands.tree_mask.as_ref().is_none_or(in_tree)
    }

    fn bias(&self, pair: Pair) -> f64 {
        let Operands { bias, relative_bias, alibi_slopes, .. } = &self.operands;
        let distance = pair.position - pair.key;
        let relative = relative_bias.as_ref().and_then(|table| {
            let distance =
                usize::try_from(distance).ok().filter(|d| *d < table.shape[table.shape.len() - 1])?;
            Some(element(table, &[Self::row_index(table, 1, pair.token, pair.head), vec![distance]].concat()))
        });
        let alibi =
            alibi_slopes.as_ref().map(|slopes| -element(slopes, &[pair.head]) * distance.abs() as f64);
        [relative, alibi, bias.as_ref().map(|bias| broadcast(bias, pair))].into_iter().flatten().sum()
    }

    fn row(
        &self,
        request: usize,
        tokens: &Range<usize>,
        token: usize,
        head: usize,
        keys: &[(usize, usize)],
    ) -> Row {
        let Self { config, batch, operands, .. } = self;
        let kv_head = head / (config.heads / config.kv_heads);
        let (query, key_offset) = (token - tokens.start, offset_of(&batch.key_offset, request));
        let last_tokens = key_offset + keys.len() as i64 - tokens.len() as i64;
        let position =
            query as i64 + batch.causal_offset.as_ref().map_or(last_tokens, |at| offset_of(at, request));
        let parts = [&operands.q].into_iter().chain(&operands.q_rope);
        let q: Vec<_> =
            parts.flat_map(|part| last_axis(part, &Self::row_index(part, 1, token, head))).collect();
        let [q_scale, k_scale, v_scale] = [&operands.q_scale, &operands.k_scale, &operands.v_scale]
            .map(|scale| f64::from(scale_of(scale, kv_head)));
        let stored = |cache, (page, slot)| read_row(cache, config, [page, slot, kv_head]);

        let score = |j: usize| {
            let pair = Pair { request, head, token, query, position, key: key_offset + j as i64 };
            if !self.is_visible(pair) {
                return f64::NEG_INFINITY;
            }
            let dot: f64 = stored(&operands.k, keys[j]).iter().zip(&q).map(|(k, q)| k * q).sum();
            let score = f64::from(config.scale) * q_scale * k_scale * dot;
            let capped = config.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            (self.custom)(capped + self.bias(pair), pair)
        };
        // The sink comes last, and has no value.
        let sink = operands.sinks.as_ref().map(|sinks| element(sinks, &[head]));
        let scores: Vec<_> = (0..keys.len()).map(score).chain(sink).collect();
        let values = operands.v.as_ref().unwrap_or(&operands.k);
        let value = |j: usize| keys.get(j).map_or(Vec::new(), |key| stored(values, *key));
        let mut row = Row::softmax(&scores, value, config.value_size, config.lse_base);
        row.out.iter_mut().for_each(|out| *out *= v_scale);
        row
    }

    /// The result of every token, padding included, by token and then head.
    pub fn rows(&self) -> Result<Vec<Vec<Row>>> {
        let padding = |head| {
            let sink = self.operands.sinks.as_ref().map(|sinks| element(sinks, &[head]));
            Row::softmax(sink.as_slice(), |_| Vec::new(), self.config.value_size, self.config.lse_base)
        };
        let mut rows = vec![Vec::from_iter((0..self.config.heads).map(padding)); self.batch.tokens()];
        for request in 0..self.batch.requests {
            for token in self.tokens(request)? {
                rows[token] = self.token(request, token)?;
            }
        }
        Ok(rows)
    }

    /// The buffers of `out` and `lse` as a call would leave them.
    pub fn outputs(&self) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        Ok(store(self.rows()?, &self.operands.out, self.operands.lse.as_ref()))
    }
}

fn broadcast(tensor: &Tensor<&[u8]>, Pair { request, head, query, key, .. }: Pair) -> f64 {
    let at = [request, head, query, key as usize];
    element(
        tensor,
        &std::array::from_fn::<_, 4, _>(|axis| if tensor.shape[axis] == 1 { 0 } else { at[axis] }),
    )
}

/// The buffers of `out` and `lse` once they hold `rows`, which come by token and then head.
pub(crate) fn store(
    rows: Vec<Vec<Row>>,
    out: &Tensor<&[u8]>,
    lse: Option<&Tensor<&[u8]>>,
) -> (Vec<u8>, Option<Vec<u8>>) {
    let (mut out_bytes, mut lse_bytes) = (out.buffer.to_vec(), lse.map(|lse| lse.buffer.to_vec()));
    for (token, heads) in rows.into_iter().enumerate() {
        for (head, row) in heads.into_iter().enumerate() {
            let at = Oracle::row_index(out, 1, token, head);
            for (column, value) in row.out.into_iter().enumerate() {
                encode(out.dtype, value, &mut out_bytes[byte_offset(out, &[&at[..], &[column]].concat())..]);
            }
            if let Some((lse, bytes)) = lse.zip(lse_bytes.as_mut()) {
                encode(
                    DType::F32,
                    row.lse,
                    &mut bytes[byte_offset(lse, &Oracle::row_index(lse, 0, token, head))..],
                );
            }
        }
    }
    (out_bytes, lse_bytes)
}
