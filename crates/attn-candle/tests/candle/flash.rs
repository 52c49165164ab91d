//! The functions of `candle-flash-attn`, against what that crate documents.

use crate::support::{Result, distance, numbers, on_host};
use attn_candle::flash::*;
use candle_core::{DType as Candle, Device, Tensor, Var};

on_each_device!(dense_functions, packed_functions, the_paged_function_needs_candle_kernels);

const SCALE: f32 = 0.2;
const SLOPES: [f32; 4] = [0.5, 0.25, 0.125, 1.0];

#[derive(Clone, Copy, Default)]
struct Meaning {
    left: Option<usize>,
    right: Option<usize>,
    has_slopes: bool,
    cap: Option<f64>,
    span: (usize, usize),
}

const CAUSAL: Meaning = Meaning { left: None, right: Some(0), has_slopes: false, cap: None, span: (0, 0) };
const WINDOW: Meaning = Meaning { left: Some(3), right: Some(1), ..CAUSAL };

impl Meaning {
    /// One request, from `[tokens, heads, size]` tensors with 4 heads and 1 KV head.
    fn of(self, [q, k, v]: [Tensor; 3]) -> Result<Tensor> {
        let (len, kv_len) = (q.dim(0)?, k.dim(0)?);
        let term = |i: usize| {
            let (head, position, key) = (i / kv_len / len, i / kv_len % len + kv_len - len, i % kv_len);
            let reaches = |limit: Option<usize>, from: usize, to| {
                limit.is_none_or(|limit| to <= from.saturating_add(limit))
            };
            let in_span = [position, key].iter().all(|at| (self.span.0..self.span.1).contains(at));
            let slope = if self.has_slopes { SLOPES[head] } else { 0.0 };
            let is_visible =
                in_span || (reaches(self.left, key, position) && reaches(self.right, position, key));
            if is_visible { -slope * position.abs_diff(key) as f32 } else { f32::NEG_INFINITY }
        };
        let terms =
            Tensor::from_iter((0..4 * len * kv_len).map(term), &Device::Cpu)?.reshape((4, len, kv_len))?;
        let by_head = |tensor: Tensor| on_host(&tensor)?.transpose(0, 1)?.contiguous();
        let scores = (by_head(q)?.broadcast_matmul(&by_head(k)?.t()?)? * f64::from(SCALE))?;
        let scores = self.cap.map_or(Ok(scores.clone()), |cap| (scores / cap)?.tanh()? * cap)?;
        let weights = (scores + terms)?.exp()?;
        Ok(weights
            .broadcast_div(&weights.sum_keepdim(2)?)?
            .broadcast_matmul(&by_head(v)?)?
            .transpose(0, 1)?)
    }
}

fn inputs(shapes: [&[usize]; 2], device: &Device) -> Result<[Tensor; 3]> {
    let f16 =
        |shape: &[usize]| Result::Ok(numbers(shape, &Device::Cpu)?.to_dtype(Candle::F16)?.to_device(device)?);
    let both = f16(&[&[2], shapes[1]].concat())?;
    Ok([f16(shapes[0])?, both.get(0)?, both.get(1)?])
}

/// `own` gives a request's own queries, keys or values.
fn check(
    calls: impl IntoIterator<Item = (candle_core::Result<Tensor>, Meaning)>,
    own: impl Fn(usize, usize) -> candle_core::Result<Tensor>,
) -> Result {
    for (n, (out, meaning)) in calls.into_iter().enumerate() {
        let expected =
            [0, 1].map(|request| meaning.of([own(request, 0)?, own(request, 1)?, own(request, 2)?]));
        let expected = Tensor::cat(&expected.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
        let error = distance(&out?.reshape(expected.shape())?, &expected)?;
        assert!(error < 2e-3, "call {n} is off by {error}");
    }
    Ok(())
}

fn dense_functions(device: &Device) -> Result {
    let all @ [q, k, v] = &inputs([&[2, 5, 4, 64], &[2, 9, 1, 64]], device)?;
    let (slopes, Meaning { left, right, .. }) = (&Tensor::new(&SLOPES, device)?, WINDOW);
    let calls = [
        (flash_attn(q, k, v, SCALE, false), Meaning::default()),
        (flash_attn(q, k, v, SCALE, true), CAUSAL),
        (flash_attn_windowed(q, k, v, SCALE, left, right), WINDOW),
        (flash_attn_windowed(q, k, v, SCALE, left, Some(usize::MAX)), Meaning { right: None, ..WINDOW }),
        (flash_attn_alibi(q, k, v, slopes, SCALE, true), Meaning { has_slopes: true, ..CAUSAL }),
        (
            flash_attn_alibi_windowed(q, k, v, slopes, SCALE, left, right),
            Meaning { has_slopes: true, ..WINDOW },
        ),
        (
            flash_attn_alibi_windowed_softcap(q, k, v, None, SCALE, left, right, 2.0),
            Meaning { cap: Some(2.0), ..WINDOW },
        ),
    ];
    check(calls, |request, part| all[part].get(request))
}

fn packed_functions(device: &Device) -> Result {
    let all @ [q, k, v] = &inputs([&[7, 4, 64], &[15, 1, 64]], device)?;
    let starts = [[0u32, 2, 7], [0, 9, 15], [0, 9, 15]];
    let (qs, ks) = (&Tensor::new(&starts[0], device)?, &Tensor::new(&starts[1], device)?);
    let (slopes, Meaning { left, right, .. }) = (&Tensor::new(&SLOPES, device)?, WINDOW);
    let sloped = Meaning { has_slopes: true, ..WINDOW };
    let calls = [
        (flash_attn_varlen(q, k, v, qs, ks, 5, 9, SCALE, true), CAUSAL),
        (flash_attn_varlen_windowed(q, k, v, qs, ks, 5, 9, SCALE, left, right), WINDOW),
        (
            flash_attn_varlen_alibi(q, k, v, slopes, qs, ks, 5, 9, SCALE, true),
            Meaning { has_slopes: true, ..CAUSAL },
        ),
        (flash_attn_varlen_alibi_windowed(q, k, v, slopes, qs, ks, 5, 9, SCALE, left, right), sloped),
        (
            flash_attn_varlen_alibi_windowed_softcap(
                q,
                k,
                v,
                Some(slopes),
                qs,
                ks,
                5,
                9,
                SCALE,
                left,
                right,
                2.0,
            ),
            Meaning { cap: Some(2.0), ..sloped },
        ),
    ];
    check(calls, |request, part| {
        let [start, end] = [0, 1].map(|side| starts[part][request + side] as usize);
        all[part].narrow(0, start, end - start)
    })
}

fn the_paged_function_needs_candle_kernels(device: &Device) -> Result {
    let all @ [q, k, v] = &inputs([&[16, 4, 64], &[2, 32, 1, 64]], device)?;
    let (qs, ks) = (&Tensor::new(&[0u32, 8, 16], device)?, &Tensor::new(&[0u32, 8, 17], device)?);
    let (table, spans) =
        (&Tensor::new(&[[1u32], [0]], device)?, &Tensor::new(&[[[2i32, 6], [0, 0]]; 2], device)?);
    let call = |spans, left, cap| {
        flash_attn_varlen_paged_windowed(q, k, v, qs, ks, table, spans, 8, 9, SCALE, left, Some(0), 32, cap)
    };
    let refusal = call(Some(spans), Some(2), None).unwrap_err().to_string();
    assert!(refusal.starts_with("a span of 4 tokens does not fit"), "{refusal}");
    let calls = [
        (call(None, None, Some(2.0)), Meaning { cap: Some(2.0), ..CAUSAL }),
        (call(Some(spans), None, None), Meaning { span: (2, 6), ..CAUSAL }),
        (call(Some(spans), Some(3), None), Meaning { span: (2, 6), left: Some(3), ..CAUSAL }),
    ];
    check(calls, |request, part| match part {
        0 => q.narrow(0, 8 * request, 8),
        _ => all[part].get(1 - request)?.narrow(0, 0, 8 + request),
    })
}

#[test]
fn gradients_are_refused_and_not_dropped() -> Result {
    let x = numbers(&[1, 3, 1, 8], &Device::Cpu)?;
    let tracked = Var::from_tensor(&x)?;
    let out = flash_attn(&x, &x, &tracked, SCALE, true)?;
    assert_eq!(distance(&out, &flash_attn(&x, &x, &x, SCALE, true)?)?, 0.0);
    assert!(out.backward().unwrap_err().to_string().contains("flash-attn"));
    Ok(())
}

#[test]
fn mistakes_are_errors() -> Result {
    let (x, list) = (&numbers(&[4, 1, 8], &Device::Cpu)?, |values: &[u32]| Tensor::new(values, &Device::Cpu));
    let (pages, table, good) = (&x.unsqueeze(0)?, &list(&[0])?.unsqueeze(0)?, &list(&[0, 4])?);
    let paged = |starts: &Tensor, page_size| {
        flash_attn_varlen_paged_windowed(
            x, pages, pages, good, starts, table, None, 4, 4, SCALE, None, None, page_size, None,
        )
    };
    assert!(paged(good, 4).is_ok());
    let refusals = [
        flash_attn(x, x, x, SCALE, true),
        flash_attn_varlen(x, x, x, good, &list(&[0, 5])?, 4, 4, SCALE, true),
        flash_attn_varlen(x, x, x, &list(&[])?, good, 4, 4, SCALE, true),
        paged(&list(&[4, 0])?, 4),
        paged(&list(&[])?, 4),
        paged(good, 32),
    ];
    assert_eq!(refusals.map(|result| result.is_err()), [true; 6]);
    Ok(())
}
