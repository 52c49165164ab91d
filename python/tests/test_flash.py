"""FlashAttention-3's functions."""

import pytest
import torch
from plain import ON_THE_HOST, assert_close, attention, ints, randn, turned

import attn
from attn.flash_attn_interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

SINKS, SLOPES = torch.tensor([0.5, -1, 2, 0]), torch.tensor([0.5, 0.1, 0.02, 0.3])
SCORES = [
    ({}, {}),
    ({"causal": True, "window_size": (5, 9)}, {"causal": True, "window": (5, 9)}),
    ({"window_size": torch.tensor([3, 2], device="cpu"), "softcap": 2.0}, {"window": (3, 2), "cap": 2.0}),
    ({"attention_chunk": 4, "softmax_scale": 0.4}, {"chunk": 4, "scale": 0.4}),
    ({"sinks": SINKS, "alibi_slopes": SLOPES}, {"sinks": SINKS, "slopes": SLOPES}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("given", "meant"), SCORES)
@pytest.mark.parametrize(("q_len", "kv_len", "size"), [(7, 19, 64), (9, 4, 59)])
def test_dense(dtype, given, meant, q_len, kv_len, size):
    q, (k, v) = randn(2, q_len, 4, size, dtype=dtype), randn(2, kv_len, 2, 2, size, dtype=dtype).unbind(2)
    out, lse = flash_attn_func(q, k, v, return_attn_probs=True, **given)
    for request in range(2):
        expected = attention(q[request], k[request], v[request], **meant)
        assert_close(out[request], expected[0])
        assert_close(lse[request], expected[1])
    assert torch.equal(flash_attn_func(q, k, v, **given), out)


@pytest.mark.parametrize(("given", "meant"), SCORES)
def test_packed_with_lengths_in_use(given, meant):
    q, k, v = randn(12, 4, 32), randn(30, 2, 32), randn(30, 2, 16)
    out, lse = flash_attn_varlen_func(
        q,
        k,
        v,
        ints(0, 5, 5, 12),
        ints(0, 9, 12, 30),
        7,
        18,
        ints(5, 0, 6),
        ints(9, 3, 15),
        return_attn_probs=True,
        **given,
    )
    for queries, keys in [(slice(0, 5), slice(0, 9)), (slice(5, 11), slice(12, 27))]:
        expected = attention(q[queries], k[keys], v[keys], **meant)
        assert_close(out[queries], expected[0])
        assert_close(lse[:, queries], expected[1])
    assert not out[11].any()


def test_qv_adds_products_with_the_values():
    q, qv, k, v = randn(1, 3, 4, 16), randn(1, 3, 4, 128), randn(1, 20, 1, 16), randn(1, 20, 1, 128)
    expected = attention(torch.cat([q, qv], -1)[0], torch.cat([k, v], -1)[0], v[0], causal=True)[0]
    assert_close(flash_attn_func(q, k, v, qv=qv, causal=True)[0], expected)


def test_descales_count_only_for_fp8():
    tensors, descales = (
        [randn(2, 5, 2, 32, dtype=torch.float8_e4m3fn) for _ in range(3)],
        torch.rand(3, 2, 2) + 0.5,
    )
    out = flash_attn_func(*tensors, None, False, None, *descales)
    assert out.dtype == torch.bfloat16
    for request in range(2):
        scaled = [
            t[request].float() * descale[request, :, None]
            for t, descale in zip(tensors, descales, strict=True)
        ]
        assert_close(out[request], attention(*scaled)[0])
    wide = [tensor.bfloat16() for tensor in tensors]
    assert torch.equal(flash_attn_func(*wide, None, False, None, *descales), flash_attn_func(*wide))


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_cache_is_appended_to_with_rope(is_paged, is_ragged, causal, interleaved):
    dense, q, k, v = randn(2, 3, 24, 2, 32), randn(2, 3, 4, 32), randn(2, 2, 2, 32), randn(2, 2, 2, 32)
    lens, rows, padding, angles = ints(7, 15), ints(2, 0), ints(2, 0), randn(24, 8)
    q_lens, k_lens = ([3, 1], [1, 2]) if is_ragged else ([3, 3], [2, 2])
    table = torch.randperm(18).view(3, 6).int()
    caches = dense.clone()
    if is_paged:
        caches = caches.view(2, 18, 4, 2, 32)[:, table.flatten().argsort()]

    def given(tokens, counts):
        return (
            torch.cat([own[:count] for own, count in zip(tokens, counts, strict=True)])
            if is_ragged
            else tokens
        )

    out, lse, *_ = flash_attn_with_kvcache(
        given(q, q_lens),
        *caches,
        given(k, k_lens),
        given(v, k_lens),
        None,
        angles.cos(),
        angles.sin(),
        lens,
        rows,
        padding,
        table if is_paged else None,
        ints(0, 3, 4) if is_ragged else None,
        ints(0, 1, 3) if is_ragged else None,
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    assert lse.shape == ((4, 4) if is_ragged else (2, 4, 3))
    for request, own in enumerate(out.split(q_lens) if is_ragged else out):
        start, row, new = lens[request], rows[request], k_lens[request]
        rope = (angles.cos(), angles.sin())
        dense[0, row, start : start + new] = turned(
            k[request, :new], *rope, start + torch.arange(new), interleaved
        )
        dense[1, row, start : start + new] = v[request, :new]
        queries = turned(q[request, : len(own)], *rope, start + torch.arange(len(own)) * causal, interleaved)
        assert_close(
            own, attention(queries, *dense[:, row, padding[request] : start + new], causal=causal)[0]
        )
    assert_close(caches[:, table].flatten(2, 3) if is_paged else caches, dense)


@pytest.mark.parametrize(("given", "keys"), [(None, 10), (6, 6)])
def test_cache_lengths_may_be_one_number_or_none(given, keys):
    q, k, v = randn(1, 1, 2, 8), randn(1, 10, 1, 8), randn(1, 10, 1, 8)
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=given)
    assert_close(out[0], attention(q[0], k[0, :keys], v[0, :keys])[0])


@pytest.mark.parametrize("splits", [1, 5, 40])
def test_combine(splits):
    outs, lses = randn(splits, 2, 3, 4, 20), randn(splits, 2, 4, 3).mT
    lses[splits // 2 + 1 :, 0] = -torch.inf
    out, lse = flash_attn_combine(outs, lses, out_dtype=torch.float16)
    assert_close(out, (lses.softmax(0)[..., None] * outs).sum(0))
    assert_close(lse, lses.logsumexp(0))


def test_angles_may_be_fp8():
    q, angles = randn(1, 1, 2, 8), randn(2, 9, 4, dtype=torch.float8_e4m3fn)
    caches = torch.zeros(2, 2, 1, 9, 2, 8)
    for cache, own in zip(caches, (angles, angles.float()), strict=True):
        flash_attn_with_kvcache(q, *cache, q, q, None, *own, 5)
    assert caches[0].any() and torch.equal(*caches)


def test_dropout_and_gradients_are_refused():
    q = randn(1, 2, 2, 8)
    with pytest.raises(attn.UnsupportedError, match="dropout"):
        flash_attn_func(q, q, q, dropout_p=0.1)
    sinks = torch.nn.Parameter(randn(2))
    assert flash_attn_func(q, q, q, sinks=sinks).isfinite().all()
    with torch.enable_grad(), pytest.raises(attn.UnsupportedError, match="sinks: attn has no gradients"):
        flash_attn_func(q, q, q, sinks=sinks)


@ON_THE_HOST
def test_a_position_past_the_table_writes_nothing():
    q, cache, angles = randn(1, 1, 2, 8), torch.zeros(2, 1, 9, 2, 8), randn(4, 4)
    with pytest.raises(attn.InvalidError, match="positions"):
        flash_attn_with_kvcache(q, *cache, q, q, None, angles, angles, 5)
    assert not cache.any()


def test_every_function_compiles_whole():
    def calls(q, k, v, starts, lens, caches):
        dense, lse = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
        packed = flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), starts, starts, 5, 5)
        cached = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lens)
        merged, _ = flash_attn_combine(torch.stack([dense, cached]), torch.stack([lse.mT, 2 * lse.mT]))
        return dense, packed, cached, merged, *caches

    inputs = randn(2, 5, 4, 16), randn(2, 5, 2, 16), randn(2, 5, 2, 16), ints(0, 5, 10), ints(3, 0)
    caches = [randn(2, 8, 2, 16) for _ in range(2)]
    expected = calls(*inputs, [cache.clone() for cache in caches])
    results = torch.compile(calls, fullgraph=True, backend="aot_eager")(*inputs, caches)
    assert all(torch.equal(*both) for both in zip(results, expected, strict=True))
