//! Exhaustive twins of the enums that may gain variants, for attn's own crates.
//!
//! A match on a public enum needs a wildcard arm outside this crate, which would hide a variant that a back end has not
//! learnt. A match on its twin does not compile until it has.

use crate::Tensor;

#[derive(Debug)]
pub enum Queries<'a, B> {
    Uniform { len: usize },
    Ragged { indptr: &'a Tensor<B>, tokens: usize },
}

#[derive(Debug)]
pub enum Keys<'a, B> {
    Dense { len: usize },
    Rows { capacity: usize, lens: &'a Tensor<B>, rows: Option<&'a Tensor<B>> },
    Packed { indptr: &'a Tensor<B>, tokens: usize, lens: Option<&'a Tensor<B>> },
    Table { table: &'a Tensor<B>, lens: &'a Tensor<B>, rows: Option<&'a Tensor<B>> },
    Csr { indptr: &'a Tensor<B>, indices: &'a Tensor<B>, last_page_lens: Option<&'a Tensor<B>> },
    Slots,
}

impl<B> crate::Queries<B> {
    #[doc(hidden)]
    pub fn lower(&self) -> Queries<'_, B> {
        match self {
            Self::Uniform { len } => Queries::Uniform { len: *len },
            Self::Ragged { indptr, tokens } => Queries::Ragged { indptr, tokens: *tokens },
        }
    }
}

impl<B> crate::Keys<B> {
    #[doc(hidden)]
    pub fn lower(&self) -> Keys<'_, B> {
        match self {
            Self::Dense { len } => Keys::Dense { len: *len },
            Self::Slots => Keys::Slots,
            Self::Rows { capacity, lens, rows } => {
                Keys::Rows { capacity: *capacity, lens, rows: rows.as_ref() }
            }
            Self::Packed { indptr, tokens, lens } => {
                Keys::Packed { indptr, tokens: *tokens, lens: lens.as_ref() }
            }
            Self::Table { table, lens, rows } => Keys::Table { table, lens, rows: rows.as_ref() },
            Self::Csr { indptr, indices, last_page_lens } => {
                Keys::Csr { indptr, indices, last_page_lens: last_page_lens.as_ref() }
            }
        }
    }
}
