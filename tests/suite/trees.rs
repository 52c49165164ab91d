//! Under a tree mask, a draft's position is its depth.

use crate::devices::On;
use crate::simple::{Simple, ln, one_head};
use attn_launch::{Config, DType};

const PREFIX: usize = 200;

/// A root, and `drafts - 1` children of it that are all alike. Each key of the prefix has its position as its value.
pub fn siblings(config: Config, drafts: usize) -> Simple {
    let mut case = Simple::dense(config, 1, drafts, PREFIX + drafts);
    (0..PREFIX).for_each(|key| case.set_values(&[0, key], key as f64));
    let words = drafts.div_ceil(32);
    let word = |i: usize| {
        let (draft, word) = (i / words, i % words);
        f64::from(i32::from(word == 0) | i32::from(word == draft / 32) << (draft % 32))
    };
    case.operands.tree_mask = Some(case.buffers.tabulate(DType::I32, &[drafts, words], word));
    case
}

/// With 300 drafts, later tiles of rows need keys from far left of their places.
fn siblings_share_a_window(on: On) {
    for config in [one_head().with_causal(true), one_head().with_window_right(0).with_batch_invariant(true)] {
        for drafts in [5, 300] {
            // The root sees three keys of the prefix and itself, and a child two, the root and itself.
            let rows = |row| Some((if row == 0 { 594.0 } else { 397.0 } / 4.0, ln(4)));
            siblings(config.clone().with_window_left(3), drafts).expect(&*on.runner(), rows);
        }
    }
}

fn siblings_share_their_biases(on: On) {
    let mut case = siblings(one_head().with_causal(true), 70);
    case.operands.alibi_slopes = Some(case.buffers.tabulate(DType::F32, &[1], |_| 0.5));
    case.operands.relative_bias = Some(case.buffers.tabulate(DType::F32, &[70, 1, 4], |i| (i % 4) as f64));
    let weight =
        |distance: usize| (if distance < 4 { distance as f64 } else { 0.0 } - 0.5 * distance as f64).exp();
    case.expect(&*on.runner(), |row| {
        let position = PREFIX + row.min(1);
        let total: f64 = (0..=position).map(weight).sum();
        Some(((0..PREFIX).map(|key| key as f64 * weight(position - key)).sum::<f64>() / total, total.ln()))
    });
}

/// Six drafts have one key, the last one's. It hides two of them, so its position is -2, and the others lie from -5 up.
fn chunks_go_on_before_the_sequence(on: On) {
    let mut case = Simple::dense(one_head().with_chunk(2), 1, 6, 1);
    case.set_values(&[0, 0], 7.0);
    let word = |draft| if draft == 5 { -4.0 } else { -1.0 };
    case.operands.tree_mask = Some(case.buffers.tabulate(DType::I32, &[6, 1], word));
    case.expect(&*on.runner(), |row| Some(if row >= 3 { (7.0, 0.0) } else { (0.0, f64::NEG_INFINITY) }));
}

on_every_target! {
    early_chunks = chunks_go_on_before_the_sequence;
    windows = siblings_share_a_window;
    biases = siblings_share_their_biases;
}
