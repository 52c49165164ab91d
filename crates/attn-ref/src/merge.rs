use crate::attention::{Row, store};
use crate::number::{element, last_axis};
use attn_spec::{LseBase, Merge, Result};

/// The buffers of `out` and `lse` as a merge would leave them.
pub fn merge(merge: &Merge<&[u8]>) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
    merge.check(|buffer| buffer.len())?;
    let shape = &merge.out.shape;
    let (heads, size) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let tokens = merge.out.len().checked_div(heads * size).unwrap_or(0);
    let nats = if merge.lse_base == LseBase::Two { std::f64::consts::LN_2 } else { 1.0 };
    let row = |token, head| {
        let at = crate::Oracle::row_index(&merge.out, 1, token, head);
        let scores: Vec<_> = merge.parts.iter().map(|part| element(&part.lse, &at) * nats).collect();
        Row::softmax(&scores, |part| last_axis(&merge.parts[part].out, &at).collect(), size, merge.lse_base)
    };
    let rows = (0..tokens).map(|token| (0..heads).map(|head| row(token, head)).collect());
    Ok(store(rows.collect(), &merge.out, merge.lse.as_ref()))
}
