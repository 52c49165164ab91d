use crate::error::{require, require_at_most};
use crate::limits::MAX_ROWS;
use crate::{CacheLayout, Config, DType, MAX_LENGTH, Named, Offset, Result, Tensor};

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
}

impl<B> Keys<B> {
    /// The most keys that a request can have, by the shapes alone.
    #[doc(hidden)]
    pub fn capacity(&self, page_size: usize) -> usize {
        let pages = match self {
            Self::Dense { len } => return *len,
            Self::Table { table, .. } => table.shape[1],
            Self::Csr { indices, .. } => indices.len(),
        };
        pages.saturating_mul(page_size).min(MAX_LENGTH)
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
    /// Their keys.
    pub keys: Keys<B>,
    /// The position of each request's first query, if that is not `key_offset + kv_len - q_len`.
    pub causal_offset: Option<Offset<B>>,
    /// The position of each request's first key: 0, unless the keys are a later part of their sequence.
    pub key_offset: Offset<B>,
}

impl<B> Batch<B> {
    /// A batch whose queries are the last tokens of their requests.
    pub fn new(requests: usize, queries: Queries<B>, keys: Keys<B>) -> Self {
        Self { requests, queries, keys, causal_offset: None, key_offset: 0.into() }
    }

    /// `requests` of `query_len` queries and `key_len` dense keys each.
    pub fn dense(requests: usize, query_len: usize, key_len: usize) -> Self {
        Self::new(requests, Queries::Uniform { len: query_len }, Keys::Dense { len: key_len })
    }

    /// A request for each of `lens`, whose keys lie in the pages of its row of `table`: see [`Keys::Table`].
    pub fn paged(queries: Queries<B>, table: Tensor<B>, lens: Tensor<B>) -> Self {
        Self::new(lens.len(), queries, Keys::Table { table, lens, rows: None })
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
        let keys = match &self.keys {
            Keys::Dense { .. } => [("", None); 3],
            Keys::Table { table, lens, rows } => {
                [("page table", Some(table)), ("key lengths", Some(lens)), ("table rows", rows.as_ref())]
            }
            Keys::Csr { indptr, indices, last_page_lens } => [
                ("key indptr", Some(indptr)),
                ("page indices", Some(indices)),
                ("last page lengths", last_page_lens.as_ref()),
            ],
        };
        let others = [
            ("query indptr", indptr),
            ("causal_offset", self.causal_offset.as_ref().and_then(Offset::device)),
            ("key_offset", self.key_offset.device()),
        ];
        keys.into_iter().chain(others).filter_map(|(name, tensor)| Some((name, tensor?)))
    }

    /// The same batch in other buffers.
    pub fn map<'a, C>(&'a self, buffer: impl Fn(&'a B) -> C) -> Batch<C> {
        let moved = |tensor: &'a Tensor<B>| tensor.map(&buffer);
        let queries = match &self.queries {
            Queries::Uniform { len } => Queries::Uniform { len: *len },
            Queries::Ragged { indptr, tokens } => Queries::Ragged { indptr: moved(indptr), tokens: *tokens },
        };
        let keys = match &self.keys {
            Keys::Dense { len } => Keys::Dense { len: *len },
            Keys::Table { table, lens, rows } => {
                Keys::Table { table: moved(table), lens: moved(lens), rows: rows.as_ref().map(moved) }
            }
            Keys::Csr { indptr, indices, last_page_lens } => Keys::Csr {
                indptr: moved(indptr),
                indices: moved(indices),
                last_page_lens: last_page_lens.as_ref().map(moved),
            },
        };
        let causal_offset = self.causal_offset.as_ref().map(|offset| offset.map(&buffer));
        Batch {
            requests: self.requests,
            queries,
            keys,
            causal_offset,
            key_offset: self.key_offset.map(&buffer),
        }
    }

    /// Checks types, shapes and limits, reading no element. `bytes` gives a buffer's size.
    #[doc(hidden)]
    pub fn check(&self, config: &Config, bytes: impl Fn(&B) -> usize) -> Result<()> {
        require_at_most("requests", self.requests, MAX_LENGTH)?;
        require_at_most("query tokens", self.tokens(), MAX_LENGTH.min(MAX_ROWS / config.heads.max(1)))?;
        if let Some(offset) = &self.causal_offset {
            offset.check("causal_offset", -(MAX_LENGTH as i64), self.requests, &bytes)?;
        }
        self.key_offset.check("key_offset", 0, self.requests, &bytes)?;

        let index = |name, tensor: &Tensor<B>, shape: &[Option<usize>]| {
            tensor.check(name, DType::INDICES, shape, &bytes)
        };
        let (each, bounds) = (Some(self.requests), Some(self.requests + 1));
        match &self.queries {
            Queries::Uniform { len } => require_at_most("query length", *len, MAX_LENGTH)?,
            Queries::Ragged { indptr, .. } => index("query indptr", indptr, &[bounds])?,
        }
        match &self.keys {
            Keys::Dense { len } => {
                let plain = config.cache_layout == CacheLayout::Plain;
                require(plain, "keys", "dense ones", "paged ones, as the layout is shuffled")?;
                require_at_most("key length", *len, MAX_LENGTH)
            }
            Keys::Table { table, lens, rows } => {
                index("page table", table, &[each.filter(|_| rows.is_none()), None])?;
                index("key lengths", lens, &[each])?;
                rows.as_ref().map_or(Ok(()), |rows| index("table rows", rows, &[each]))
            }
            Keys::Csr { indptr, indices, last_page_lens } => {
                index("key indptr", indptr, &[bounds])?;
                index("page indices", indices, &[None])?;
                last_page_lens.as_ref().map_or(Ok(()), |lens| index("last page lengths", lens, &[each]))
            }
        }
    }
}
