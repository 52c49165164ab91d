use crate::attention::{Oracle, store};
use crate::number::{element, last_axis};
use crate::softmax::{Row, Score};
use attn_spec::{DType, LseBase, Merge, Result};

/// The buffers of `out` and `lse` as a merge would leave them.
pub fn merge(merge: &Merge<&[u8]>) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
    merge.check(|buffer| buffer.len())?;
    let shape = &merge.out.shape;
    let (heads, size) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let tokens = merge.out.len().checked_div(heads.saturating_mul(size)).unwrap_or(0);
    let nats = if merge.lse_base == LseBase::Two { std::f64::consts::LN_2 } else { 1.0 };
    let row = |token, head| {
        let at = Oracle::row_index(&merge.out, 1, token, head);
        // Other libraries mark an empty part with plus infinity.
        let score = |lse: f64| Score::from(if lse.is_infinite() { f64::NEG_INFINITY } else { lse * nats });
        let scores: Vec<_> = merge.parts.iter().map(|part| score(element(&part.lse, &at))).collect();
        Row::softmax(
            &scores,
            |part| Vec::from_iter(last_axis(&merge.parts[part].out, &at)),
            size,
            merge.lse_base,
            DType::F32,
            0.0,
        )
    };
    let rows = (0..tokens).map(|token| (0..heads).map(|head| row(token, head)).collect());
    Ok(store(rows, &merge.out, merge.lse.as_ref()))
}
