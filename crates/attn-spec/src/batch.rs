use crate::error::{require, require_at_most};
use crate::limits::{MAX_KEY_STRIDE, MAX_ROWS, MAX_SPANS};
use crate::sparse::require_no_positions;
use crate::{CacheLayout, Config, DType, MAX_FIRST_SLOT, MAX_LENGTH, Named, Offset, Result, Tensor};

/// Which query tokens belong to which request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Queries<B> {
    /// Every request has `len` tokens.
    Uniform {
        /// Tokens a request.
        len: usize,
    },
    /// Request `r` owns tokens `indptr[r] .. indptr[r + 1]`. Tokens that no request owns are padding.
    Ragged {
        /// `[requests + 1]`, rising.
        indptr: Tensor<B>,
        /// The tokens that the query tensor holds, padding included.
        tokens: usize,
    },
}

/// Where each request's keys lie. Index tensors are i32 or i64.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Keys<B> {
    /// K and V are `[requests, len, kv_heads, size]`.
    Dense {
        /// Keys a request.
        len: usize,
    },
    /// K and V are `[rows, capacity, kv_heads, size]`, and each request fills the start of a row.
    Rows {
        /// Slots in a row.
        capacity: usize,
        /// `[requests]` key counts.
        lens: Tensor<B>,
        /// `[requests]`: each request's row, if that is not row `r`.
        rows: Option<Tensor<B>>,
    },
    /// K and V are `[tokens, kv_heads, size]`, and request `r` owns tokens `indptr[r] .. indptr[r + 1]`.
    Packed {
        /// `[requests + 1]`, rising.
        indptr: Tensor<B>,
        /// The tokens that K and V hold.
        tokens: usize,
        /// `[requests]`: how many of its tokens each request uses, if not all.
        lens: Option<Tensor<B>>,
    },
    /// Key `j` of request `r` is in page `table[r, j / page_size]`.
    Table {
        /// `[requests, max_pages]` page ids: a block table, or a token table when pages hold one token.
        table: Tensor<B>,
        /// `[requests]` key counts.
        lens: Tensor<B>,
        /// `[requests]`: the table's row for each request, if that is not row `r`.
        rows: Option<Tensor<B>>,
    },
    /// Request `r` owns the pages `indices[indptr[r] .. indptr[r + 1]]`.
    Csr {
        /// `[requests + 1]`, rising.
        indptr: Tensor<B>,
        /// Page ids.
        indices: Tensor<B>,
        /// `[requests]`: the keys in each request's last page, if that page may be partly full.
        last_page_lens: Option<Tensor<B>>,
    },
    /// With [`Config::sparsity`]: key `j` of every request is token `j % page_size` of page `j / page_size`, so that lists
    /// name slots. Those have no positions, which rules out causality, windows, masks, biases and score functions.
    Slots,
}

impl<B> Keys<B> {
    /// The most keys that a request can have, by the shapes alone.
    #[doc(hidden)]
    pub fn capacity(&self, page_size: usize) -> usize {
        let pages = match self {
            Self::Dense { len } | Self::Rows { capacity: len, .. } | Self::Packed { tokens: len, .. } => {
                return *len;
            }
            Self::Table { table, .. } => table.shape[1],
            Self::Csr { indices, .. } => indices.len(),
            Self::Slots => MAX_LENGTH,
        };
        pages.saturating_mul(page_size).min(MAX_LENGTH)
    }

    /// The page ids and their name, if the keys are paged.
    #[doc(hidden)]
    pub fn page_ids(&self) -> Option<Named<'_, B>> {
        match self {
            Self::Table { table, .. } => Some(("page table", table)),
            Self::Csr { indices, .. } => Some(("page indices", indices)),
            Self::Dense { .. } | Self::Rows { .. } | Self::Packed { .. } | Self::Slots => None,
        }
    }

    /// Whether they lie in pages of the config's size.
    #[doc(hidden)]
    pub fn is_paged(&self) -> bool {
        matches!(self, Self::Table { .. } | Self::Csr { .. } | Self::Slots)
    }

    /// The list that every request needs an entry of, and one that may add to it.
    #[doc(hidden)]
    pub fn lists(&self) -> [(&'static str, Option<&Tensor<B>>); 2] {
        match self {
            Self::Dense { .. } | Self::Slots => [("", None); 2],
            Self::Rows { lens, rows, .. } => [("key lengths", Some(lens)), ("cache rows", rows.as_ref())],
            Self::Packed { indptr, lens, .. } => {
                [("key indptr", Some(indptr)), ("key lengths", lens.as_ref())]
            }
            Self::Table { lens, rows, .. } => [("key lengths", Some(lens)), ("table rows", rows.as_ref())],
            Self::Csr { indptr, last_page_lens, .. } => {
                [("key indptr", Some(indptr)), ("last page lengths", last_page_lens.as_ref())]
            }
        }
    }
}

/// The requests of one step: the same for every layer.
///
/// ```
/// use attn_spec::{Batch, DType, Queries, Tensor};
///
/// # let (starts, table, lens) = ((), (), ());
/// let indices = |buffer, shape: &[usize]| Tensor::new(buffer, DType::I32, shape);
/// // Three requests bring 40 tokens between them, and have up to 8 pages each.
/// let queries = Queries::Ragged { indptr: indices(starts, &[4]), tokens: 40 };
/// let batch = Batch::paged(queries, indices(table, &[3, 8]), indices(lens, &[3]));
/// assert_eq!((batch.requests, batch.tokens()), (3, 40));
/// ```
///
/// A new option comes as a field with a `with_` method, and a new form of [`Queries`] or [`Keys`] as a variant. The
/// variants that are there keep their fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch<B> {
    /// How many requests there are.
    pub requests: usize,
    /// Their queries.
    pub queries: Queries<B>,
    /// `[requests]`: how many of its tokens each request uses, if not all. The rest are padding.
    pub query_lens: Option<Tensor<B>>,
    /// Their keys.
    pub keys: Keys<B>,
    /// `[requests]`: how many of each request's first slots are padding. Its length counts them, but they are not keys.
    pub first_slots: Option<Tensor<B>>,
    /// The position of each request's first query, if the last is not at that of the last key.
    pub causal_offset: Option<Offset<B>>,
    /// The position of each request's first key: 0, unless the keys are a later part of their sequence.
    pub key_offset: Offset<B>,
    /// The positions from one key to the next: 1, unless the keys are one of several interleaved shards.
    pub key_stride: usize,
    /// `[requests, count, 2]`: the start and the end of ranges of positions, inside each of which causality does not hold.
    /// One that ends at or before its start is empty.
    pub spans: Option<Tensor<B>>,
}

impl<B> Batch<B> {
    /// A batch whose queries are the last tokens of their requests.
    pub fn new(requests: usize, queries: Queries<B>, keys: Keys<B>) -> Self {
        Self {
            requests,
            queries,
            query_lens: None,
            keys,
            first_slots: None,
            causal_offset: None,
            key_offset: 0.into(),
            key_stride: 1,
            spans: None,
        }
    }

    /// `requests` of `query_len` queries and `key_len` dense keys each.
    pub fn dense(requests: usize, query_len: usize, key_len: usize) -> Self {
        Self::new(requests, Queries::Uniform { len: query_len }, Keys::Dense { len: key_len })
    }

    /// A request for each of `lens`, whose keys lie in the pages of its row of `table`: see [`Keys::Table`].
    pub fn paged(queries: Queries<B>, table: Tensor<B>, lens: Tensor<B>) -> Self {
        Self::new(lens.len(), queries, Keys::Table { table, lens, rows: None })
    }

    /// Whole sequences, one after another: request `r` has the queries and the keys `indptr[r] .. indptr[r + 1]` of `tokens`.
    pub fn packed(indptr: Tensor<B>, tokens: usize) -> Self
    where
        B: Clone,
    {
        let queries = Queries::Ragged { indptr: indptr.clone(), tokens };
        Self::new(indptr.len().saturating_sub(1), queries, Keys::Packed { indptr, tokens, lens: None })
    }

    /// Sets [`Self::query_lens`].
    pub fn with_query_lens(self, lens: Tensor<B>) -> Self {
        Self { query_lens: Some(lens), ..self }
    }

    /// Sets [`Self::first_slots`].
    pub fn with_first_slots(self, slots: Tensor<B>) -> Self {
        Self { first_slots: Some(slots), ..self }
    }

    /// Sets [`Self::spans`].
    pub fn with_spans(self, spans: Tensor<B>) -> Self {
        Self { spans: Some(spans), ..self }
    }

    /// Puts key `j` of a request at position `j * stride + key_offset`.
    pub fn with_key_stride(self, key_stride: usize) -> Self {
        Self { key_stride, ..self }
    }

    /// Puts query `i` of a request at position `i + offset`.
    pub fn with_causal_offset(self, offset: impl Into<Offset<B>>) -> Self {
        Self { causal_offset: Some(offset.into()), ..self }
    }

    /// Puts key `j` of a request at position `j + offset`. Unless these are a sequence's last keys, give
    /// the queries' positions too.
    pub fn with_key_offset(self, offset: impl Into<Offset<B>>) -> Self {
        Self { key_offset: offset.into(), ..self }
    }

    /// The query tokens in all, padding included.
    pub fn tokens(&self) -> usize {
        match self.queries {
            Queries::Uniform { len } => self.requests.saturating_mul(len),
            Queries::Ragged { tokens, .. } => tokens,
        }
    }

    /// Every tensor.
    #[doc(hidden)]
    pub fn tensors(&self) -> impl Iterator<Item = Named<'_, B>> {
        let indptr = if let Queries::Ragged { indptr, .. } = &self.queries { Some(indptr) } else { None };
        let others = [
            ("query indptr", indptr),
            ("query_lens", self.query_lens.as_ref()),
            ("first_slots", self.first_slots.as_ref()),
            ("causal_offset", self.causal_offset.as_ref().and_then(Offset::device)),
            ("key_offset", self.key_offset.device()),
            ("spans", self.spans.as_ref()),
        ];
        let lists = self.keys.lists().into_iter().chain(others);
        self.keys.page_ids().into_iter().chain(lists.filter_map(|(name, tensor)| Some((name, tensor?))))
    }

    /// The (pages, slots in each) that a cache must have, where paged ones have `page_size`.
    pub(crate) fn cache_axes(&self, page_size: Option<usize>) -> [Option<usize>; 2] {
        match &self.keys {
            Keys::Dense { len } => [Some(self.requests), Some(*len)],
            Keys::Rows { capacity, rows, .. } => [rows.is_none().then_some(self.requests), Some(*capacity)],
            Keys::Packed { tokens, .. } => [Some(1), Some(*tokens)],
            Keys::Table { .. } | Keys::Csr { .. } | Keys::Slots => [None, page_size],
        }
    }

    /// The same batch in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Batch<C> {
        self.map_tensors(|tensor| tensor.map(&buffer))
    }

    /// The same, where views change too.
    #[doc(hidden)]
    pub fn map_tensors<'a, C>(&'a self, moved: impl Fn(&'a Tensor<B>) -> Tensor<C>) -> Batch<C> {
        let moved = &moved;
        let queries = match &self.queries {
            Queries::Uniform { len } => Queries::Uniform { len: *len },
            Queries::Ragged { indptr, tokens } => Queries::Ragged { indptr: moved(indptr), tokens: *tokens },
        };
        let keys = match &self.keys {
            Keys::Dense { len } => Keys::Dense { len: *len },
            Keys::Slots => Keys::Slots,
            Keys::Rows { capacity, lens, rows } => {
                Keys::Rows { capacity: *capacity, lens: moved(lens), rows: rows.as_ref().map(moved) }
            }
            Keys::Packed { indptr, tokens, lens } => {
                Keys::Packed { indptr: moved(indptr), tokens: *tokens, lens: lens.as_ref().map(moved) }
            }
            Keys::Table { table, lens, rows } => {
                Keys::Table { table: moved(table), lens: moved(lens), rows: rows.as_ref().map(moved) }
            }
            Keys::Csr { indptr, indices, last_page_lens } => Keys::Csr {
                indptr: moved(indptr),
                indices: moved(indices),
                last_page_lens: last_page_lens.as_ref().map(moved),
            },
        };
        let causal_offset = self.causal_offset.as_ref().map(|offset| offset.map_tensor(moved));
        Batch {
            requests: self.requests,
            queries,
            query_lens: self.query_lens.as_ref().map(moved),
            keys,
            first_slots: self.first_slots.as_ref().map(moved),
            causal_offset,
            key_offset: self.key_offset.map_tensor(moved),
            key_stride: self.key_stride,
            spans: self.spans.as_ref().map(moved),
        }
    }

    /// Checks types, shapes and limits, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, config: &Config, bytes: impl Fn(&B) -> usize) -> Result<()> {
        self.check_for(config.heads, config.cache_layout, bytes)?;
        self.check_slots(config)
    }

    pub(crate) fn check_for(
        &self,
        heads: usize,
        layout: CacheLayout,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        require_at_most("requests", self.requests, MAX_LENGTH)?;
        require_at_most("query tokens", self.tokens(), MAX_LENGTH.min(MAX_ROWS / heads.max(1)))?;
        if let Some(offset) = &self.causal_offset {
            offset.check("causal_offset", -(MAX_LENGTH as i64), self.requests, &bytes)?;
        }
        self.key_offset.check("key_offset", 0, self.requests, &bytes)?;
        let (stride, accepted) = (self.key_stride, format_args!("1 to {MAX_KEY_STRIDE}"));
        require((1..=MAX_KEY_STRIDE).contains(&stride), "key_stride", stride, accepted)?;

        let index = |(name, tensor): (&str, Option<&Tensor<B>>), shape: &[Option<usize>]| {
            tensor.map_or(Ok(()), |tensor| tensor.check(name, DType::INDICES, shape, &bytes))
        };
        let (each, bounds) = (Some(self.requests), Some(self.requests + 1));
        match &self.queries {
            Queries::Uniform { len } => require_at_most("query length", *len, MAX_LENGTH)?,
            Queries::Ragged { indptr, .. } => index(("query indptr", Some(indptr)), &[bounds])?,
        }
        index(("query_lens", self.query_lens.as_ref()), &[each])?;
        index(("first_slots", self.first_slots.as_ref()), &[each])?;
        index(("spans", self.spans.as_ref()), &[each, None, Some(2)])?;
        require_at_most(
            "spans of a request",
            self.spans.as_ref().map_or(0, |spans| spans.shape[1]),
            MAX_SPANS,
        )?;

        let suits = layout != CacheLayout::Shuffled || self.keys.is_paged();
        require(suits, "keys", "dense ones", "paged ones, as the layout is shuffled")?;
        match &self.keys {
            Keys::Dense { len } => require_at_most("key length", *len, MAX_LENGTH / stride)?,
            Keys::Rows { capacity, .. } => require_at_most("capacity", *capacity, MAX_LENGTH)?,
            Keys::Packed { tokens, .. } => require_at_most("packed keys", *tokens, MAX_FIRST_SLOT)?,
            Keys::Table { table, rows, .. } => {
                index(("page table", Some(table)), &[each.filter(|_| rows.is_none()), None])?
            }
            Keys::Csr { indices, .. } => index(("page indices", Some(indices)), &[None])?,
            Keys::Slots => {}
        }
        let [main, extra] = self.keys.lists();
        index(
            main,
            &[if matches!(self.keys, Keys::Packed { .. } | Keys::Csr { .. }) { bounds } else { each }],
        )?;
        index(extra, &[each])
    }
}

impl<B> Batch<B> {
    fn check_slots(&self, config: &Config) -> Result<()> {
        if !matches!(self.keys, Keys::Slots) {
            return Ok(());
        }
        require(config.sparsity.is_some(), "keys", "slots", "others, as the config has no sparsity")?;
        require_no_positions(&[
            ("causal", config.causal),
            ("window or chunk", config.is_local()),
            ("first_slots", self.first_slots.is_some()),
            ("causal_offset", self.causal_offset.is_some()),
            (
                "key_offset",
                self.key_offset.device().is_some() || self.key_offset.host().is_some_and(|at| at != 0),
            ),
            ("key_stride", self.key_stride != 1),
            ("spans", self.spans.is_some()),
        ])
    }
}
