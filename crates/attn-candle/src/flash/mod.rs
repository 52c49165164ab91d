//! The functions of `candle-flash-attn`, on CUDA and on the CPU. `patches/candle-flash-attn` gives them that crate's name.
//!
//! - Dense tensors are `[requests, tokens, heads, size]`, and packed ones `[tokens, heads, size]`. Keys and values may have
//!   fewer heads. All are bf16, f16 or f32.
//! - A request's last query is level with its last key. A window counts keys to the `left` and `right` of a query.
//! - `starts` are cumulative lengths from 0, one more than there are requests. The longest lengths are not needed.
//! - `slopes` are ALiBi's, `[heads]`. A cap of 0 is none.

#![expect(clippy::too_many_arguments, reason = "the signatures are that crate's")]

mod call;
mod gradient;

use call::{Form, Scores};
use candle_core::{Result, Tensor};

/// Dense attention.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, scale, None, causal.then_some(0))
}

/// Dense attention in a window.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, scale, left, right, 0.0)
}

/// Dense attention with ALiBi.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: &Tensor,
    scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, slopes, scale, None, causal.then_some(0))
}

/// Dense attention with ALiBi, in a window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: &Tensor,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, Some(slopes), scale, left, right, 0.0)
}

/// Dense attention with every option.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: Option<&Tensor>,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
    cap: f32,
) -> Result<Tensor> {
    Ok(call::attend([q, k, v], Form::Dense, Scores { scale, window: [left, right], slopes, cap })?)
}

/// Packed attention.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_starts: &Tensor,
    key_starts: &Tensor,
    most_queries: usize,
    most_keys: usize,
    scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_windowed(
        q,
        k,
        v,
        query_starts,
        key_starts,
        most_queries,
        most_keys,
        scale,
        None,
        causal.then_some(0),
    )
}

/// Packed attention in a window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_starts: &Tensor,
    key_starts: &Tensor,
    _most_queries: usize,
    _most_keys: usize,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        None,
        query_starts,
        key_starts,
        0,
        0,
        scale,
        left,
        right,
        0.0,
    )
}

/// Packed attention with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: &Tensor,
    query_starts: &Tensor,
    key_starts: &Tensor,
    _most_queries: usize,
    _most_keys: usize,
    scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed(
        q,
        k,
        v,
        slopes,
        query_starts,
        key_starts,
        0,
        0,
        scale,
        None,
        causal.then_some(0),
    )
}

/// Packed attention with ALiBi, in a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: &Tensor,
    query_starts: &Tensor,
    key_starts: &Tensor,
    _most_queries: usize,
    _most_keys: usize,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_varlen_alibi_windowed_softcap(
        q,
        k,
        v,
        Some(slopes),
        query_starts,
        key_starts,
        0,
        0,
        scale,
        left,
        right,
        0.0,
    )
}

/// Packed attention with every option.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    slopes: Option<&Tensor>,
    query_starts: &Tensor,
    key_starts: &Tensor,
    _most_queries: usize,
    _most_keys: usize,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
    cap: f32,
) -> Result<Tensor> {
    let scores = Scores { scale, window: [left, right], slopes, cap };
    Ok(call::attend([q, k, v], Form::Packed { query_starts, key_starts }, scores)?)
}

/// Packed queries, and caches of `[pages, page_size, kv_heads, size]` with a `table` of each request's pages.
///
/// Within each of a request's `spans`, `[requests, count, 2]`, tokens see each other both ways. One that is longer than the
/// window allows is refused; to know that, a call with both waits for the device.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    query_starts: &Tensor,
    key_starts: &Tensor,
    table: &Tensor,
    spans: Option<&Tensor>,
    _most_queries: usize,
    _most_keys: usize,
    scale: f32,
    left: Option<usize>,
    right: Option<usize>,
    page_size: usize,
    cap: Option<f32>,
) -> Result<Tensor> {
    let scores = Scores { scale, window: [left, right], slopes: None, cap: cap.unwrap_or(0.0) };
    Ok(call::attend([q, k, v], Form::Paged { query_starts, key_starts, table, page_size, spans }, scores)?)
}
