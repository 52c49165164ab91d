//! A score function from outside the library, and its twin for the reference.

use attn_launch::score::prelude::*;
use attn_ref::number::element;

/// Scales scores by a factor for each token and head, and hides keys at a period for each request. The periods are
/// stored negated, and read both as integers and as numbers.
pub struct Stripes;

#[cube]
impl Score for Stripes {
    const EXTRAS: usize = 2;

    fn score(score: f32, pair: &Pair, extras: &Sequence<View>) -> f32 {
        let factor = 0.75 + 0.25 * extras.index(0usize).get(pair.token, pair.head, 0u32, 0u32);
        let near = 2.0 / extras.index(1usize).get(pair.request, 0u32, 0u32, 0u32);
        score * factor + (pair.query % 3) as f32 * select(pair.key as i32 > pair.position - 5, near, 0.0f32)
    }

    fn is_visible(pair: &Pair, extras: &Sequence<View>) -> bool {
        pair.key % (-extras.index(1usize).get_int(pair.request, 0u32, 0u32, 0u32)) as u32 != 1
    }
}

pub fn stripes(score: f64, pair: attn_ref::Pair, extras: &[attn_launch::Tensor<&[u8]>]) -> f64 {
    let negated_period = element(&extras[1], &[pair.request]);
    if pair.key as u32 % -negated_period as u32 == 1 {
        return f64::NEG_INFINITY;
    }
    let near = if pair.key > pair.position - 5 { 2.0 / negated_period } else { 0.0 };
    score * (0.75 + 0.25 * element(&extras[0], &[pair.token, pair.head])) + (pair.query % 3) as f64 * near
}
