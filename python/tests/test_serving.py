"""The library's own calls."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from plain import DEVICE, ON_THE_HOST, assert_close, attention, ints, randn, turned

import attn

CONFIG = attn.Config(torch.float32, 4, 2, 32, page_size=4, causal=True)


def prompts():
    """Of 3 and 6 tokens."""
    table = torch.tensor([[5, -1], [0, 3]])
    return attn.Batch(2, 9, query_indptr=ints(0, 3, 9), page_table=table, key_lens=ints(3, 6))


def layer(plan, batch, cache, qkv, angles):
    q, k, v = qkv.split([4, 2, 2], dim=1)
    q = cache.write(k, v, batch, q=q, k_norm=attn.Norm(None, 1e-6), rope=attn.Rope(angles))
    return plan.run(q, cache)


def expected_layer(qkv, angles):
    outs = []
    for q, k, v in (own.split([4, 2, 2], dim=1) for own in qkv.split([3, 6])):
        k = torch.nn.functional.rms_norm(k, [32], eps=1e-6)
        q, k = (turned(x, *angles.chunk(2, -1), torch.arange(len(x)), False) for x in (q, k))
        outs.append(attention(q, k, v, causal=True)[0])
    return torch.cat(outs)


CACHES = {
    "allocated": lambda: attn.Cache.allocate(CONFIG, 6, DEVICE),
    "pooled": lambda: attn.Cache(*torch.zeros(6, 2, 4, 2, 32).unbind(1)),
    "interleaved": lambda: attn.Cache(*torch.zeros(6, 2, 4, 64).transpose(1, 2).chunk(2, -1)),
}


@pytest.mark.parametrize("kind", CACHES)
def test_a_step_and_a_fork(kind):
    batch, cache, qkv, angles = prompts(), CACHES[kind](), randn(9, 8, 32), randn(6, 32)
    assert_close(
        layer(attn.plan(CONFIG, batch, DEVICE), batch, cache, qkv, angles), expected_layer(qkv, angles)
    )
    cache.copy_pages(ints(0), ints(2))
    assert torch.equal(cache.k[2], cache.k[0]) and torch.equal(cache.v[2], qkv[3:7, 6:])


@pytest.mark.parametrize(("kind", "dynamic"), [("interleaved", False), ("pooled", True)])
def test_a_step_compiles_whole(kind, dynamic):
    def step(batch, cache, qkv, angles):
        return layer(attn.plan(CONFIG, batch, DEVICE), batch, cache, qkv, angles)

    cache, qkv, angles = CACHES[kind](), randn(9, 8, 32), randn(6, 32)
    torch.compiler.reset()
    out = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")(
        prompts(), cache, qkv, angles
    )
    assert_close(out, expected_layer(qkv, angles))
    assert torch.equal(cache.v[0], qkv[3:7, 6:])


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.02),
        ({"rope_cache_dtype": torch.bfloat16}, 0.02),
        ({"cache_dtype": torch.float8_e4m3fn, "token_scales": True}, 0.05),
        ({"cache_dtype": torch.uint8, "shuffled": True}, 0.2),
    ],
)
def test_mla(options, tolerance):
    config = attn.Config(
        torch.bfloat16, 4, 1, 576, value_size=512, values_in_keys=True, page_size=128, **options
    )
    keys, q = randn(20, 1, 576, dtype=torch.bfloat16), randn(1, 4, 576, dtype=torch.bfloat16)
    cache = attn.Cache.allocate(config, 2, DEVICE)
    cache.write(keys[..., :512], keys[..., 512:], torch.arange(128, 148))
    batch = attn.Batch(1, 1, page_table=ints(1)[None], key_lens=ints(20))
    out, expected = (
        attn.attend(config, batch, q[..., :512], cache, q_rope=q[..., 512:]),
        attention(q, keys, keys[..., :512])[0],
    )
    assert (out - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("config", "batch", "options", "message"),
    [
        ({"heads": -1}, {}, {}, "heads: got -1, expected a count"),
        ({"dtype": torch.float64}, {}, {}, "dtype: got torch.float64"),
        ({"causal": "yes"}, {}, {}, "causal: got 'yes', expected True or False"),
        ({"shuffled": True}, {}, {}, "shuffled"),
        ({}, {"slots": 4}, {}, "slots: got a value, expected None"),
        ({}, {"key_lens": None}, {}, "key_lens: got no tensor"),
        pytest.param({}, {"key_lens": ints(3, 9)}, {}, "key lengths", marks=ON_THE_HOST),
        ({}, {"key_lens": ints(3, 6).short()}, {}, "key_lens: got another type of 16 bits"),
        ({}, {}, {"mask": torch.ones(1, 1, 1, 6, dtype=torch.uint8)}, "mask"),
        ({}, {}, {"sinks": 1.0}, "sinks"),
        ({}, {}, {"lse": 3}, "lse: got no tensor"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(config, batch, options, message):
    out, cache = torch.zeros(9, 4, 32), attn.Cache(randn(6, 4, 2, 32), randn(6, 4, 2, 32))
    with pytest.raises(attn.InvalidError, match=message):
        attn.attend(
            replace(CONFIG, **config), replace(prompts(), **batch), randn(9, 4, 32), cache, out=out, **options
        )
    assert not out.any()


def test_shared_memory_is_refused():
    q, cache = randn(9, 4, 32), attn.Cache(randn(6, 4, 2, 32), randn(6, 4, 2, 32))
    with pytest.raises(attn.InvalidError, match="among another tensor" if DEVICE == "cpu" else "q has too"):
        attn.attend(CONFIG, prompts(), q, cache, out=q)
    with pytest.raises(attn.InvalidError, match="has too"):
        attn.Cache(cache.k, cache.k).write(q[:, :2], q[:, :2], prompts())
    with pytest.raises(TypeError, match="causal"):
        attn.attend(CONFIG, prompts(), q, cache, causal=False)


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    examples = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "device = " in code]
    assert len(examples) == 2
    for code in examples:
        names = {}
        exec(code.replace('"cuda"', repr(DEVICE)), names)
        assert names["out"].isfinite().all()


def test_a_tensor_without_memory_is_refused():
    q, cache = randn(9, 4, 32), CACHES["allocated"]()
    q.untyped_storage().resize_(0)
    with pytest.raises((attn.InvalidError, RuntimeError), match="memory|storage"):
        attn.attend(CONFIG, prompts(), q, cache)
