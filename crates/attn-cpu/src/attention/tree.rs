//! Tree masks: which drafts a token sees.

use crate::slice::{Host, along, token_byte_at};

/// The drafts that a token's words have a bit for.
pub fn width(tree: &Host) -> usize {
    tree.shape[tree.shape.len() - 1].saturating_mul(8 * tree.dtype.bytes())
}

/// Whether `token` is blind to a draft that is within the [`width`].
#[inline(always)]
pub fn hides(tree: &Host, token: usize) -> impl Fn(usize) -> bool {
    let (word_at, bits) = (along(tree, token_byte_at(tree, 1, token, [0, 0])), 8 * tree.dtype.bytes());
    move |draft| word_at(draft / bits)[draft % bits / 8] >> (draft % 8) & 1 == 0
}

/// For each of a request's queries, the earlier ones that it is blind to.
pub fn lags(tree: &Host, first_token: usize, q_len: usize) -> Vec<usize> {
    let lag = |query: usize| {
        let hides = hides(tree, first_token + query);
        (0..query.min(width(tree))).filter(|draft| hides(*draft)).count()
    };
    if tree.is_empty() { Vec::new() } else { (0..q_len).map(lag).collect() }
}
