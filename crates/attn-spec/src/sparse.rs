//! Lists of the keys that queries visit.

use crate::error::require;
use crate::{MAX_LENGTH, Mistake, Result, Tensor};

/// The shape of [`Operands::key_lists`](crate::Operands::key_lists). Entry `e` of a list stands for the keys
/// `e * keys .. (e + 1) * keys` of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Sparsity {
    /// The entries in a list.
    pub entries: usize,
    /// The consecutive queries of a request that share a list.
    pub queries: usize,
    /// The consecutive keys that an entry stands for.
    pub keys: usize,
}

impl Sparsity {
    /// The keys that a whole list stands for.
    #[doc(hidden)]
    pub fn most_keys(self) -> usize {
        self.entries.saturating_mul(self.keys)
    }

    pub(crate) fn check(self) -> Result<()> {
        for (name, count) in [
            ("sparsity.queries", self.queries),
            ("sparsity.keys", self.keys),
            ("sparsity.entries * keys", self.most_keys()),
        ] {
            require((1..=MAX_LENGTH).contains(&count), name, count, format_args!("1 to {MAX_LENGTH}"))?;
        }
        Ok(())
    }
}

/// Refuses the first of `options` that is given, as slots say nothing of positions.
#[doc(hidden)]
pub fn require_no_positions(options: &[(&str, bool)]) -> Result<()> {
    let refuse =
        |(name, is_given): &(&str, bool)| require(!is_given, name, "one", "none, as keys are listed by slot");
    options.iter().try_for_each(refuse)
}

/// Refuses lists for blocks of `queries` that are too few for a request of `len`.
pub(crate) fn require_lists<B>(lists: &Tensor<B>, len: usize, queries: usize) -> Result<()> {
    let (given, needed) = (format_args!("shape {:?}", lists.shape), len.div_ceil(queries));
    Mistake::Shape.unless(
        lists.shape[1] >= needed,
        "key_lists",
        given,
        format_args!("room for {needed} blocks of queries"),
    )
}
