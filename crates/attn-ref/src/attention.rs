use crate::cache::read_row;
use crate::number::{byte_offset, element, encode, last_axis, offset_of, scale_of};
use crate::softmax::{Row, Score, rounding};
use attn_spec::lowered::{Keys, Queries};
use attn_spec::{Batch, Config, DType, LOWEST_BIAS, Operands, Result, Tensor};
use rayon::prelude::*;
use std::ops::Range;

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
    custom: Option<Custom<'a>>,
    /// How far a product of two elements may be off, relative to it.
    product_rounding: f64,
}

#[derive(Default)]
struct Request {
    number: usize,
    tokens: Range<usize>,
    /// The (page, slot in the page) of each key.
    keys: Vec<(usize, usize)>,
    lags: Vec<i64>,
}

fn index(tensor: &Tensor<&[u8]>, at: &[usize]) -> usize {
    element(tensor, at) as usize
}

impl<'a> Oracle<'a> {
    /// Checks the problem, indices included.
    pub fn new(config: &'a Config, batch: Batch<&'a [u8]>, operands: Operands<&'a [u8]>) -> Result<Self> {
        batch.check_on_host(config, &operands)?;
        let product_rounding = if config.fp8_products { 0.5f64.powi(8) } else { 0.0 };
        Ok(Self { config, batch, operands, custom: None, product_rounding })
    }

    /// Passes each visible score through `custom`, after the biases. Minus infinity hides the key.
    pub fn with_score(self, custom: Custom<'a>) -> Self {
        Self { custom: Some(custom), ..self }
    }

    /// Gives the bounds for f32 on tensor cores, which take each number as two bf16.
    pub fn with_split_f32(self) -> Self {
        Self { product_rounding: self.product_rounding.max(0.5f64.powi(14)), ..self }
    }

    /// The query tokens that `request` owns.
    pub fn tokens(&self, request: usize) -> Range<usize> {
        match self.batch.queries.lower() {
            Queries::Uniform { len } => request * len..(request + 1) * len,
            Queries::Ragged { indptr, .. } => index(indptr, &[request])..index(indptr, &[request + 1]),
        }
    }

    /// The (page, slot in the page) of each of a request's keys.
    fn keys(&self, request: usize) -> Vec<(usize, usize)> {
        let size = self.config.page_size;
        match self.batch.keys.lower() {
            Keys::Dense { len } => (0..len).map(|j| (request, j)).collect(),
            Keys::Table { table, lens, rows } => {
                let row = rows.map_or(request, |rows| index(rows, &[request]));
                (0..index(lens, &[request])).map(|j| (index(table, &[row, j / size]), j % size)).collect()
            }
            Keys::Csr { indptr, indices, last_page_lens } => {
                let pages = index(indptr, &[request])..index(indptr, &[request + 1]);
                let filled = |page| match last_page_lens {
                    Some(lens) if page + 1 == pages.end => index(lens, &[request]),
                    _ => size,
                };
                let slots = |page| (0..filled(page)).map(move |slot| (index(indices, &[page]), slot));
                pages.clone().flat_map(slots).collect()
            }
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
    pub fn token(&self, request: usize, token: usize) -> Vec<Row> {
        self.heads(&self.request(request), token)
    }

    fn request(&self, number: usize) -> Request {
        let tokens = self.tokens(number);
        let keys = if tokens.is_empty() { Vec::new() } else { self.keys(number) };
        Request { number, keys, lags: self.lags(&tokens), tokens }
    }

    fn heads(&self, request: &Request, token: usize) -> Vec<Row> {
        (0..self.config.heads).into_par_iter().map(|head| self.row(request, token, head)).collect()
    }

    /// Whether the tree mask of `token` shows the key `draft` places after its request's first query.
    fn shows(&self, token: usize, draft: i64) -> bool {
        let (Some(tree), Ok(draft)) = (&self.operands.tree_mask, usize::try_from(draft)) else { return true };
        let bits = 8 * tree.dtype.bytes();
        if draft / bits >= tree.shape[tree.shape.len() - 1] {
            return true;
        }
        let word = byte_offset(tree, &Self::row_index(tree, 0, token, draft / bits));
        tree.buffer[word + draft % bits / 8] >> (draft % 8) & 1 == 1
    }

    /// How far the position of each of a request's tokens lies behind its place: by the earlier ones that it hides.
    fn lags(&self, tokens: &Range<usize>) -> Vec<i64> {
        let lag = |token| {
            (0..token - tokens.start).filter(|draft| !self.shows(token, *draft as i64)).count() as i64
        };
        self.operands.tree_mask.as_ref().map_or(Vec::new(), |_| tokens.clone().map(lag).collect())
    }

    /// Windows go by position, and all else by `place`.
    fn is_visible(&self, pair: Pair, place: Pair) -> bool {
        let Self { config, operands, .. } = self;
        let distance = i128::from(pair.position - pair.key);
        (place.key <= place.position || !config.causal)
            && config.window_left.is_none_or(|left| distance <= left as i128)
            && config.window_right.is_none_or(|right| -distance <= right as i128)
            && operands.mask.as_ref().is_none_or(|mask| broadcast(mask, place) != 0.0)
            && self.shows(place.token, place.key - (place.position - place.query as i64))
    }

    /// The terms that are added to a score, unless one of them hides its key.
    fn biases(&self, pair: Pair, place: Pair) -> Option<[f64; 3]> {
        let Operands { bias, relative_bias, alibi_slopes, .. } = &self.operands;
        let distance = pair.position - pair.key;
        let relative = relative_bias.as_ref().and_then(|table| {
            let distance =
                usize::try_from(distance).ok().filter(|d| *d < table.shape[table.shape.len() - 1])?;
            Some(element(table, &[Self::row_index(table, 1, pair.token, pair.head), vec![distance]].concat()))
        });
        let alibi =
            alibi_slopes.as_ref().map(|slopes| -element(slopes, &[pair.head]) * distance.abs() as f64);
        let terms = [relative, bias.as_ref().map(|bias| broadcast(bias, place)), alibi]
            .map(Option::unwrap_or_default);
        (!terms[..2].iter().any(|bias| *bias < f64::from(LOWEST_BIAS))).then_some(terms)
    }

    /// The score of a visible key, from the scaled `products` of its elements with the query's.
    fn score(&self, products: impl Iterator<Item = f64>, biases: [f64; 3], pair: Pair) -> Score {
        let (dot, size) =
            products.fold((0.0, 0.0), |(dot, size), product| (dot + product, size + product.abs()));
        let capped = self.config.soft_cap.map(f64::from).map_or(dot, |cap| cap * (dot / cap).tanh());
        let sizes = [capped, biases[0], biases[1], biases[2]].map(f64::abs);
        let (all, largest) = (sizes.iter().sum::<f64>(), sizes.into_iter().fold(0.0, f64::max));
        // A sum in f32 is never off by more than its smaller term, so a bias that is alone costs nothing.
        let roundings = (self.config.head_size + 64) as f64 * size + 2.0 * sizes[3];
        let slack = roundings * rounding(DType::F32)
            + size * self.product_rounding
            + 4.0 * (all * rounding(DType::F32)).min(all - largest);

        let exact = capped + biases.iter().sum::<f64>();
        let Some(custom) = self.custom else { return Score { exact, slack } };
        let [least, exact, most] = [exact - slack, exact, exact + slack].map(|score| custom(score, pair));
        Score { exact, slack: (most - least).abs() + 8.0 * rounding(DType::F32) * (all + exact.abs() + 1.0) }
    }

    fn row(&self, request: &Request, token: usize, head: usize) -> Row {
        let (Self { config, batch, operands, .. }, Request { number, tokens, keys, lags }) = (self, request);
        let kv_head = head / (config.heads / config.kv_heads);
        let (query, key_offset) = (token - tokens.start, offset_of(&batch.key_offset, *number));
        let last_tokens = key_offset + keys.len() as i64 - tokens.len() as i64;
        let first = batch.causal_offset.as_ref().map_or(last_tokens, |at| offset_of(at, *number));
        let position_of =
            |place: i64| place - usize::try_from(place - first).ok().and_then(|d| lags.get(d)).unwrap_or(&0);
        let parts = [&operands.q].into_iter().chain(&operands.q_rope);
        let q: Vec<_> =
            parts.flat_map(|part| last_axis(part, &Self::row_index(part, 1, token, head))).collect();
        let [q_scale, k_scale, v_scale] = [&operands.q_scale, &operands.k_scale, operands.value_scale()]
            .map(|scale| f64::from(scale_of(scale, kv_head)));
        let scale = f64::from(config.scale) * q_scale * k_scale;
        let stored = |cache, (page, slot)| read_row(cache, config, [page, slot, kv_head]);

        let score = |j: usize| {
            let (position, key) = (first + query as i64, key_offset + j as i64);
            let place = Pair { request: *number, head, token, query, position, key };
            let pair = Pair { position: position_of(position), key: position_of(key), ..place };
            match self.is_visible(pair, place).then(|| self.biases(pair, place)).flatten() {
                Some(biases) => self.score(
                    stored(&operands.k, keys[j]).iter().zip(&q).map(|(k, q)| scale * k * q),
                    biases,
                    pair,
                ),
                None => f64::NEG_INFINITY.into(),
            }
        };
        let values = operands.v.as_ref().unwrap_or(&operands.k);
        let mut row = self.softmax((0..keys.len()).map(score).collect(), head, |j| stored(values, keys[j]));
        // Products of less than this may count as zero.
        let least = 0.5f64.powi(100) * v_scale.abs().max(1.0) * keys.len() as f64;
        for (out, slack) in row.out.iter_mut().zip(&mut row.out_slack) {
            (*out, *slack) = (*out * v_scale, *slack * v_scale.abs() + least);
        }
        row
    }

    /// Over these keys and the head's sink, which has no value.
    fn softmax(&self, mut scores: Vec<Score>, head: usize, value: impl Fn(usize) -> Vec<f64>) -> Row {
        let (Config { query_type, cache_type, values_in_keys, .. }, keys) = (self.config, scores.len());
        let sink = self.operands.sinks.as_ref().map(|sinks| element(sinks, &[head]));
        scores.extend(sink.map(|sink| Score::from(sink.clamp(f64::NEG_INFINITY, 1e300))));
        let weights = match (query_type.is_fp8(), cache_type.bytes() == 1) {
            _ if self.config.fp8_products => DType::E4M3,
            (false, true) if *values_in_keys => *query_type,
            (_, true) => DType::F16,
            (_, false) => *cache_type,
        };
        let value = |j| if j < keys { value(j) } else { Vec::new() };
        Row::softmax(
            &scores,
            value,
            self.config.value_size,
            self.config.lse_base,
            weights,
            self.product_rounding,
        )
    }

    /// The result of every token, padding included, by token and then head.
    pub fn rows(&self) -> Vec<Vec<Row>> {
        self.each_token().collect()
    }

    /// It holds one request's keys and one token's rows at a time.
    fn each_token(&self) -> impl Iterator<Item = Vec<Row>> {
        let (mut numbers, mut request) = (0..self.batch.requests, Request::default());
        (0..self.batch.tokens()).map(move |token| {
            while request.tokens.end <= token
                && let Some(number) = numbers.next()
            {
                request = self.request(number);
            }
            let padding = |head| self.softmax(Vec::new(), head, |_| Vec::new());
            let is_owned = request.tokens.contains(&token);
            if is_owned { self.heads(&request, token) } else { (0..self.config.heads).map(padding).collect() }
        })
    }

    /// The buffers of `out` and `lse` as a call would leave them.
    pub fn outputs(&self) -> (Vec<u8>, Option<Vec<u8>>) {
        store(self.each_token(), &self.operands.out, self.operands.lse.as_ref())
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
    rows: impl Iterator<Item = Vec<Row>>,
    out: &Tensor<&[u8]>,
    lse: Option<&Tensor<&[u8]>>,
) -> (Vec<u8>, Option<Vec<u8>>) {
    let (mut out_bytes, mut lse_bytes) = (out.buffer.to_vec(), lse.map(|lse| lse.buffer.to_vec()));
    for (token, heads) in rows.enumerate() {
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
