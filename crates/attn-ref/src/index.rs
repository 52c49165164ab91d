//! The indexer and top-k.

use crate::batch::{first_position, key_position, keys, tokens};
use crate::number::{byte_offset, element, encode, last_axis};
use attn_spec::{Index, Result, Tensor, TopK};
use rayon::prelude::*;

type Host<'a> = Tensor<&'a [u8]>;

/// The score of each key that one of the tokens of `request` sees, in a checked call.
pub fn index_token(index: &Index<&[u8]>, request: usize, token: usize) -> Vec<f64> {
    let (Index { batch, q, weights, .. }, (k, scales)) = (index, index.paged());
    let places = keys(batch, request, [k.shape[0], k.shape[1]]);
    let position =
        first_position(batch, request, places.len()) + (token - tokens(batch, request).start) as i64;
    let heads = Vec::from_iter(
        (0..q.shape[1])
            .map(|head| (element(weights, &[token, head]), Vec::from_iter(last_axis(q, &[token, head])))),
    );
    let score = |&(page, slot): &(usize, usize)| {
        let key = Vec::from_iter(last_axis(&k, &[page, slot, 0]));
        let dots =
            heads.iter().map(|(weight, q)| (weight, q.iter().zip(&key).map(|(q, k)| q * k).sum::<f64>()));
        element(&scales, &[page, slot, 0])
            * dots.map(|(weight, dot)| weight * if dot < 0.0 { 0.0 } else { dot }).sum::<f64>()
    };
    let seen = (0..places.len()).take_while(|j| key_position(batch, request, *j as i64) <= position).count();
    places[..seen].par_iter().map(score).collect()
}

/// The best of `scores`, in rising order of their columns.
fn best(scores: &[f64], count: usize) -> Vec<usize> {
    let mut columns = Vec::from_iter((0..scores.len()).filter(|column| scores[*column] != f64::NEG_INFINITY));
    // The sort is stable, so ties keep the order of their columns.
    columns.sort_by(|a, b| {
        scores[*b].partial_cmp(&scores[*a]).unwrap_or(scores[*b].is_nan().cmp(&scores[*a].is_nan()))
    });
    columns.truncate(count);
    columns.sort();
    columns
}

/// The buffer of a tensor once it holds `value(row, column)`.
fn filled(tensor: &Host, value: impl Fn(usize, usize) -> f64) -> Vec<u8> {
    let mut bytes = tensor.buffer.to_vec();
    for (row, column) in (0..tensor.shape[0])
        .flat_map(|row| (0..*tensor.shape.get(1).unwrap_or(&1)).map(move |column| (row, column)))
    {
        encode(
            tensor.dtype,
            value(row, column),
            &mut bytes[byte_offset(tensor, &[row, column][..tensor.shape.len()])..],
        );
    }
    bytes
}

fn list(rows: &[Vec<f64>], lists: &Host, lens: Option<&Host>) -> Vec<Vec<u8>> {
    let chosen = Vec::from_iter(rows.iter().map(|scores| best(scores, lists.shape[1])));
    let entries = filled(lists, |row, n| chosen[row].get(n).map_or(-1.0, |column| *column as f64));
    [entries].into_iter().chain(lens.map(|lens| filled(lens, |row, _| chosen[row].len() as f64))).collect()
}

/// The buffers of the scores, the lists and their lengths, as far as the call has them. Lists go by the scores in f32.
pub fn index(index: &Index<&[u8]>) -> Result<Vec<Vec<u8>>> {
    let mut rows = vec![Vec::new(); index.batch.tokens()];
    for request in index.requests()? {
        for token in tokens(&index.batch, request.number) {
            rows[token] = index_token(index, request.number, token)
                .into_iter()
                .map(|score| f64::from(score as f32))
                .collect();
        }
    }
    let scores = index
        .scores
        .iter()
        .map(|scores| filled(scores, |row, key| *rows[row].get(key).unwrap_or(&f64::NEG_INFINITY)));
    Ok(scores
        .chain(index.lists.iter().flat_map(|lists| list(&rows, lists, index.list_lens.as_ref())))
        .collect())
}

/// The buffers of the lists and of any lengths, as the call would leave them.
pub fn top_k(top_k: &TopK<&[u8]>) -> Result<Vec<Vec<u8>>> {
    top_k.check_on_host()?;
    let TopK { scores, lens, lists, list_lens, .. } = top_k;
    let len = |row| lens.as_ref().map_or(scores.shape[1], |lens| element(lens, &[row]) as usize);
    let rows = Vec::from_iter(
        (0..scores.shape[0])
            .map(|row| Vec::from_iter((0..len(row)).map(|column| element(scores, &[row, column])))),
    );
    Ok(list(&rows, lists, list_lens.as_ref()))
}
