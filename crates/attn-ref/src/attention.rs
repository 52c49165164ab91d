use crate::batch::{self, first_position, key_position, share_a_span};
use crate::cache::read_row;
use crate::number::{by_head, byte_offset, element, encode, last_axis, scale_of};
use crate::softmax::{Row, Score, rounding};
use attn_spec::{Batch, Config, DType, LOWEST_BIAS, Operands, Result, Tensor};
use rayon::prelude::*;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

/// How many elements of a request's keys stay decoded, for its other rows.
const KEPT_ELEMENTS: usize = 1 << 22;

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
    /// The first keys and their values, by key and then KV head, once they have been read.
    kept: Vec<[OnceLock<Vec<f64>>; 2]>,
}

#[derive(Clone, Copy)]
enum Stored {
    Key,
    Value,
}

impl<'a> Oracle<'a> {
    /// Checks the problem, indices included.
    pub fn new(config: &'a Config, batch: Batch<&'a [u8]>, operands: Operands<&'a [u8]>) -> Result<Self> {
        batch.check_on_host(config, &operands)?;
        let product_rounding = if config.fp8_products { 0.5f64.powi(8) } else { 0.0 };
        Ok(Self { config, batch, operands: operands.paged(), custom: None, product_rounding })
    }

    /// Passes each visible score through `custom`, after the biases. Minus infinity hides the key.
    pub fn with_score(self, custom: Custom<'a>) -> Self {
        Self { custom: Some(custom), ..self }
    }

    /// Gives the bounds for f32 on tensor cores, which take each number as two bf16.
    pub fn with_split_f32(self) -> Self {
        Self { product_rounding: self.product_rounding.max(0.5f64.powi(14)), ..self }
    }

    /// The query tokens that `request` uses.
    pub fn tokens(&self, request: usize) -> Range<usize> {
        batch::tokens(&self.batch, request)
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
        let keys = if tokens.is_empty() {
            Vec::new()
        } else {
            batch::keys(&self.batch, number, [self.operands.k.shape[0], self.config.page_size])
        };
        let rows = (keys.len() * self.config.kv_heads).min(KEPT_ELEMENTS / self.config.head_size);
        Request { number, keys, lags: self.lags(&tokens), tokens, kept: vec![Default::default(); rows] }
    }

    /// The `j`th key or value of a KV head, times any scale of its token.
    fn stored<'r>(&self, request: &'r Request, what: Stored, j: usize, kv_head: usize) -> Cow<'r, [f64]> {
        let Self { config, operands, .. } = self;
        let (caches, scales) = match (what, &operands.v) {
            (Stored::Key, _) => ([Some(&operands.k), operands.k_rope.as_ref()], &operands.k_token_scales),
            (Stored::Value, Some(v)) => ([Some(v), None], &operands.v_token_scales),
            (Stored::Value, None) => return self.stored(request, Stored::Key, j, kv_head),
        };
        let read = || {
            let at = [request.keys[j].0, request.keys[j].1, kv_head];
            let scale = scales.as_ref().map_or(1.0, |scales| element(scales, &at));
            let parts = caches.into_iter().flatten().flat_map(|cache| read_row(cache, config, at));
            Vec::from_iter(parts.map(|x| x * scale))
        };
        match request.kept.get(j * config.kv_heads + kv_head) {
            Some(kept) => kept[what as usize].get_or_init(read).into(),
            None => read().into(),
        }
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

    /// Windows and chunks go by position, and all else by `place`.
    fn is_visible(&self, pair: Pair, place: Pair) -> bool {
        let Self { config, operands, .. } = self;
        let distance = i128::from(pair.position - pair.key);
        let chunk = |position: i64| config.chunk.map(|size| i128::from(position).div_euclid(size as i128));
        (place.key <= place.position
            || !config.causal
            || share_a_span(&self.batch, place.request, [place.position, place.key]))
            && chunk(pair.position) == chunk(pair.key)
            && config.window_left.is_none_or(|left| distance <= left as i128)
            && config.window_right.is_none_or(|right| -distance <= right as i128)
            && operands.mask.as_ref().is_none_or(|mask| broadcast(mask, place) != 0.0)
            && self.shows(place.token, place.key - (place.position - place.query as i64))
    }

    /// The terms that are added to a score, unless one of them hides its key.
    fn biases(&self, pair: Pair, place: Pair) -> Option<[f64; 4]> {
        let Operands { bias, relative_bias, distance_bias, alibi_slopes, .. } = &self.operands;
        let distance = pair.position - pair.key;
        let relative = relative_bias.as_ref().and_then(|table| {
            let distance =
                usize::try_from(distance).ok().filter(|d| *d < table.shape[table.shape.len() - 1])?;
            Some(element(table, &[Self::row_index(table, 1, pair.token, pair.head), vec![distance]].concat()))
        });
        let shared = distance_bias.as_ref().map(|table| {
            let extent = table.shape[1] as i64 / 2;
            element(table, &[pair.head, (extent - distance.clamp(-extent, extent)) as usize])
        });
        let alibi = alibi_slopes
            .as_ref()
            .map(|slopes| -by_head(slopes, pair.request, pair.head) * distance.abs() as f64);
        let terms = [relative, shared, bias.as_ref().map(|bias| broadcast(bias, place)), alibi]
            .map(Option::unwrap_or_default);
        (!terms[..3].iter().any(|bias| *bias < f64::from(LOWEST_BIAS))).then_some(terms)
    }

    /// The score of a visible key, from the scaled `products` of its elements with the query's.
    fn score(&self, products: impl Iterator<Item = f64>, biases: [f64; 4], pair: Pair) -> Score {
        let (dot, size) =
            products.fold((0.0, 0.0), |(dot, size), product| (dot + product, size + product.abs()));
        let capped = self.config.soft_cap.map(f64::from).map_or(dot, |cap| cap * (dot / cap).tanh());
        let sizes = [capped, biases[0], biases[1], biases[2], biases[3]].map(f64::abs);
        let (all, largest) = (sizes.iter().sum::<f64>(), sizes.into_iter().fold(0.0, f64::max));
        // A sum in f32 is never off by more than its smaller term, so a bias that is alone costs nothing.
        let roundings = (self.config.head_size + 64) as f64 * size + 2.0 * sizes[4];
        let slack = roundings * rounding(DType::F32)
            + size * self.product_rounding
            + 4.0 * (all * rounding(DType::F32)).min(all - largest);

        let exact = capped + biases.iter().sum::<f64>();
        let Some(custom) = self.custom else { return Score { exact, slack } };
        let [least, exact, most] = [exact - slack, exact, exact + slack].map(|score| custom(score, pair));
        Score { exact, slack: (most - least).abs() + 8.0 * rounding(DType::F32) * (all + exact.abs() + 1.0) }
    }

    /// The keys that a token visits: those of its list, as often as they are there, or else all.
    fn visited(&self, request: &Request, token: usize, kv_head: usize) -> Vec<usize> {
        let (Some(lists), Some(sparsity), false) =
            (&self.operands.key_lists, self.config.sparsity, request.keys.is_empty())
        else {
            return (0..request.keys.len()).collect();
        };
        let mut at = match (sparsity.queries, lists.shape.len()) {
            (1, 2) => vec![token],
            (1, _) => Self::row_index(lists, 1, token, kv_head),
            (queries, _) => vec![request.number, (token - request.tokens.start) / queries, kv_head],
        };
        at.iter_mut().zip(&lists.shape).filter(|axis| *axis.1 == 1).for_each(|axis| *axis.0 = 0);
        let len =
            self.operands.key_list_lens.as_ref().map_or(sparsity.entries, |lens| element(lens, &at) as usize);
        let blocks =
            last_axis(lists, &at).take(len).filter(|entry| *entry >= 0.0).map(|entry| entry as usize);
        blocks
            .flat_map(|block| block * sparsity.keys..request.keys.len().min((block + 1) * sparsity.keys))
            .collect()
    }

    fn row(&self, request: &Request, token: usize, head: usize) -> Row {
        let (Self { config, batch, operands, .. }, Request { number, tokens, keys, lags, .. }) =
            (self, request);
        let kv_head = head / (config.heads / config.kv_heads);
        let (query, first) = (token - tokens.start, first_position(batch, *number, keys.len()));
        let position_of =
            |place: i64| place - usize::try_from(place - first).ok().and_then(|d| lags.get(d)).unwrap_or(&0);
        let parts = [&operands.q].into_iter().chain(&operands.q_rope);
        let q: Vec<_> =
            parts.flat_map(|part| last_axis(part, &Self::row_index(part, 1, token, head))).collect();
        let [q_scale, k_scale, v_scale] = [&operands.q_scale, &operands.k_scale, operands.value_scale()]
            .map(|scale| f64::from(scale_of(scale, *number, kv_head)));
        let scale = f64::from(config.scale) * q_scale * k_scale;

        let score = |j: usize| {
            let (position, key) = (first + query as i64, key_position(batch, *number, j as i64));
            let place = Pair { request: *number, head, token, query, position, key };
            let pair = Pair { position: position_of(position), key: position_of(key), ..place };
            match self.is_visible(pair, place).then(|| self.biases(pair, place)).flatten() {
                Some(biases) => {
                    let k = self.stored(request, Stored::Key, j, kv_head);
                    self.score(k.iter().zip(&q).map(|(k, q)| scale * k * q), biases, pair)
                }
                None => f64::NEG_INFINITY.into(),
            }
        };
        let visited = self.visited(request, token, kv_head);
        let scores = Vec::from_iter(visited.iter().copied().map(score));
        // A weight that carries its token's scale is faint beside the largest such one.
        let scales = if operands.v.is_some() { &operands.v_token_scales } else { &operands.k_token_scales };
        let visible = visited
            .iter()
            .map(|j| &keys[*j])
            .zip(&scores)
            .filter(|(_, score)| score.exact > f64::NEG_INFINITY);
        let scale_sizes = visible.flat_map(|((page, slot), _)| {
            scales.iter().map(|scales| element(scales, &[*page, *slot, kv_head]).abs())
        });
        let faintest = 0.5f64.powi(38)
            * scale_sizes.fold(0.0, f64::max)
            * f64::from(config.stored_value_type().largest());
        let mut row =
            self.softmax(scores, head, |n| self.stored(request, Stored::Value, visited[n], kv_head));
        // Products of less than this may count as zero.
        let least =
            (0.5f64.powi(100) * v_scale.abs().max(1.0) + faintest * v_scale.abs()) * visited.len() as f64;
        for (out, slack) in row.out.iter_mut().zip(&mut row.out_slack) {
            (*out, *slack) = (*out * v_scale, *slack * v_scale.abs() + least);
        }
        row
    }

    /// Over these keys and the head's sink, which has no value.
    fn softmax<'v>(
        &self,
        mut scores: Vec<Score>,
        head: usize,
        value: impl Fn(usize) -> Cow<'v, [f64]>,
    ) -> Row {
        let (config, keys) = (self.config, scores.len());
        let sink = self.operands.sinks.as_ref().map(|sinks| element(sinks, &[head]));
        scores.extend(sink.map(|sink| Score::from(sink.clamp(f64::NEG_INFINITY, 1e300))));
        let in_product = [config.query_type]
            .into_iter()
            .chain(config.cache_types())
            .filter(|dtype| config.values_in_keys || *dtype == DType::F32);
        let widest = in_product.chain([config.stored_value_type()]).find(|dtype| dtype.bytes() > 1);
        let weights = if config.fp8_products { DType::E4M3 } else { widest.unwrap_or(DType::F16) };
        let value = |j| if j < keys { value(j) } else { Cow::default() };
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
            let padding = |head| self.softmax(Vec::new(), head, |_| Cow::default());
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
