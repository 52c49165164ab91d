//! Lists of the keys that queries visit.

use crate::error::require;
use crate::{Batch, Config, DType, Keys, MAX_LENGTH, Mistake, Operands, Queries, Result, Tensor};

/// The shape of [`Operands::key_lists`]. Entry `e` of a list stands for the keys `e * keys .. (e + 1) * keys` of its request.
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
fn require_no_positions(options: &[(&str, bool)]) -> Result<()> {
    let refuse =
        |(name, is_given): &(&str, bool)| require(!is_given, name, "one", "none, as keys are listed by slot");
    options.iter().try_for_each(refuse)
}

impl<B> Batch<B> {
    pub(crate) fn check_slots(&self, config: &Config) -> Result<()> {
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

impl<B> Operands<B> {
    pub(crate) fn check_lists<C>(
        &self,
        config: &Config,
        batch: &Batch<C>,
        bytes: impl Fn(&B) -> usize,
    ) -> Result<()> {
        let (Some(lists), Some(Sparsity { entries, queries, .. })) = (&self.key_lists, config.sparsity)
        else {
            require(
                config.sparsity.is_none(),
                "key_lists",
                "none",
                "a tensor, as the config has a sparsity",
            )?;
            let is_given = self.key_lists.is_some() || self.key_list_lens.is_some();
            return require(!is_given, "key_lists", "a tensor", "none, as the config has no sparsity");
        };
        let heads = lists.one_or(lists.shape.len().saturating_sub(2), config.kv_heads);
        let uniform = if let Queries::Uniform { len } = batch.queries { Some(len) } else { None };
        let leading = match (queries, lists.shape.len(), uniform) {
            (1, 2, _) => vec![Some(batch.tokens())],
            (1, 4, Some(len)) => vec![Some(batch.requests), Some(len), heads],
            (1, ..) => vec![Some(batch.tokens()), heads],
            _ => vec![lists.one_or(0, batch.requests), None, heads],
        };
        lists.check("key_lists", DType::INDICES, &[&leading[..], &[Some(entries)]].concat(), &bytes)?;
        if let Some(lens) = &self.key_list_lens {
            let shape = Vec::from_iter(lists.shape[..leading.len()].iter().copied().map(Some));
            lens.check("key_list_lens", DType::INDICES, &shape, &bytes)?;
        }
        if queries > 1 {
            require_lists(
                lists,
                uniform.filter(|_| batch.query_lens.is_none()).unwrap_or(1).min(batch.tokens()),
                queries,
            )?;
        }
        if !matches!(batch.keys, Keys::Slots) {
            return Ok(());
        }
        require_no_positions(&[
            ("mask", self.mask.is_some()),
            ("tree_mask", self.tree_mask.is_some()),
            ("bias", self.bias.is_some()),
            ("relative_bias", self.relative_bias.is_some()),
            ("distance_bias", self.distance_bias.is_some()),
            ("alibi_slopes", self.alibi_slopes.is_some()),
        ])
    }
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
