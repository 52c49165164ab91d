"""One layer of DeepSeek V3.2: the indexer, top-k and attention over the chosen keys."""

import pytest
import torch
from plain import DEVICE, assert_close, ints, randn

import attn

E4M3 = torch.float8_e4m3fn
KEYS, QUERIES, ENTRIES = 150, 5, 24


def whole(*shape):
    """Numbers whose products and sums are exact."""
    return torch.randint(-2, 3, shape).float()


def test_a_layer_chooses_its_keys_and_attends_to_them():
    table, lens = ints([2, 0, 1]), ints(KEYS)
    prompt, step = (attn.Batch(1, count, page_table=table, key_lens=lens) for count in (KEYS, QUERIES))
    index_cache = attn.Cache.with_scales_in_pages(torch.zeros(3, 64, 1, 132, dtype=torch.uint8))
    index_k, index_q, weights = whole(KEYS, 1, 128), whole(QUERIES, 32, 128), whole(QUERIES, 32)
    index_cache.write(index_k.bfloat16(), None, prompt, power_of_two_scales=True)
    lists, list_lens = attn.index(step, index_q.to(E4M3), weights, index_cache, ENTRIES)

    scores = torch.einsum("qh,qhk->qk", weights, (index_q @ index_k[:, 0].T).relu())
    scores.masked_fill_(torch.ones_like(scores).triu(KEYS - QUERIES + 1).bool(), -torch.inf)
    best = scores.sort(descending=True, stable=True).indices[:, :ENTRIES].sort().values
    assert torch.equal(lists.long(), best) and list_lens.tolist() == [ENTRIES] * QUERIES
    assert torch.equal(attn.top_k(scores, ENTRIES)[0], lists)

    mla = {"value_size": 512, "values_in_keys": True, "page_size": 64, "causal": True}
    config = attn.Config(
        torch.bfloat16, 4, 1, 576, cache_dtype=E4M3, grouped=True, list_entries=ENTRIES, **mla
    )
    cache = attn.Cache(torch.zeros(3, 64, 1, 656, dtype=torch.uint8), grouped=True)
    keys, q = whole(KEYS, 1, 576).bfloat16(), randn(QUERIES, 4, 576).bfloat16()
    cache.write(keys[..., :512], keys[..., 512:], prompt)
    out = attn.attend(config, step, q, cache, key_lists=lists, key_list_lens=list_lens)
    chosen = keys[:, 0].float()[best]
    assert_close(out, ((q.float() @ chosen.mT / 24).softmax(-1) @ chosen[..., :512]).bfloat16())
    assert attn.Cache.allocate(config, 3, DEVICE).k.shape == cache.k.shape


def test_an_indexer_compiles_whole():
    batch = attn.Batch(1, QUERIES, page_table=ints([1]), key_lens=ints(QUERIES))

    def choose(cache, k, q, weights):
        cache.write(k, None, batch, power_of_two_scales=True)
        return attn.index(batch, q, weights, cache, 3)[0]

    inputs = whole(QUERIES, 1, 128).bfloat16(), whole(QUERIES, 32, 128).to(E4M3), whole(QUERIES, 32)
    pools = [torch.zeros(2, 64, 1, 132, dtype=torch.uint8) for _ in range(2)]
    eager, traced = (attn.Cache.with_scales_in_pages(pool) for pool in pools)
    compiled = torch.compile(choose, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(traced, *inputs), choose(eager, *inputs)) and torch.equal(*pools)


def test_mistakes_are_errors():
    with pytest.raises(attn.InvalidError, match="entries"):
        attn.top_k(whole(2, 3), -1)
    with pytest.raises(attn.InvalidError, match="scores"):
        attn.top_k(whole(2, 3).half(), 1)
    for shape in [(2, 3), (3, 64, 1, 2), (3, 1, 1, 133)]:
        with pytest.raises(attn.InvalidError, match="pool"):
            attn.Cache(torch.zeros(shape, dtype=torch.uint8), scales_in_pages=True)
