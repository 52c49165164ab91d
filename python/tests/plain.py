"""Attention for one request, straight from its definition."""

import os

import pytest
import torch

DEVICE = os.environ.get("ATTN_TEST_DEVICE", "cpu")
ON_THE_HOST = pytest.mark.skipif(DEVICE != "cpu", reason="only the CPU refuses a bad entry at once")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def attention(q, k, v, *, scale=None, causal=False, window=(-1, -1), chunk=0, cap=0, sinks=None, slopes=None):
    """`[len, heads, size]` in, and the output and `[heads, len]` log-sum-exps out."""
    q, k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    keys = torch.arange(k.shape[1])
    positions = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1]
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (positions - keys).abs()
    left, right = window[0], 0 if causal else window[1]
    hidden = (left >= 0) & (keys < positions - left) | (right >= 0) & (keys > positions + right)
    if chunk:
        hidden |= keys // chunk != positions // chunk
    scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks[:, None].double())
    return ((scores - lse[..., None]).exp().nan_to_num() @ v).transpose(0, 1), lse


def turned(x, cos, sin, positions, interleaved):
    half, x = cos.shape[1], x.double().clone()
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    a, b, cos, sin = x[..., first].clone(), x[..., second].clone(), cos[positions, None], sin[positions, None]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def assert_close(got, expected):
    tolerance = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}[got.dtype]
    torch.testing.assert_close(got.double(), expected.double(), atol=tolerance, rtol=tolerance)
