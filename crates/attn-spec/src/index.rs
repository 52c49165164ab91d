//! What chooses the keys of sparse attention: the indexer, and top-k.

use crate::error::{require, require_at_most};
use crate::{Batch, CacheLayout, DType, Keys, MAX_LENGTH, Named, Place, Result, Tensor, require_apart};

const MAX_HEADS: usize = 128;
const MAX_SIZE: usize = 128;
/// The most keys that a request may have room for, if scores are not kept. A few tokens' then fit the workspace.
const MAX_UNKEPT_KEYS: usize = 1 << 24;

/// DeepSeek V3.2's indexer: it scores each key that a query sees under causality, and lists the best.
///
/// `score[i, j] = k_scales[j] * sum over h of weights[i, h] * max(0, dot(q[i, h], k[j]))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Index<B> {
    /// The requests. Any keys but [`Keys::Slots`] serve.
    pub batch: Batch<B>,
    /// `[tokens, heads, size]`, e4m3: up to 128 heads, of a multiple of 16 up to 128.
    pub q: Tensor<B>,
    /// `[tokens, heads]`, f32. They include the queries' scales.
    pub weights: Tensor<B>,
    /// `[pages, page_size, 1, size]`, e4m3. Packed keys may leave out the first axis, here and below.
    pub k: Tensor<B>,
    /// `[pages, page_size, 1]`, f32.
    pub k_scales: Tensor<B>,
    /// Written: `[tokens, columns]`, f32. Column `j` is key `j` of the token's request, or minus infinity if the token does not
    /// see such a key.
    pub scores: Option<Tensor<B>>,
    /// Written: see [`TopK::lists`].
    pub lists: Option<Tensor<B>>,
    /// Written: see [`TopK::list_lens`].
    pub list_lens: Option<Tensor<B>>,
}

impl<B> Index<B> {
    /// It still needs [`Self::with_lists`] or [`Self::with_scores`].
    pub fn new(batch: Batch<B>, q: Tensor<B>, weights: Tensor<B>, k: Tensor<B>, k_scales: Tensor<B>) -> Self {
        Self { batch, q, weights, k, k_scales, scores: None, lists: None, list_lens: None }
    }

    /// Sets [`Self::scores`].
    pub fn with_scores(self, scores: Tensor<B>) -> Self {
        Self { scores: Some(scores), ..self }
    }

    /// Sets [`Self::lists`].
    pub fn with_lists(self, lists: Tensor<B>) -> Self {
        Self { lists: Some(lists), ..self }
    }

    /// Sets [`Self::list_lens`].
    pub fn with_list_lens(self, lens: Tensor<B>) -> Self {
        Self { list_lens: Some(lens), ..self }
    }

    /// The same call in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Index<C> {
        let [q, weights, k, k_scales] =
            [&self.q, &self.weights, &self.k, &self.k_scales].map(|tensor| tensor.map(&buffer));
        let [scores, lists, list_lens] = [&self.scores, &self.lists, &self.list_lens]
            .map(|tensor| tensor.as_ref().map(|tensor| tensor.map(&buffer)));
        Index { batch: self.batch.map(&buffer), q, weights, k, k_scales, scores, lists, list_lens }
    }

    /// Checked keys and scales, with the axis of pages that packed ones may lack.
    #[doc(hidden)]
    pub fn paged(&self) -> (Tensor<B>, Tensor<B>)
    where
        B: Clone,
    {
        let paged = |tensor: &Tensor<B>| {
            if self.k.shape.len() == 3 { tensor.clone().with_axis(0) } else { tensor.clone() }
        };
        (paged(&self.k), paged(&self.k_scales))
    }

    /// The tensors that are written.
    #[doc(hidden)]
    pub fn outputs(&self) -> Vec<Named<'_, B>> {
        let all = [("scores", &self.scores), ("lists", &self.lists), ("list_lens", &self.list_lens)];
        all.into_iter().filter_map(|(name, tensor)| Some((name, tensor.as_ref()?))).collect()
    }

    /// The others.
    #[doc(hidden)]
    pub fn inputs(&self) -> impl Iterator<Item = Named<'_, B>> {
        let own = [("q", &self.q), ("weights", &self.weights), ("k", &self.k), ("k_scales", &self.k_scales)];
        own.into_iter().chain(self.batch.tensors())
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        let (Self { batch, q, k, .. }, tokens) = (self, Some(self.batch.tokens()));
        batch.check_for(MAX_HEADS, CacheLayout::Plain, &bytes)?;
        require(!matches!(batch.keys, Keys::Slots), "keys", "slots", "ones that have positions")?;
        require(batch.spans.is_none(), "spans", "a tensor", "none, as an indexer is causal throughout")?;
        q.check("q", &[DType::E4M3], &[tokens, None, None], &bytes)?;
        let (heads, size) = (q.shape[1], q.shape[2]);
        require((1..=MAX_HEADS).contains(&heads), "heads", heads, format_args!("1 to {MAX_HEADS}"))?;
        let holds = (1..=MAX_SIZE).contains(&size) && size.is_multiple_of(16);
        require(holds, "head_size", size, format_args!("a multiple of 16 up to {MAX_SIZE}"))?;
        self.weights.check("weights", &[DType::F32], &[tokens, Some(heads)], &bytes)?;

        let [pages, page_size] = batch.cache_axes(None);
        let lacks_pages = matches!(batch.keys, Keys::Packed { .. }) && k.shape.len() == 3;
        k.check(
            "k",
            &[DType::E4M3],
            &[pages, page_size, Some(1), Some(size)][usize::from(lacks_pages)..],
            &bytes,
        )?;
        let rows = Vec::from_iter(k.shape[..k.shape.len() - 1].iter().copied().map(Some));
        self.k_scales.check("k_scales", &[DType::F32], &rows, &bytes)?;
        let (least, page_size) = (usize::from(page_size.is_none()), k.shape[k.shape.len() - 3]);
        require(
            (least..=MAX_LENGTH).contains(&page_size),
            "page_size",
            page_size,
            format_args!("{least} to {MAX_LENGTH}"),
        )?;

        match &self.scores {
            Some(scores) => {
                check_scores(scores, tokens, &bytes).and_then(|()| scores.require_disjoint("scores"))?
            }
            None => require_at_most(
                "keys that a request has room for",
                batch.keys.capacity(page_size),
                MAX_UNKEPT_KEYS,
            )?,
        }
        match &self.lists {
            Some(lists) => check_lists(lists, self.list_lens.as_ref(), tokens, bytes),
            None => require(
                self.scores.is_some() && self.list_lens.is_none(),
                "lists",
                "none",
                "a tensor, unless only scores are wanted",
            ),
        }
    }
}

/// The columns of each row's greatest scores. Among equal scores the lower column wins. Minus infinity is never chosen, and NaN
/// counts as the greatest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopK<B> {
    /// `[rows, columns]`, f32.
    pub scores: Tensor<B>,
    /// `[rows]`, i32 or i64: how many of each row's first columns count, if not all.
    pub lens: Option<Tensor<B>>,
    /// Written: `[rows, entries]`, i32. The chosen columns in rising order, and then -1.
    pub lists: Tensor<B>,
    /// Written: `[rows]`, i32. How many were chosen.
    pub list_lens: Option<Tensor<B>>,
}

impl<B> TopK<B> {
    /// Fills `lists`, whose length says how many to choose.
    pub fn new(scores: Tensor<B>, lists: Tensor<B>) -> Self {
        Self { scores, lens: None, lists, list_lens: None }
    }

    /// Sets [`Self::lens`].
    pub fn with_lens(self, lens: Tensor<B>) -> Self {
        Self { lens: Some(lens), ..self }
    }

    /// Sets [`Self::list_lens`].
    pub fn with_list_lens(self, lens: Tensor<B>) -> Self {
        Self { list_lens: Some(lens), ..self }
    }

    /// The same call in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> TopK<C> {
        let [scores, lists] = [&self.scores, &self.lists].map(|tensor| tensor.map(&buffer));
        let [lens, list_lens] =
            [&self.lens, &self.list_lens].map(|tensor| tensor.as_ref().map(|tensor| tensor.map(&buffer)));
        TopK { scores, lens, lists, list_lens }
    }

    /// Checks types and shapes, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, bytes: impl Fn(&B) -> usize) -> Result<()> {
        check_scores(&self.scores, None, &bytes)?;
        let rows = Some(self.scores.shape[0]);
        self.lens.iter().try_for_each(|lens| lens.check("lens", DType::INDICES, &[rows], &bytes))?;
        check_lists(&self.lists, self.list_lens.as_ref(), rows, bytes)
    }

    /// The tensors that are written.
    #[doc(hidden)]
    pub fn outputs(&self) -> Vec<Named<'_, B>> {
        let lens = self.list_lens.iter().map(|lens| ("list_lens", lens));
        [("lists", &self.lists)].into_iter().chain(lens).collect()
    }

    /// Refuses outputs that overlap each other or an input.
    #[doc(hidden)]
    pub fn require_apart(&self, place: impl Fn(&B) -> Option<Place>) -> Result<()> {
        require_apart(
            &self.outputs(),
            [("scores", &self.scores)].into_iter().chain(self.lens.iter().map(|lens| ("lens", lens))),
            place,
        )
    }
}

fn check_scores<B>(scores: &Tensor<B>, rows: Option<usize>, bytes: impl Fn(&B) -> usize) -> Result<()> {
    scores.check("scores", &[DType::F32], &[rows, None], bytes)?;
    require_at_most("rows of scores", scores.shape[0], MAX_LENGTH >> 5)?;
    require_at_most("columns of scores", scores.shape[1], MAX_LENGTH)
}

fn check_lists<B>(
    lists: &Tensor<B>,
    lens: Option<&Tensor<B>>,
    rows: Option<usize>,
    bytes: impl Fn(&B) -> usize,
) -> Result<()> {
    lists.check("lists", &[DType::I32], &[rows, None], &bytes)?;
    require(
        (1..=MAX_LENGTH).contains(&lists.shape[1]),
        "entries of a list",
        lists.shape[1],
        format_args!("1 to {MAX_LENGTH}"),
    )?;
    lists.require_disjoint("lists")?;
    lens.iter().try_for_each(|lens| {
        lens.check("list_lens", &[DType::I32], &[rows], &bytes)
            .and_then(|()| lens.require_disjoint("list_lens"))
    })
}
