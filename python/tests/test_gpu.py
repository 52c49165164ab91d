"""Graphs, streams and faults, which only a GPU has."""

import pytest
import torch
from plain import DEVICE, assert_close, attention, ints, randn
from test_serving import CACHES, CONFIG, expected_layer, layer, prompts

import attn
from attn.flash_attn_interface import flash_attn_with_kvcache

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU: ATTN_TEST_DEVICE=cuda")


def test_a_graph_follows_rewritten_lengths():
    cache, q, lens = attn.Cache(*randn(2, 6, 4, 2, 32)), randn(1, 4, 32), ints(1)
    batch = attn.Batch(1, 1, page_table=ints(*range(6))[None], key_lens=lens)
    attn.warm_up(CONFIG, batch, q, cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attn.plan(CONFIG, batch, DEVICE).run(q, cache)
    for keys in (23, 5):
        lens.fill_(keys)
        graph.replay()
        assert_close(out, attention(q, cache.k.flatten(0, 1)[:keys], cache.v.flatten(0, 1)[:keys])[0])

    lens.fill_(25)
    graph.replay()
    with pytest.raises(attn.FaultError, match="length"):
        attn.check_faults()


def test_a_graph_appends_to_a_dense_cache():
    q, new, caches, lens = randn(1, 1, 4, 32), randn(2, 1, 1, 2, 32), randn(2, 1, 20, 2, 32), ints(3)
    flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lens)
    lens.fill_(11)
    graph.replay()
    assert torch.equal(caches[:, :, 11:12], new)
    assert_close(out[0], attention(q[0], *caches[:, 0, :12])[0])


def test_calls_go_to_the_current_stream():
    batch, cache, angles, qkv = prompts(), CACHES["pooled"](), randn(6, 32), randn(9, 8, 32)
    layer(attn.plan(CONFIG, batch, DEVICE), batch, cache, qkv, angles)
    late = torch.zeros_like(qkv)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(qkv)
        out = layer(attn.plan(CONFIG, batch, DEVICE), batch, cache, late, angles)
    torch.cuda.synchronize()
    assert_close(out, expected_layer(qkv, angles))


def test_inductor_compiles_a_layer_into_a_graph():
    batch, cache, angles = prompts(), CACHES["allocated"](), randn(6, 32)
    plan = attn.plan(CONFIG, batch, DEVICE)
    for written in (cache.k, cache.v, plan._workspace):
        torch._dynamo.mark_static_address(written)
    torch.compiler.reset()
    step = torch.compile(
        lambda qkv: layer(plan, batch, cache, qkv.flip(0), angles), fullgraph=True, mode="reduce-overhead"
    )
    for qkv in randn(4, 9, 8, 32):
        assert_close(step(qkv), expected_layer(qkv.flip(0), angles))
